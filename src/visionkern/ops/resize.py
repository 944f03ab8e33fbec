"""The private op that resizes, pads and normalises a batch of 8-bit images."""

import functools

import torch
from torch import Tensor

from ..reference import resize as reference
from ..reference.resize import MOST_PIXELS, Order
from .checks import FLOATS, expect
from .registry import define

FILTERS = ("bilinear", "bicubic", "opencv")


def resize(out: Tensor, pixels: Tensor, layout: Tensor, filter: str, levels: Tensor, fill: float) -> None:
    """Resizes each source to its place in a canvas, and looks its levels up. One launch on a GPU.

    Args:
        out: contiguous `[n, height, width, 3]` in float32, bfloat16, float16 or uint8.
        pixels: uint8 `[bytes]`, which holds all the sources.
        layout: int64 `[n, 10]`. A source's byte offset; its strides of a row, a pixel and a channel; its
            width and height; and the left, top, width and height of its place. An empty place, as in a row of
            zeros, reads no source. A bad row raises on a CPU, and on a GPU makes its canvas NaN (0 in uint8).
        filter: "bilinear" and "bicubic" are the installed Pillow's `Image.resize`, and "opencv" is x86
            OpenCV's `INTER_LINEAR`, all bit for bit.
        levels: float32 `[3, 256]`, the output for each level of each channel. uint8 rounds and clamps it.
        fill: the output outside the place.
    """
    _resize(out, pixels, layout, filter, levels, fill, pillows_order())


@functools.cache
def pillows_order() -> int:
    from PIL import __version__

    release = tuple(map(int, __version__.split(".")[:2]))
    if release >= (13, 0):
        return Order.DOWN_IF_IT_SHRINKS_MORE.value
    return (Order.DOWN_IF_VERY_TALL if release >= (12, 2) else Order.ACROSS_FIRST).value


def _outputs(
    out: Tensor, pixels: Tensor, layout: Tensor, filter: str, levels: Tensor, fill: float, order: int
) -> tuple[()]:
    expect("out", out, ("batch", "height", "width", 3), (*FLOATS, torch.uint8))
    expect("pixels", pixels, ("bytes",), (torch.uint8,))
    expect("layout", layout, (out.shape[0], 10), (torch.int64,))
    expect("levels", levels, (3, 256), (torch.float32,))
    if not out.is_contiguous():
        raise ValueError(f"out must be contiguous, but its strides are {out.stride()}")
    if out.shape[1] * out.shape[2] > MOST_PIXELS:
        raise ValueError(f"a canvas has at most 2^30 pixels, not {out.shape[2]} x {out.shape[1]}")
    if filter not in FILTERS:
        raise ValueError(f"filter must be one of {', '.join(FILTERS)}, not {filter!r}")
    if not 0 <= order < len(Order):
        raise ValueError(f"order must be 0 to {len(Order) - 1}, not {order}")
    return ()


_resize = define(
    "resize(Tensor(a!) out, Tensor pixels, Tensor layout, str filter, Tensor levels, float fill, int order) "
    "-> ()",
    _outputs,
    reference.resize,
)
