"""Paged attention, and the writes to its KV cache."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ... import ops
from . import Cost, Draw, Peers, Samples, Timed, Work, ints, register
from .attention import HEAD_SIZES
from .axes import need, shape


def _paged(
    dtype: torch.dtype,
    sequences: int,
    keys: int,
    heads: int,
    dim: int,
    *,
    queries: int = 1,
    kv_heads: int = 0,
    page_size: int = 16,
) -> Work:
    """Each of a sequence's queries sees all of its keys."""
    kv_heads, pages = kv_heads or heads, sequences * -(-keys // page_size)
    need(heads % kv_heads == 0, "kv_heads must divide heads")
    q = torch.randn(sequences * queries, heads, dim).to(dtype)
    k, v = (torch.randn(pages, page_size, kv_heads, dim).to(dtype) for _ in range(2))
    table = torch.randperm(pages).view(sequences, -1).int()
    lengths = torch.full((sequences,), keys, dtype=torch.int32)
    starts, prefix = (torch.arange(sequences + 1).int() * queries, lengths) if queries > 1 else (None, None)
    hk, hv = (x[table].flatten(1, 2)[:, :keys].transpose(1, 2).contiguous() for x in (k, v))
    # The heads of one group are so many more queries.
    hq = q.view(sequences, queries, kv_heads, -1, dim).transpose(1, 2).flatten(2, 3)

    def ungrouped(out: Tensor) -> Tensor:
        return out.unflatten(2, (queries, -1)).transpose(1, 2).reshape(q.shape)

    peers: Peers = {"SDPA, unpaged": lambda: ungrouped(F.scaled_dot_product_attention(hq, hk, hv))}
    if queries <= 16:
        peers["matmul + softmax, unpaged"] = lambda: ungrouped((hq * dim**-0.5 @ hk.mT).softmax(-1) @ hv)
    return Work(
        lambda: ops.paged_attention(q, k, v, table, lengths, cu_seqlens_q=starts, prefix_lens=prefix),
        peers,
        4 * q.numel() * keys,
        2 * (hk.nbytes + q.nbytes),
    )


def _like_paged(q: Tensor, k_cache: Tensor, cache_seqlens: Tensor, **_: object) -> str | None:
    """Each step of a decoder has one more key, so lengths are rounded up to four steps an octave."""
    if not (sequences := int(cache_seqlens.count_nonzero())):
        return None
    keys, (page_size, kv_heads) = int(cache_seqlens.sum()) // sequences, k_cache.shape[1:3]
    keys += -keys % max(16, 1 << max(keys.bit_length() - 3, 0))
    options = {"queries": -(-len(q) // sequences), "kv_heads": kv_heads * (kv_heads != q.shape[1])}
    return shape(sequences, keys, *q.shape[1:], page_size=page_size, **options)


def _paged_cost(q: Tensor, k_cache: Tensor, v_cache: Tensor, cache_seqlens: Tensor, **_: object) -> Cost:
    keys = int(cache_seqlens.sum())
    if len(q) >= 64:  # the prefill of one image, whose tokens all see each other
        return Cost(4 * keys * q.numel(), q.dtype, bytes=0, part="attention")
    return Cost(bytes=keys * (k_cache[0, 0].nbytes + v_cache[0, 0].nbytes), part="paged attention")


@register(
    Timed(_paged, "8x2048x16x128", quick=True),
    Timed(_paged, "32x2048x16x128", quick=True, gpu_only=True),
    like=_like_paged,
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


def _append(dtype: torch.dtype, tokens: int, heads: int, dim: int) -> Work:
    k, v = torch.randn(tokens, 2, heads, dim).to(dtype).unbind(1)
    pages = max(64, tokens // 8)
    mine, theirs = torch.zeros(2, 2, pages, 16, heads, dim, dtype=dtype)
    slots = torch.randperm(pages * 16)[:tokens]

    def ours() -> Tensor:
        ops.append_kv(k, v, mine[0], mine[1], slots)
        return mine

    def peer() -> Tensor:
        theirs[0].flatten(0, 1).index_copy_(0, slots, k)
        theirs[1].flatten(0, 1).index_copy_(0, slots, v)
        return theirs

    return Work(ours, {"index_copy_": peer}, 0, 4 * k.nbytes)


@register(
    Timed(_append, "590x12x64"),
    like=lambda k, **_: shape(*k.shape),
    cost=lambda k, v, **_: Cost(bytes=2 * (k.nbytes + v.nbytes)),
)
def append_kv(draw: Draw) -> Samples:
    for dim in 8, 5:
        yield *draw(2, 3, 2, dim), *draw(2, 4, 3, 2, dim), ints(7, -1, 2)


def _copy(dtype: torch.dtype, pages: int, page_size: int, heads: int, dim: int) -> Work:
    mine = torch.randn(2, 2 * pages, page_size, heads, dim).to(dtype)
    theirs = mine.clone()
    source, target = torch.randperm(2 * pages).view(2, -1)

    def ours() -> Tensor:
        ops.copy_pages(mine[0], mine[1], source, target)
        return mine

    def peer() -> Tensor:
        for cache in theirs:
            cache.index_copy_(0, target, cache.index_select(0, source))
        return theirs

    return Work(ours, {"index_copy_": peer}, 0, mine.nbytes)


def _copy_cost(k_cache: Tensor, v_cache: Tensor, source: Tensor, **_: object) -> Cost:
    return Cost(bytes=2 * len(source) * (k_cache[0].nbytes + v_cache[0].nbytes))


@register(
    Timed(_copy, "32x16x12x64"),
    like=lambda k_cache, source, **_: shape(len(source), *k_cache.shape[1:]),
    cost=_copy_cost,
)
def copy_pages(draw: Draw) -> Samples:
    for dim in 8, 5:
        yield *draw(2, 4, 3, 2, dim), ints(0, 0), ints(3, 1)
