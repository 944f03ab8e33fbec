"""Fourier features of coordinates."""

import math
from functools import partial

import torch
from torch import Tensor

from ... import ops
from ..checks import FLOATS
from . import Draw, Samples, Timed, Work, register


def _fourier(rows: int, frequencies: int, dtype: torch.dtype) -> Work:
    coords, projection = torch.rand(rows, 2), torch.randn(frequencies, 2).to(dtype)

    def peer() -> Tensor:
        angles = 2 * math.pi * coords @ projection.float().T
        return torch.cat([angles.cos(), angles.sin()], -1)

    return Work(lambda: ops.fourier_encode(coords, projection), peer, 0, 8 * rows * frequencies)


@register(Timed("600x2x256", "matmul + cos + sin", partial(_fourier, 600, 256)), dtypes=[torch.float32])
def fourier_encode(draw: Draw) -> Samples:
    for dtype in FLOATS:
        yield draw.float32(3, 2), draw.float32(130, 2).to(dtype)
