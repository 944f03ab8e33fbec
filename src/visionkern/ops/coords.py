"""Pixel coordinates to location bins and back, always in float32."""

import math
from functools import partial

import torch
from torch import Tensor

from ..reference import coords as reference
from .checks import expect
from .registry import define

RULES = ("florence", "pix2seq")
MAX_BINS = 1 << 24  # float32 counts exactly up to here


def quantize_coords(
    coords: Tensor, size: tuple[float, float], *, bins: int = 1000, rule: str = "florence"
) -> Tensor:
    """Turns pixel coordinates into location bins, computing in float32.

    Args:
        coords: real numbers of any dtype and shape, whose last axis is x, y, x, y...
        size: the image's `(width, height)`, both positive.
        bins: on each axis, 2 to 2²⁴.
        rule: "florence" is `floor(x / (side / bins))`, and "pix2seq" is `floor(x / side * (bins - 1))`.

    Returns:
        int64 in the shape of coords, clamped to the bins. NaN gives bin 0.
    """
    _expect_pairs("coords", coords, size)
    if coords.dtype == torch.bool or coords.is_complex():
        raise TypeError(f"coords must be real numbers, not {coords.dtype}")
    return _quantize(coords.detach().float().flatten(), size[0], size[1], bins, rule).view(coords.shape)


def dequantize_coords(
    tokens: Tensor, size: tuple[float, float], *, bins: int = 1000, rule: str = "florence"
) -> Tensor:
    """Turns location bins into pixel coordinates.

    Args:
        tokens: integers of any dtype and shape, whose last axis is x, y, x, y... They are clamped to the
            bins.
        size: the image's `(width, height)`, both positive.
        bins: on each axis, 2 to 2²⁴.
        rule: "florence" gives the bin's centre, and "pix2seq" gives `token / (bins - 1) * side`.

    Returns:
        float32 in the shape of tokens.
    """
    _expect_pairs("tokens", tokens, size)
    if tokens.dtype == torch.bool or tokens.is_floating_point() or tokens.is_complex():
        raise TypeError(f"tokens must be integers, not {tokens.dtype}")
    return _dequantize(tokens.long().flatten(), size[0], size[1], bins, rule).view(tokens.shape)


def _expect_pairs(name: str, x: Tensor, size: tuple[float, float]) -> None:
    if not isinstance(x, Tensor):
        raise TypeError(f"{name} must be a torch.Tensor, not {type(x).__name__}")
    if x.ndim == 0 or x.shape[-1] % 2:
        raise ValueError(f"the last axis of {name} must hold x, y pairs, but its shape is {list(x.shape)}")
    if len(size) != 2:
        raise ValueError(f"size must be (width, height), not {size}")


def _outputs(
    given: torch.dtype, made: torch.dtype, x: Tensor, width: float, height: float, bins: int, rule: str
) -> tuple[Tensor]:
    expect("the input", x, ("count",), (given,))
    if not (0 < width < math.inf and 0 < height < math.inf):
        raise ValueError(f"size must be a positive width and height, not ({width}, {height})")
    if not 2 <= bins <= MAX_BINS:
        raise ValueError(f"bins must be 2 to {MAX_BINS}, not {bins}")
    if rule not in RULES:
        raise ValueError(f"rule must be {' or '.join(RULES)}, not {rule!r}")
    return (x.new_empty(x.shape, dtype=made),)


_quantize = define(
    "quantize_coords(Tensor coords, float width, float height, int bins, str rule) -> Tensor",
    partial(_outputs, torch.float32, torch.int64),
    lambda width, height, **rest: reference.quantize_coords(size=(width, height), **rest),
)
_dequantize = define(
    "dequantize_coords(Tensor tokens, float width, float height, int bins, str rule) -> Tensor",
    partial(_outputs, torch.int64, torch.float32),
    lambda width, height, **rest: reference.dequantize_coords(size=(width, height), **rest),
)
