"""Multi-scale deformable attention, and its backward pass."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ... import ops
from . import Draw, Samples, Timed, Work, ints, register
from .attention import with_backward
from .axes import need, shape


def by_grid_sample(
    value: Tensor, shapes: Sequence[Sequence[int]], locations: Tensor, weights: Tensor
) -> Tensor:
    """What models run where their CUDA extension is missing."""
    batch, queries = weights.shape[:2]
    maps = value.permute(0, 2, 3, 1).flatten(0, 1).split([height * width for height, width in shapes], 2)
    grids, factors = (x.to(value.dtype).transpose(1, 2).flatten(0, 1) for x in (2 * locations - 1, weights))
    parts = (
        F.grid_sample(x.unflatten(2, sides), grids[:, :, i], align_corners=False) * factors[:, None, :, i]
        for i, (x, sides) in enumerate(zip(maps, shapes, strict=True))
    )
    total = sum((part.sum(3) for part in parts), value.new_zeros(()))
    return total.view(batch, -1, queries).transpose(1, 2).contiguous()


def _deformable(
    dtype: torch.dtype,
    batch: int,
    height: int,
    width: int,
    heads: int,
    dim: int,
    *,
    levels: int = 4,
    points: int = 4,
    queries: int = 0,
) -> Work:
    """Each level halves the one before.

    In an encoder (0 `queries`), each key is a query and samples around itself. A decoder's lie anywhere.
    """
    need(levels <= 32, "levels must be at most 32")
    shapes = [(-(-height >> i), -(-width >> i)) for i in range(levels)]
    pixels = [torch.cartesian_prod(*((torch.arange(n) + 0.5) / n for n in level)).flip(1) for level in shapes]
    centres, sides = torch.cat(pixels), torch.tensor(shapes)
    value = torch.randn(batch, len(centres), heads, dim).to(dtype)
    centres = torch.rand(queries, 2) if queries else centres
    # Sixteenths of a pixel, off the centres, where a location's gradient jumps.
    places = centres[:, None, None, None] * sides.flip(1)[:, None]
    places = places + 2 * torch.randn(batch, len(centres), heads, levels, points, 2)
    locations = ((places * 16).floor() + 0.5) / 16 / sides.flip(1)[:, None]
    weights = (
        torch.randn(batch, len(centres), heads, levels * points).softmax(3).unflatten(3, (levels, points))
    )
    leaves = value.requires_grad_(), locations.requires_grad_(), weights.requires_grad_()
    read = min(value.nbytes, 4 * weights.numel() * dim * value.itemsize)
    return Work(
        lambda: ops.deformable_attention(value, sides, locations, weights),
        {"grid_sample": lambda: by_grid_sample(value, shapes, locations, weights)},
        8 * weights.numel() * dim,
        read + 3 * weights.nbytes + batch * len(centres) * heads * dim * value.itemsize,
        (leaves, leaves),
    )


def _like(value: Tensor, spatial_shapes: Tensor, weights: Tensor, **_: object) -> str:
    (batch, keys, heads, dim), levels, queries = value.shape, len(spatial_shapes), weights.shape[1]
    options = {"levels": levels, "points": weights.shape[3] // levels, "queries": queries * (queries != keys)}
    return shape(batch, *max(spatial_shapes.tolist()), heads, dim, **options)


_TIMED = (
    Timed(_deformable, "100x100x8x32"),  # Grounding DINO's encoder, on 800 x 800
    Timed(_deformable, "80x80x8x32,levels=3,queries=300"),  # RT-DETR's decoder
    Timed(_deformable, "8x100x100x8x32", gpu_only=True),
)


@register(*_TIMED, like=_like)
def deformable_attention(draw: Draw) -> Samples:
    for dim in 32, 5:
        locations, weights = 0.5 + 0.4 * draw.float32(2, 5, 2, 20), draw(2, 5, 2, 10)
        yield draw(2, 14, 2, dim), ints([3, 4], [2, 1]), locations, weights


@register(*with_backward(_TIMED, 2))
def deformable_attention_backward(draw: Draw) -> Samples:
    for value, *rest in deformable_attention(draw):
        yield draw(*rest[-1].shape[:3], value.shape[3]), value, *rest
