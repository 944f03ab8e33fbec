"""Paged attention, and the writes to its KV cache."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from ... import ops
from . import Cost, Draw, Samples, Timed, Work, ints, register
from .attention import HEAD_SIZES


def _paged(sequences: int, keys: int, heads: int, dim: int, dtype: torch.dtype, page_size: int = 16) -> Work:
    pages = sequences * keys // page_size
    q = torch.randn(sequences, heads, dim).to(dtype)
    k, v = (torch.randn(pages, page_size, heads, dim).to(dtype) for _ in range(2))
    table = torch.randperm(pages).view(sequences, -1).int()
    lengths = torch.full((sequences,), keys, dtype=torch.int32)
    hk, hv = (x[table].flatten(1, 2).transpose(1, 2).contiguous() for x in (k, v))
    return Work(
        lambda: ops.paged_attention(q, k, v, table, lengths),
        lambda: F.scaled_dot_product_attention(q[:, :, None], hk, hv)[:, :, 0],
        4 * k.numel(),
        2 * k.nbytes,
    )


def _paged_cost(q: Tensor, k_cache: Tensor, v_cache: Tensor, cache_seqlens: Tensor, **_: object) -> Cost:
    keys = int(cache_seqlens.sum())
    if len(q) >= 64:  # the prefill of one image, whose tokens all see each other
        return Cost(4 * keys * q.numel(), q.dtype, bytes=0, part="attention")
    return Cost(bytes=keys * (k_cache[0, 0].nbytes + v_cache[0, 0].nbytes), part="paged attention")


@register(
    Timed("8x2048x16x128", "SDPA, unpaged", partial(_paged, 8, 2048, 16, 128), quick=True),
    Timed("32x2048x16x128", "SDPA, unpaged", partial(_paged, 32, 2048, 16, 128), quick=True, gpu_only=True),
    cost=_paged_cost,
)
def paged_attention(draw: Draw) -> Samples:
    tables = ints([2, 0], [1, 0]), ints(270, 70), ints(0, 3, 23), ints(270, 60)
    for dim in HEAD_SIZES:
        caches = draw(3, 150, 2, dim), draw(3, 150, 1, dim)
        yield draw(23, 2, dim), *caches, *tables, None, draw.float32(2)


@register()
def paged_attention_backward(draw: Draw) -> Samples:
    for q, *rest in paged_attention(draw):
        yield draw(*q.shape), draw.float32(*q.shape[:2]), q, *rest


def _append(tokens: int, heads: int, dim: int, dtype: torch.dtype) -> Work:
    k, v = torch.randn(tokens, 2, heads, dim).to(dtype).unbind(1)
    mine, theirs = torch.zeros(2, 2, 64, 16, heads, dim, dtype=dtype)
    slots = torch.randperm(64 * 16)[:tokens]

    def ours() -> Tensor:
        ops.append_kv(k, v, mine[0], mine[1], slots)
        return mine

    def peer() -> Tensor:
        theirs[0].flatten(0, 1).index_copy_(0, slots, k)
        theirs[1].flatten(0, 1).index_copy_(0, slots, v)
        return theirs

    return Work(ours, peer, 0, 4 * k.nbytes)


@register(
    Timed("590x12x64", "index_copy_", partial(_append, 590, 12, 64)),
    cost=lambda k, v, **_: Cost(bytes=2 * (k.nbytes + v.nbytes)),
)
def append_kv(draw: Draw) -> Samples:
    for dim in 8, 5:
        yield *draw(2, 3, 2, dim), *draw(2, 4, 3, 2, dim), ints(7, -1, 2)


def _copy(pages: int, heads: int, dim: int, dtype: torch.dtype) -> Work:
    mine = torch.randn(2, 2 * pages, 16, heads, dim).to(dtype)
    theirs = mine.clone()
    source, target = torch.randperm(2 * pages).view(2, -1)

    def ours() -> Tensor:
        ops.copy_pages(mine[0], mine[1], source, target)
        return mine

    def peer() -> Tensor:
        for cache in theirs:
            cache.index_copy_(0, target, cache.index_select(0, source))
        return theirs

    return Work(ours, peer, 0, mine.nbytes)


def _copy_cost(k_cache: Tensor, v_cache: Tensor, source: Tensor, **_: object) -> Cost:
    return Cost(bytes=2 * len(source) * (k_cache[0].nbytes + v_cache[0].nbytes))


@register(Timed("32x16x12x64", "index_copy_", partial(_copy, 32, 12, 64)), cost=_copy_cost)
def copy_pages(draw: Draw) -> Samples:
    for dim in 8, 5:
        yield *draw(2, 4, 3, 2, dim), ints(0, 0), ints(3, 1)
