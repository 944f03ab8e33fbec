"""The pages of the key-value cache."""

from dataclasses import dataclass

import torch
from torch import Tensor

PAGE_SIZE = 16


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_SIZE)


def slots_of(pages: list[int], tokens: int) -> Tensor:
    """The first slots of these pages, on the CPU."""
    firsts = torch.tensor(pages, dtype=torch.int32, device="cpu") * PAGE_SIZE
    return (firsts[:, None] + torch.arange(PAGE_SIZE, dtype=torch.int32, device="cpu")).flatten()[:tokens]


@dataclass(frozen=True)
class CacheLayout:
    layers: int
    heads: int
    dim: int
    dtype: torch.dtype
    device: torch.device

    @property
    def page_bytes(self) -> int:
        return 2 * self.layers * PAGE_SIZE * self.heads * self.dim * self.dtype.itemsize


class PagePool:
    """`layers` holds each layer's caches of keys and values. `by_slot` shows them as pages of one token."""

    def __init__(self, layout: CacheLayout, pages: int) -> None:
        shape = layout.layers, 2, pages, PAGE_SIZE, layout.heads, layout.dim
        self.memory = torch.empty(shape, dtype=layout.dtype, device=layout.device)
        self.layers = [(k, v) for k, v in self.memory]
        self.by_slot = [(k, v) for k, v in self.memory.flatten(2, 3).unsqueeze(3)]
        self._free = list(range(pages))

    @property
    def free_pages(self) -> int:
        return len(self._free)

    def take(self, count: int) -> list[int]:
        if count > len(self._free):
            raise MemoryError(
                f"{count} pages of the key-value cache are needed, and {len(self._free)} are free"
            )
        taken, self._free = self._free[:count], self._free[count:]
        return taken

    def release(self, pages: list[int]) -> None:
        # They are reused first, so that a CPU never has to back the rest with memory.
        self._free[:0] = pages
