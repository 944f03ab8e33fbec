"""The checksum of some bytes."""

import torch
import torch.nn.functional as F
from torch import Tensor

_STEP = 0x9E3779B97F4A7C15 - 2**64  # 2^64 over the golden ratio, as an int64
_HALF = 2**32 - 1


def checksum(data: Tensor) -> Tensor:
    """Each 64-bit word is keyed by its place, and adds itself and the product of its halves. Sums wrap."""
    words = F.pad(data, (0, 8 - len(data) % 8)).view(torch.int64)[: -(-len(data) // 8)]
    keyed = words ^ torch.arange(1, len(words) + 1, device=data.device) * _STEP
    return (keyed + (keyed & _HALF) * (keyed >> 32 & _HALF)).sum(0, keepdim=True)
