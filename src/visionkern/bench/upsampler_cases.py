"""Falcon Perception's upsampler, beside the same steps in plain PyTorch."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from ..ops import upsampler as ops
from ..reference.upsampler import CHANNELS, GROUPS, TAPS, group_moments, windows
from .case import Case, Work

_HEADS, _DIM, _VALUE_DIM = 4, 32, 64


def _planes(x: Tensor) -> Tensor:
    return x[None].movedim(3, 1)


def _linear(side: int, dtype: torch.dtype) -> Work:
    x, into = torch.randn(2, side, side, CHANNELS).to(dtype)
    weight = (torch.randn(CHANNELS, CHANNELS) * CHANNELS**-0.5).to(dtype)
    moments, (gain, bias) = group_moments(x), torch.randn(2, CHANNELS).to(dtype)

    def ours() -> Tensor:
        ops.pixel_linear(into, x, weight, moments, gain, bias, 1e-5, x, None, None)
        return into

    def peer() -> Tensor:
        activated = F.silu(F.group_norm(_planes(x), GROUPS, gain, bias))
        return F.conv2d(activated, weight[..., None, None])[0].movedim(0, 2) + x

    return Work(ours, peer, 2 * x.numel() * CHANNELS, 2 * x.nbytes)


def _pool(side: int, factor: int, dtype: torch.dtype) -> Work:
    x, residual = torch.randn(2, side, side, CHANNELS).to(dtype)
    moments, (gain, bias) = group_moments(x), torch.randn(2, CHANNELS).to(dtype)

    def peer() -> Tensor:
        activated = F.silu(F.group_norm(_planes(x), GROUPS, gain, bias))
        return (F.avg_pool2d(activated, factor) + F.avg_pool2d(_planes(residual), factor))[0].movedim(0, 2)

    return Work(
        lambda: torch.add(*ops.pixel_pool(x, moments, gain, bias, 1e-5, residual, factor)),
        peer,
        0,
        2 * x.nbytes,
    )


def _unify(cells: int, channels: int, dtype: torch.dtype) -> Work:
    x, basis = torch.randn(cells, cells, channels).to(dtype), torch.randn(CHANNELS, TAPS, TAPS).to(dtype)
    inside = F.avg_pool2d(torch.ones_like(x[..., 0])[None], TAPS, 1, TAPS // 2, divisor_override=1)

    def peer() -> Tensor:
        filters = basis[:, None].repeat(channels, 1, 1, 1)
        responses = F.conv2d(_planes(x), filters, padding=TAPS // 2, groups=channels) / inside
        return responses.view(CHANNELS, channels, cells, cells).softmax(0).mean(1).movedim(0, 2)

    return Work(lambda: ops.unify_features(x, basis), peer, 2 * x.numel() * basis.numel(), x.nbytes)


def _local(side: int, cells: int, count: int | None, dtype: torch.dtype) -> Work:
    q, k = (torch.randn(length, length, _HEADS, _DIM).to(dtype) for length in (side, cells))
    v = torch.randn(cells, cells, _HEADS, _DIM if count else _VALUE_DIM).to(dtype)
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
            lambda: ops.local_attention(q, k, v, side), lambda: banded().movedim(0, 2), flops, 3 * q.nbytes
        )
    return Work(
        lambda: ops.local_logits(q, k, v, side, count),
        lambda: banded()[..., :count].sum(0).movedim(2, 0).float(),
        flops,
        q.nbytes + 4 * count * side * side,
    )


CASES = (
    Case("pixel_linear", "256x256x128", "group_norm + silu + conv2d + add", partial(_linear, 256)),
    Case("pixel_pool", "256x256x128 by 2", "group_norm + silu + avg_pool2d", partial(_pool, 256, 2)),
    Case("unify_features", "16x16x256", "conv2d + softmax + mean", partial(_unify, 16, 256)),
    Case("local_attention", "128x128 of 16x16", "SDPA in masked bands", partial(_local, 128, 16, None)),
    Case("local_logits", "8x128x128 of 16x16", "SDPA in masked bands + sum", partial(_local, 128, 16, 8)),
)
