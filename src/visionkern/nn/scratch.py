"""Memory that inference writes again and again."""

import math

import torch
from torch import Tensor

from ..ops.modes import in_inference_mode
from ..ops.processors import recycled
from ..ops.tape import constant


class Scratch:
    """Buffers by name. Asking for a name again gives the same memory, which is then still in the cache."""

    def __init__(self, like: Tensor) -> None:
        self._device, self._dtype = like.device, like.dtype
        self._buffers: dict[tuple[str, torch.dtype], Tensor] = {}

    @property
    def nbytes(self) -> int:
        return sum(buffer.nbytes for buffer in self._buffers.values())

    def __call__(self, name: str, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        key, count = (name, dtype or self._dtype), math.prod(shape)
        if key not in self._buffers or len(self._buffers[key]) < count:
            # Outside inference mode, or else no call outside it could write it.
            self._buffers[key] = in_inference_mode(
                lambda: recycled(torch.empty(count, dtype=key[1], device=self._device)), False
            )
        return constant(self._buffers[key][:count].view(shape))
