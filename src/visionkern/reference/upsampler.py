"""The private ops of Falcon Perception's upsampler. A map is [height, width, channels]."""

import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from . import precision
from .precision import einsum

CHANNELS, GROUPS, TAPS = 128, 8, 5
REACH = 0.1  # how far a pixel sees, as a share of the side
_TILE = 32  # pixels on a side that attend together


def group_moments(x: Tensor) -> Tensor:
    """The mean and the variance of each group of a map's channels, as [2, groups]."""
    variance, mean = torch.var_mean(precision.widen(x).unflatten(2, (GROUPS, -1)), (0, 1, 3), correction=0)
    return torch.stack([mean, variance])


def _activated(x: Tensor, moments: Tensor, gain: Tensor, bias: Tensor, eps: float) -> Tensor:
    mean, variance = moments.repeat_interleave(CHANNELS // GROUPS, 1)
    return F.silu(precision.widen(((x - mean) * (variance + eps).rsqrt() * gain + bias).to(x.dtype)))


def rotate(x: Tensor, turns: Tensor) -> Tensor:
    """RoPE by a row's angles plus a column's. `turns` is [side, (row, column), (cos, sin), channels]."""
    (row_cos, row_sin), (cos, sin) = turns[: len(x), 0, :, None].unbind(1), turns[: x.shape[1], 1].unbind(1)
    first, second = x.chunk(2, 2)
    crossed = torch.cat([-second, first], 2)
    return (x * (row_cos * cos - row_sin * sin) + crossed * (row_sin * cos + row_cos * sin)).to(x.dtype)


def pixel_linear(
    into: Tensor,
    x: Tensor,
    weight: Tensor,
    moments: Tensor | None,
    gain: Tensor | None,
    bias: Tensor | None,
    eps: float,
    residual: Tensor | None,
    stem: Tensor | None,
    turns: Tensor | None,
) -> Tensor:
    def read(given: Tensor) -> Tensor:
        if stem is None or given.shape[2] == CHANNELS:
            return precision.widen(given)
        return einsum("yxi,io->yxo", given, stem).to(precision.widen(weight).dtype)

    y = read(x)
    if moments is not None and gain is not None and bias is not None:
        y = _activated(y, moments, gain, bias, eps)
    y = einsum("yxi,oi->yxo", y, weight)
    y = y if residual is None else y + read(residual)
    return group_moments(into.copy_(y if turns is None else rotate(y, turns)))


def pool(x: Tensor, factor: int) -> Tensor:
    return x.unflatten(1, (-1, factor)).unflatten(0, (-1, factor)).mean((1, 3)) if factor > 1 else x


def pixel_pool(
    x: Tensor, moments: Tensor, gain: Tensor, bias: Tensor, eps: float, residual: Tensor, factor: int
) -> tuple[Tensor, Tensor]:
    activated = _activated(precision.widen(x), moments, gain, bias, eps)
    return pool(activated, factor).to(x.dtype), pool(precision.widen(residual), factor).to(x.dtype)


def unify_features(x: Tensor, basis: Tensor) -> Tensor:
    def patches(planes: Tensor) -> Tensor:
        return F.pad(planes, (0, 0, *[TAPS // 2] * 4)).unfold(0, TAPS, 1).unfold(1, TAPS, 1)

    inside = patches(torch.ones_like(x[..., :1])).sum((3, 4))
    filtered = einsum("yxcij,bij->yxcb", patches(x), basis) / inside[..., None]
    # The model was trained with this reshape where a transpose was meant.
    return filtered.reshape(*x.shape[:2], CHANNELS, x.shape[2]).softmax(2).mean(3).to(x.dtype)


def windows(side: int, cells: int) -> list[list[int]]:
    """The half-open range of cells that each pixel sees along an axis. Rounding to float32 decides ties."""
    centres = (np.arange(side, dtype=np.float32) + 0.5) / np.float32(side)
    low, high = ((centres + np.float32(step)).clip(0, 1) * np.float32(cells) for step in (-REACH, REACH))
    return np.stack([np.floor(low), np.ceil(high)], 1).astype(int).tolist()


def local_attention(q: Tensor, k: Tensor, v: Tensor, side: int) -> Tensor:
    ranges = windows(int(side), int(k.shape[0]))

    def seen(run: list[list[int]]) -> tuple[slice, Tensor]:
        """The cells that any of a run of pixels sees, and which of them each sees."""
        cells = range(run[0][0], run[-1][1])
        mask = [[low <= cell < high for cell in cells] for low, high in run]
        return slice(cells.start, cells.stop), torch.tensor(mask, device=q.device)

    def attend(tile: Tensor, down: tuple[slice, Tensor], across: tuple[slice, Tensor]) -> Tensor:
        logits = einsum("yxhd,ijhd->hyxij", tile, k[down[0], across[0]]) * q.shape[3] ** -0.5
        logits = logits.masked_fill(~(down[1][:, None, :, None] & across[1][:, None]), -math.inf)
        weights = logits.flatten(3).softmax(3)
        return einsum("hyxk,khd->yxhd", weights, v[down[0], across[0]].flatten(0, 1)).to(q.dtype)

    rows, columns = (
        [seen(ranges[i : min(i + _TILE, n)]) for i in range(0, n, _TILE)] for n in map(int, q.shape[:2])
    )
    bands = []
    for band, down in zip(q.split(_TILE), rows, strict=True):
        tiles = zip(band.split(_TILE, 1), columns, strict=True)
        bands.append(torch.cat([attend(tile, down, across) for tile, across in tiles], 1))
    return torch.cat(bands)


def local_logits(q: Tensor, k: Tensor, v: Tensor, side: int, count: int) -> Tensor:
    shares = local_attention(precision.widen(q), k, v[..., :count], side)
    return shares.sum(2).movedim(2, 0).to(torch.promote_types(q.dtype, torch.float32))
