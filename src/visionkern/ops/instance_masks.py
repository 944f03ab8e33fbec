"""From segmentation tokens to masks. No mask is ever stored as floats at its full size."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..reference import instance_masks as reference
from .checks import FLOATS, autocast, expect
from .registry import define

MAX_SIDE = 1 << 20
MAX_COUNT = 1 << 30  # of instances, pixels of the features, and channels


def mask_logits(seg_tokens: Tensor, features: Tensor) -> Tensor:
    """The dot product of each segmentation token with each pixel's features.

    It follows autocast, accumulates in float32 and has gradients. The order of the sum depends on `n`, so a
    logit is the same in any batch only to rounding.

    Args:
        seg_tokens: `[n, channels]` in float32, bfloat16 or float16.
        features: `[h, w, channels]` in the same dtype, of up to 2³⁰ pixels.

    Returns:
        `[n, h, w]` in that dtype.
    """
    _expect_tensors(seg_tokens=seg_tokens, features=features)
    return _logits(*autocast(seg_tokens, features))


def binarize_masks(
    logits: Tensor, size: tuple[int, int], *, threshold: float = 0.5, packed: bool = False
) -> Tensor:
    """Resizes mask logits and keeps `sigmoid > threshold`, without storing floats at the full size.

    The resize is torch's bilinear one, with half-pixel centres and no antialiasing. As there, an infinite
    logit with a weight of 0 gives NaN, and NaN is outside the mask.

    Args:
        logits: `[n, h, w]` in float32, bfloat16 or float16.
        size: the masks' `(width, height)`, each 1 to 2²⁰.
        threshold: a probability, 0 to 1.
        packed: give 8 columns a byte, as `numpy.packbits` does. The first is the highest bit, and padding is
            zero.

    Returns:
        bool `[n, height, width]`, or if packed, uint8 `[n, height, ceil(width / 8)]`.
    """
    _expect_tensors(logits=logits)
    return _binarize(logits, *_sides(size), threshold, packed)


def decode_masks(
    seg_tokens: Tensor,
    features: Tensor,
    size: tuple[int, int],
    *,
    threshold: float = 0.5,
    packed: bool = False,
) -> Tensor:
    """`mask_logits` and `binarize_masks` in one call.

    It follows autocast. The logits stay in float32, in chunks of up to 128 MiB, or of one instance if that is
    more.

    Args:
        seg_tokens: `[n, channels]` in float32, bfloat16 or float16.
        features: `[h, w, channels]` in the same dtype, of up to 2³⁰ pixels.
        size: the masks' `(width, height)`, each 1 to 2²⁰.
        threshold: a probability, 0 to 1.
        packed: give 8 columns a byte, as `numpy.packbits` does. The first is the highest bit, and padding is
            zero.

    Returns:
        bool `[n, height, width]`, or if packed, uint8 `[n, height, ceil(width / 8)]`.
    """
    _expect_tensors(seg_tokens=seg_tokens, features=features)
    return _decode(*autocast(seg_tokens, features), *_sides(size), threshold, packed)


def _expect_tensors(**given: Tensor) -> None:
    for name, x in given.items():
        if not isinstance(x, Tensor):
            raise TypeError(f"{name} must be a torch.Tensor, not {type(x).__name__}")


def _sides(size: Sequence[int]) -> list[int]:
    if not hasattr(size, "__len__") or len(size) != 2:
        raise ValueError(f"size must be (width, height), not {size}")
    try:
        # An int may be symbolic, and asking for its index would fix its value.
        return [side if isinstance(side, (int, torch.SymInt)) else operator.index(side) for side in size]
    except TypeError:
        raise TypeError(f"size must be in whole pixels, not {size}") from None


def _logits_shape(seg_tokens: Tensor, features: Tensor) -> tuple[int, int, int]:
    expect("seg_tokens", seg_tokens, ("instances", "channels"), FLOATS)
    instances, channels = seg_tokens.shape
    expect("features", features, ("height", "width", channels), (seg_tokens.dtype,))
    height, width, _ = features.shape
    if instances > MAX_COUNT or height * width > MAX_COUNT or channels > MAX_COUNT:
        raise ValueError(
            f"there can be up to 2^30 instances, pixels and channels, not {instances}, {height * width} "
            f"and {channels}"
        )
    return instances, height, width


def _masks(
    like: Tensor, logits_shape: Sequence[int], width: int, height: int, threshold: float, packed: bool
) -> tuple[Tensor]:
    instances, rows, columns = logits_shape
    for name, across, down in ("size", width, height), ("the size to resize from", columns, rows):
        if not (1 <= across <= MAX_SIDE and 1 <= down <= MAX_SIDE):
            raise ValueError(f"{name} must be 1 to {MAX_SIDE} pixels each way, not ({across}, {down})")
    if not 0 <= threshold <= 1:
        raise ValueError(f"threshold is a probability, so it must be 0 to 1, not {threshold}")
    if packed:
        return (like.new_empty((instances, height, (width + 7) // 8), dtype=torch.uint8),)
    return (like.new_empty((instances, height, width), dtype=torch.bool),)


def _binarize_outputs(logits: Tensor, *settings: Any) -> tuple[Tensor]:
    expect("logits", logits, ("instances", "height", "width"), FLOATS)
    return _masks(logits, logits.shape, *settings)


def _logits_gradient(grads: Sequence[Tensor], args: dict[str, Any]) -> dict[str, Tensor | None]:
    tokens, features, grad = args["seg_tokens"], args["features"], grads[0].flatten(1)
    return {
        "seg_tokens": grad @ features.flatten(0, 1) if tokens.requires_grad else None,
        "features": (grad.T @ tokens).view(features.shape) if features.requires_grad else None,
    }


_SETTINGS = "SymInt width, SymInt height, float threshold, bool packed"

_logits = define(
    "mask_logits(Tensor seg_tokens, Tensor features) -> Tensor",
    lambda tokens, features: (tokens.new_empty(_logits_shape(tokens, features)),),
    reference.mask_logits,
    _logits_gradient,
)
_binarize = define(
    f"binarize_masks(Tensor logits, {_SETTINGS}) -> Tensor",
    _binarize_outputs,
    lambda width, height, **rest: reference.binarize_masks(size=(width, height), **rest),
)
_decode = define(
    f"decode_masks(Tensor seg_tokens, Tensor features, {_SETTINGS}) -> Tensor",
    lambda tokens, features, *settings: _masks(tokens, _logits_shape(tokens, features), *settings),
    lambda width, height, **rest: reference.decode_masks(size=(width, height), **rest),
)
