"""A concatenation that costs no copy, since kernels write its parts in place."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..ops.memory import empty


class Concat:
    """Collects parts that are expected to add up to `length` along an axis.

    A kernel asks `reserve` where to write the next part. If any part was made elsewhere, they are copied.
    """

    def __init__(self, length: int, axis: int = 3) -> None:
        self._length, self._axis, self._end = length, axis, 0
        self._parts: list[Tensor] = []
        self._whole: Tensor | None = None
        self._reserved: Tensor | None = None
        self._in_place = True

    def reserve(self, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
        whole = *shape[: self._axis], self._length, *shape[self._axis + 1 :]
        if self._in_place and self._end + shape[self._axis] <= self._length:
            if self._whole is None:
                self._whole = empty(whole, dtype, device)
            if (self._whole.shape, self._whole.dtype) == (whole, dtype):
                self._reserved = self._whole.narrow(self._axis, self._end, shape[self._axis])
                return self._reserved
        return empty(shape, dtype, device)

    def holds(self, part: Tensor) -> bool:
        """Whether a kernel wrote it where it belongs. No hook has then seen it."""
        return part is self._reserved

    def add(self, part: Tensor) -> Tensor:
        self._in_place = self._in_place and self.holds(part)
        self._parts.append(part)
        self._end += part.shape[self._axis]
        return part

    def joined(self) -> Tensor:
        if self._in_place and self._whole is not None and self._end == self._length:
            return self._whole
        return torch.cat(self._parts, self._axis)
