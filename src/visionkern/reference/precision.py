"""References compute in float32 or better, whatever autocast says."""

import torch
from torch import Tensor


def widen(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def einsum(equation: str, a: Tensor, b: Tensor) -> Tensor:
    with torch.autocast("cpu" if a.is_meta else a.device.type, enabled=False):
        return torch.einsum(equation, widen(a), widen(b))
