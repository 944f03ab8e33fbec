import math

import torch
from torch import Tensor

from . import precision

__all__ = ["fourier_encode"]


def fourier_encode(coords: Tensor, projection: Tensor) -> Tensor:
    # No matmul, which a GPU may round to TF32.
    angles = 2 * math.pi * (precision.widen(coords)[..., None, :] * precision.widen(projection)).sum(-1)
    return torch.cat([angles.cos(), angles.sin()], -1)
