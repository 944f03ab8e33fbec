"""Fourier features of coordinates."""

import math

import torch
from torch import Tensor

from ... import ops
from ..checks import FLOATS
from . import Draw, Samples, Timed, Work, register
from .axes import shape


def _fourier(dtype: torch.dtype, rows: int, axes: int, frequencies: int) -> Work:
    coords, projection = torch.rand(rows, axes), torch.randn(frequencies, axes).to(dtype)

    def peer() -> Tensor:
        angles = 2 * math.pi * coords @ projection.float().T
        return torch.cat([angles.cos(), angles.sin()], -1)

    return Work(
        lambda: ops.fourier_encode(coords, projection),
        {"matmul + cos + sin": peer},
        0,
        8 * rows * frequencies,
    )


@register(
    Timed(_fourier, "600x2x256"),
    dtypes=[torch.float32],
    like=lambda coords, projection: shape(math.prod(coords.shape[:-1]), *projection.shape[::-1]),
)
def fourier_encode(draw: Draw) -> Samples:
    for dtype in FLOATS:
        yield draw.float32(3, 2), draw.float32(130, 2).to(dtype)
