"""Reads a dense attention mask on a CPU as key ranges, in NumPy, whose scans of bytes are the fastest."""

from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

_BIAS, _RAGGED = "the mask is a bias", "a row of the mask has more than two runs of keys"
_LARGE = 1 << 14  # elements


class Ranges(NamedTuple):
    """Each axis before the ranges' own has length 1 where the mask is the same along it."""

    bounds: NDArray[np.int32]  # [..., queries, 1 or 2, 2]
    # [..., queries, 1]. These rows see only keys at finfo.min, which drowns their logits, so they average.
    drowned: NDArray[np.bool_] | None = None


def unmasked(queries: int, keys: int, is_causal: bool) -> Ranges:
    """torch's causal mask starts at the top left corner."""
    bounds = np.zeros((queries, 1, 2), np.int32)
    bounds[:, 0, 1] = np.arange(1, queries + 1).clip(None, keys) if is_causal else keys
    return Ranges(bounds)


def read(mask: Tensor, keys: int, lowest: float) -> Ranges | str:
    """Or why it has none. True or 0 shows a key, and False or a number up to `lowest` hides it."""
    if 0 in (strides := mask.stride()):
        mask = mask[tuple(slice(None if stride else 1) for stride in strides)]
    # Biases and ragged masks mostly show in the last row, and are then refused before the rest is read.
    if mask.numel() > max(keys, _LARGE) and isinstance(
        last := read(mask[(-1,) * (mask.ndim - 1)][None], keys, lowest), str
    ):
        return last
    drowned = None
    if mask.dtype == torch.bool:
        seen = mask.numpy()
    else:
        values = mask.detach().float().numpy()
        seen = values == 0
        if np.count_nonzero(seen) + np.count_nonzero(values <= lowest) < values.size:
            return _BIAS
        if (blind := ~np.asarray(seen.any(-1))).any():
            rows = values[blind]
            seen[blind] = tops = (rows == rows.max(-1, keepdims=True)) & (rows > -np.inf)
            drowned = blind[..., None] if tops.any() else None
    bounds = _runs(seen, keys)
    return _RAGGED if bounds is None else Ranges(bounds, drowned)


def _runs(seen: NDArray[Any], keys: int) -> NDArray[np.int32] | None:
    rows, width = seen.size // seen.shape[-1], keys + 2
    framed = np.zeros((*seen.shape[:-1], width), np.bool_)
    framed[..., 1:-1] = seen
    flat = framed.reshape(-1)
    edges = flat[1:] != flat[:-1]
    if np.count_nonzero(edges) > 4 * rows:
        return None
    runs = edges.nonzero()[0].reshape(-1, 2)
    row = runs[:, 0] // width
    if (row[2:] == row[:-2]).any():
        return None
    place = np.zeros_like(row)
    place[1:] = row[1:] == row[:-1]
    bounds = np.zeros((rows, 1 + place.any(), 2), np.int32)
    bounds[row, place] = runs - (row * width)[:, None]
    return bounds.reshape(*seen.shape[:-1], -1, 2)
