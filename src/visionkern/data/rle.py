"""Instance masks, kept as COCO run-length encodings."""

import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, overload

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

_MAX_PIXELS = 2**31 - 1  # pycocotools counts in 32 bits
_BYTES_AT_ONCE = 1 << 16  # bounds the memory that noise takes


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

    @classmethod
    def from_packed(cls, packed: Tensor, size: tuple[int, int]) -> "Masks":
        """From uint8 [n, height, ceil(width / 8)] on any device, in the bit order of `numpy.packbits`."""
        from pycocotools import mask as coco

        width, height = map(operator.index, size)
        if not (width > 0 and 0 < width * height <= _MAX_PIXELS):
            raise ValueError(f"size must be a positive width and height of under 2^31 pixels, not {size}")
        if not isinstance(packed, Tensor) or packed.dtype != torch.uint8:
            given = packed.dtype if isinstance(packed, Tensor) else type(packed).__name__
            raise TypeError(f"packed must be a torch.uint8 tensor with 8 columns a byte, not {given}")
        if packed.shape[1:] != (height, row_bytes := (width + 7) // 8):
            raise ValueError(
                f"packed masks of {width} x {height} have shape [n, {height}, {row_bytes}], "
                f"not {list(packed.shape)}"
            )
        counts = []
        for mask in packed:
            rle: Any = {"size": [height, width], "counts": _column_runs(mask.cpu().numpy(), width)}
            counts.append(coco.frPyObjects([rle], height, width)[0]["counts"].decode())
        return cls((width, height), tuple(counts))

    def __len__(self) -> int:
        return len(self.counts)

    @overload
    def __getitem__(self, index: int) -> Tensor: ...
    @overload
    def __getitem__(self, index: slice | list[int]) -> "Masks": ...
    def __getitem__(self, index: int | slice | list[int]) -> "Tensor | Masks":
        if isinstance(index, slice):
            return Masks(self.size, self.counts[index])
        if isinstance(index, list):
            if any(isinstance(i, bool) for i in index):
                raise TypeError("masks are chosen by a list of indices, not of bools")
            return Masks(self.size, tuple(self.counts[i] for i in index))
        width, height = self.size
        runs = run_lengths(self.counts[index])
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

    def pasted(self, corner: tuple[int, int], size: tuple[int, int]) -> "Masks":
        """In a larger image, which is never held whole."""
        from pycocotools import mask as coco

        (width, height), counts = size, []
        for mask in self:
            x, y = np.nonzero(np.diff(mask.numpy().T, axis=1, prepend=False, append=False))
            edges = (x + corner[0]) * height + y + corner[1]
            # A run that fills a column goes on in the next.
            edges, times = np.unique(edges, return_counts=True)
            edges = edges[(times == 1) & (edges < width * height)]
            rle: Any = {
                "size": [height, width],
                "counts": np.diff([0, *edges, width * height]).astype(np.uint32),
            }
            counts.append(coco.frPyObjects([rle], height, width)[0]["counts"].decode())
        return Masks(size, tuple(counts))

    def united(self, groups: Iterable[list[int]]) -> "Masks":
        """The union of each group."""
        from pycocotools import mask as coco

        rles: Any = self.rle()
        unions = (coco.merge([rles[i] for i in group])["counts"] for group in groups)
        return Masks(self.size, tuple(x if isinstance(x, str) else x.decode() for x in unions))

    def rle(self) -> list[dict[str, Any]]:
        """Each mask as COCO writes it in JSON; its `size` is [height, width]."""
        return [{"size": [self.size[1], self.size[0]], "counts": counts} for counts in self.counts]


def _column_runs(packed: NDArray[np.uint8], width: int) -> NDArray[np.uint32]:
    """COCO's runs go down the columns, so one starts wherever a bit differs from the bit above it."""
    height, row_bytes = packed.shape
    changes = np.empty((height, row_bytes), np.uint8)
    np.bitwise_xor(packed[1:], packed[:-1], out=changes[1:])
    # Above a column's top is the foot of the column before it.
    changes[0] = packed[0] ^ np.packbits(np.append(False, np.unpackbits(packed[-1])[:-1]))
    changes[:, -1] &= 0xFF << (-width % 8) & 0xFF
    changed = changes != 0
    step = row_bytes if np.count_nonzero(changed) <= _BYTES_AT_ONCE else max(1, _BYTES_AT_ONCE // height)
    starts = [np.zeros(1, np.uint32)]
    for left in range(0, row_bytes, step):
        strip = changed[:, left : left + step]
        y, x = np.divmod(np.flatnonzero(strip), strip.shape[1])
        byte, bit = np.divmod(np.flatnonzero(np.unpackbits(changes[y, left + x]).view(bool)), 8)
        starts.append(np.sort(((8 * (left + x[byte]) + bit) * height + y[byte]).astype(np.uint32)))
    return np.diff(np.concatenate([*starts, np.array([width * height], np.uint32)]))


def run_lengths(counts: str) -> list[int]:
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
