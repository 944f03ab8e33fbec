"""Fourier features of coordinates, always in float32."""

import math

import torch
from torch import Tensor

from ..reference import fourier as reference
from .checks import FLOATS, expect
from .registry import define, recomputed


def fourier_encode(coords: Tensor, projection: Tensor) -> Tensor:
    """Fourier features: the cosines, and then the sines, of `2π * coords @ projection.T`.

    It computes in float32, under autocast too, and has gradients. Whole turns are dropped before any
    rounding, so a large angle is as accurate as a small one.

    Args:
        coords: `[..., n]`, real numbers of any dtype.
        projection: `[frequencies, n]` in any float dtype.

    Returns:
        float32 `[..., 2 * frequencies]`.
    """
    for name, x in ("coords", coords), ("projection", projection):
        if not isinstance(x, Tensor):
            raise TypeError(f"{name} must be a torch.Tensor, not {type(x).__name__}")
    if coords.dtype != torch.float32:
        if coords.dtype == torch.bool or coords.is_complex():
            raise TypeError(f"coords must be real numbers, not {coords.dtype}")
        coords = coords.float()
    if projection.dtype not in FLOATS and projection.is_floating_point():
        projection = projection.float()
    if coords.ndim == 2:
        return _op(coords, projection)
    if coords.ndim == 0:
        raise ValueError("coords must have shape [..., n], not []")
    *leading, axes = coords.shape
    encoded = _op(coords.reshape(math.prod(leading), axes), projection)
    return encoded.view(*leading, encoded.shape[1])


def _outputs(coords: Tensor, projection: Tensor) -> tuple[Tensor]:
    expect("coords", coords, ("rows", "n"), (torch.float32,))
    expect("projection", projection, ("frequencies", coords.shape[1]), FLOATS)
    return (coords.new_empty((coords.shape[0], 2 * projection.shape[0])),)


_op = define(
    "fourier_encode(Tensor coords, Tensor projection) -> Tensor",
    _outputs,
    reference.fourier_encode,
    recomputed(reference.fourier_encode),
)
