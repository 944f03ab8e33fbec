"""Instance masks, kept as COCO run-length encodings."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, overload

import numpy as np
import torch
from torch import Tensor


@dataclass(frozen=True, repr=False)
class Masks(Sequence[Tensor]):
    """A sequence of bool masks [height, width], each decoded when it is asked for."""

    size: tuple[int, int]  # width, height
    counts: tuple[str, ...]  # COCO's compressed strings

    @classmethod
    def from_polygons(cls, instances: Iterable[Sequence[Tensor]], size: tuple[int, int]) -> "Masks":
        """Each instance is the union of its rings of x, y points. A ring needs three to have an inside."""
        from pycocotools import mask as coco  # only masks need it

        width, height = size
        counts = []
        for rings in instances:
            flat = [ring.flatten().tolist() for ring in rings if len(ring) >= 3]
            counts.append(coco.merge(coco.frPyObjects(flat or [[0.0] * 6], height, width))["counts"].decode())
        return cls(size, tuple(counts))

    def __len__(self) -> int:
        return len(self.counts)

    @overload
    def __getitem__(self, index: int) -> Tensor: ...
    @overload
    def __getitem__(self, index: slice) -> "Masks": ...
    def __getitem__(self, index: int | slice) -> "Tensor | Masks":
        if isinstance(index, slice):
            return Masks(self.size, self.counts[index])
        width, height = self.size
        runs = _run_lengths(self.counts[index])
        if min(runs, default=-1) < 0 or sum(runs) != width * height:
            raise ValueError(f"mask {index} is damaged: its runs do not cover {width} x {height} pixels")
        columns = np.repeat(np.arange(len(runs)) % 2 == 1, runs)
        return torch.from_numpy(columns).view(width, height).T

    def __repr__(self) -> str:
        return f"Masks({len(self)} of {self.size[0]} x {self.size[1]})"

    def dense(self) -> Tensor:
        """All the masks as bool [n, height, width]."""
        masks = torch.empty(len(self), self.size[1], self.size[0], dtype=torch.bool)
        for i, mask in enumerate(self):
            masks[i] = mask
        return masks

    def rle(self) -> list[dict[str, Any]]:
        """Each mask as COCO writes it in JSON; its `size` is [height, width]."""
        return [{"size": [self.size[1], self.size[0]], "counts": counts} for counts in self.counts]


def _run_lengths(counts: str) -> list[int]:
    """Strings may come from a file, and pycocotools would decode a damaged one into unwritten memory."""
    runs: list[int] = []
    value = bits = 0
    for character in counts:
        code = ord(character) - 48
        value, bits = value | (code & 31) << bits, bits + 5
        if not code & 32:
            value -= (code & 16) << (bits - 4)  # the sign
            runs.append(value + runs[-2] if len(runs) > 2 else value)
            value = bits = 0
    return runs
