"""The pages of the KV cache."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ..ops.memory import discard, on_huge_pages
from ..runtime.device import upload

PAGE_SIZE = 16

_WORTH_TRIMMING = 64 << 20  # bytes; fewer would only be faulted in again by the next request


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_SIZE)


def slots_of(pages: Sequence[int]) -> list[int]:
    return [slot for page in pages for slot in range(page * PAGE_SIZE, (page + 1) * PAGE_SIZE)]


@dataclass(frozen=True)
class CacheLayout:
    layers: int
    key_heads: int
    value_heads: int
    dim: int
    dtype: torch.dtype
    device: torch.device
    features: int = 0  # the room, in such values, that a context's token takes beside its pages
    notes: int = 0  # floats that a decode step leaves for the token that it predicts

    @property
    def page_bytes(self) -> int:
        values = self.layers * (self.key_heads + self.value_heads) * self.dim + self.features
        return PAGE_SIZE * values * self.dtype.itemsize


class PagePool:
    """`layers` holds each layer's caches of keys and values. `by_slot` shows them as pages of one token."""

    def __init__(self, layout: CacheLayout, pages: int) -> None:
        self.pages, self.device = pages, layout.device
        slots = layout.layers, pages, PAGE_SIZE
        self.memory = [
            torch.empty(*slots, heads, layout.dim, dtype=layout.dtype, device=self.device)
            for heads in (layout.key_heads, layout.value_heads)
        ]
        for part in self.memory:
            on_huge_pages(part)
        self.layers = list(zip(*self.memory, strict=True))
        self.by_slot = [(k.flatten(0, 1)[:, None], v.flatten(0, 1)[:, None]) for k, v in self.layers]
        # Released pages are reused first, so that a CPU never has to back the rest with memory.
        self._released: list[int] = []
        self._touched = 0

    @property
    def free_pages(self) -> int:
        return len(self._released) + self.pages - self._touched

    def take(self, count: int) -> list[int]:
        if count > self.free_pages:
            raise MemoryError(f"{count} pages of the KV cache are needed, and {self.free_pages} are free")
        taken, self._released = self._released[:count], self._released[count:]
        first, self._touched = self._touched, self._touched + count - len(taken)
        return [*taken, *range(first, self._touched)]

    def release(self, pages: list[int]) -> None:
        self._released = sorted(self._released + pages)

    def trim(self) -> None:
        """Gives up the memory of the free pages at the end, which one long answer may have left."""
        before = self._touched
        while self._released and self._released[-1] == self._touched - 1:
            self._touched = self._released.pop()
        if sum(part[:, self._touched : before].nbytes for part in self.memory) >= _WORTH_TRIMMING:
            for part in self.memory:
                for layer in part:
                    discard(layer[self._touched :])

    def restore(self, pages: list[int], copies: Sequence[Tensor]) -> None:
        index = upload(np.array(pages, dtype=np.int64), self.device)
        for copy, part in zip(copies, self.memory, strict=True):
            part.index_copy_(1, index, copy.to(part))
