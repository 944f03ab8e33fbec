"""Falcon Perception's upsampler."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...reference.upsampler import CHANNELS, GROUPS, TAPS, group_moments, windows
from .. import upsampler as ops
from ..upsampler import MAX_CELLS, MAX_SIDE
from . import Cost, Draw, Samples, Timed, Work, register
from .axes import need, shape

_HEADS, _DIM, _VALUE_DIM = 4, 32, 64


def _planes(x: Tensor) -> Tensor:
    return x[None].movedim(3, 1)


def _norm(draw: Draw) -> tuple[Any, ...]:
    return draw.float32(2, GROUPS).exp(), *draw(2, CHANNELS), 1e-5


def _linear(dtype: torch.dtype, height: int, width: int) -> Work:
    x, into = torch.randn(2, height, width, CHANNELS).to(dtype)
    weight = (torch.randn(CHANNELS, CHANNELS) * CHANNELS**-0.5).to(dtype)
    moments, (gain, bias) = group_moments(x), torch.randn(2, CHANNELS).to(dtype)

    def ours() -> Tensor:
        ops.pixel_linear(into, x, weight, moments, gain, bias, 1e-5, x, None, None)
        return into

    def peer() -> Tensor:
        activated = F.silu(F.group_norm(_planes(x), GROUPS, gain, bias))
        return F.conv2d(activated, weight[..., None, None])[0].movedim(0, 2) + x

    return Work(ours, {"group_norm + silu + conv2d + add": peer}, 2 * x.numel() * CHANNELS, 2 * x.nbytes)


@register(
    Timed(_linear, "256x256"),
    like=lambda into, **_: shape(*into.shape[:2]),
    cost=lambda into, **_: Cost(2 * into.numel() * CHANNELS, into.dtype),
)
def pixel_linear(draw: Draw) -> Samples:
    def weight() -> torch.Tensor:
        return draw(CHANNELS, CHANNELS) / 8

    into, x, residual = draw(3, 7, 10, CHANNELS)
    yield into, x, weight(), *_norm(draw), residual, None, draw.float32(10, 2, 2, CHANNELS)
    colours, stem = draw.float32(2, 3, 3), draw.float32(3, CHANNELS)
    yield draw(2, 3, CHANNELS), colours, weight(), None, None, None, 0.0, colours, stem, None


def _pool(dtype: torch.dtype, height: int, width: int, *, factor: int = 2) -> Work:
    x, residual = torch.randn(2, height, width, CHANNELS).to(dtype)
    moments, (gain, bias) = group_moments(x), torch.randn(2, CHANNELS).to(dtype)

    def peer() -> Tensor:
        activated = F.silu(F.group_norm(_planes(x), GROUPS, gain, bias))
        return (F.avg_pool2d(activated, factor) + F.avg_pool2d(_planes(residual), factor))[0].movedim(0, 2)

    return Work(
        lambda: torch.add(*ops.pixel_pool(x, moments, gain, bias, 1e-5, residual, factor)),
        {"group_norm + silu + avg_pool2d": peer},
        0,
        2 * x.nbytes,
    )


@register(Timed(_pool, "256x256"), like=lambda x, factor, **_: shape(*x.shape[:2], factor=factor))
def pixel_pool(draw: Draw) -> Samples:
    yield draw(3, 15, CHANNELS), *_norm(draw), draw(3, 15, CHANNELS), 3


def _unify(dtype: torch.dtype, height: int, width: int, channels: int) -> Work:
    x, basis = torch.randn(height, width, channels).to(dtype), torch.randn(CHANNELS, TAPS, TAPS).to(dtype)
    inside = F.avg_pool2d(torch.ones_like(x[..., 0])[None], TAPS, 1, TAPS // 2, divisor_override=1)

    def peer() -> Tensor:
        filters = basis[:, None].repeat(channels, 1, 1, 1)
        responses = F.conv2d(_planes(x), filters, padding=TAPS // 2, groups=channels) / inside
        return responses.view(CHANNELS, channels, height, width).softmax(0).mean(1).movedim(0, 2)

    return Work(
        lambda: ops.unify_features(x, basis),
        {"conv2d + softmax + mean": peer},
        2 * x.numel() * basis.numel(),
        x.nbytes,
    )


@register(Timed(_unify, "16x16x256"), like=lambda x, **_: shape(*x.shape))
def unify_features(draw: Draw) -> Samples:
    yield draw(2, 3, 12), draw(CHANNELS, TAPS, TAPS) * 4


def _local(dtype: torch.dtype, side: int, cells: int, count: int | None) -> Work:
    need(side % cells == 0, "cells must divide side")
    need(side <= MAX_SIDE and cells <= MAX_CELLS, f"side is at most {MAX_SIDE}, and cells {MAX_CELLS}")
    q, k = (torch.randn(length, length, _HEADS, _DIM).to(dtype) for length in (side, cells))
    v = torch.randn(cells, cells, _HEADS, count + -count % _DIM if count else _VALUE_DIM).to(dtype)
    ranges, ratio = windows(side, cells), side // cells
    sees = torch.tensor([[low <= cell < high for cell in range(cells)] for low, high in ranges])

    def banded() -> Tensor:
        bands = []
        for top in range(0, side, ratio):
            rows = slice(ranges[top][0], ranges[top + ratio - 1][1])
            mask = (sees[top : top + ratio, None, rows, None] & sees[:, None]).view(ratio * side, -1)
            queries, keys, values = (
                x.flatten(0, 1).transpose(0, 1)[None] for x in (q[top : top + ratio], k[rows], v[rows])
            )
            bands.append(F.scaled_dot_product_attention(queries, keys, values, mask)[0])
        return torch.cat(bands, 1).unflatten(1, (side, side))

    flops = 2 * sum(high - low for low, high in ranges) ** 2 * _HEADS * (_DIM + (count or _VALUE_DIM))
    if count is None:
        return Work(
            lambda: ops.local_attention(q, k, v, side),
            {"SDPA in masked bands": lambda: banded().movedim(0, 2)},
            flops,
            3 * q.nbytes,
        )
    return Work(
        lambda: ops.local_logits(q, k, v, side, count),
        {"SDPA in masked bands + sum": lambda: banded()[..., :count].sum(0).movedim(2, 0).float()},
        flops,
        q.nbytes + 4 * count * side * side,
    )


def _like_local(q: Tensor, k: Tensor, side: int, count: int | None = None, **_: object) -> str | None:
    """Only of a whole square."""
    if q.shape[:2] != (side, side) or side % len(k):
        return None
    return shape(side, len(k), *([] if count is None else [count]))


@register(Timed(lambda dtype, side, cells: _local(dtype, side, cells, None), "128x16"), like=_like_local)
def local_attention(draw: Draw) -> Samples:
    for dim, width in (32, 64), (8, 5):
        yield draw(4, 9, 1, dim), draw(10, 10, 1, dim), draw(10, 10, 1, width), 20


@register(Timed(_local, "128x16x8"), like=_like_local)
def local_logits(draw: Draw) -> Samples:
    for dim, width in (32, 32), (8, 5):
        yield draw(4, 5, 2, dim), draw(10, 10, 2, dim), draw(10, 10, 2, width), 20, 3
