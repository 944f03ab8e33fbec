"""References compute in float32 or better, whatever autocast says."""

from contextlib import nullcontext

import torch
from torch import Tensor


def widen(x: Tensor) -> Tensor:
    return x if x.dtype == torch.float64 else x.float()


def einsum(equation: str, a: Tensor, b: Tensor) -> Tensor:
    device = "cpu" if a.is_meta else a.device.type
    # An exported program would keep the context even where it does nothing.
    with torch.autocast(device, enabled=False) if torch.is_autocast_enabled(device) else nullcontext():
        return torch.einsum(equation, widen(a), widen(b))
