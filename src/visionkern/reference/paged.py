import torch
from torch import Tensor

from .attention import hybrid_attention

__all__ = ["append_kv", "copy_pages", "paged_attention"]


def paged_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    block_table: Tensor,
    cache_seqlens: Tensor,
    *,
    cu_seqlens_q: Tensor | None = None,
    prefix_lens: Tensor | None = None,
    softmax_scale: float | None = None,
    sinks: Tensor | None = None,
    return_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    tokens, key_ranges = unpage(len(q), k_cache, block_table, cache_seqlens, cu_seqlens_q, prefix_lens)
    k, v = k_cache[tokens], v_cache[tokens]
    return hybrid_attention(
        q, k, v, key_ranges, softmax_scale=softmax_scale, sinks=sinks, return_lse=return_lse
    )


def append_kv(k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, slot_mapping: Tensor) -> None:
    pages, page_size = k_cache.shape[:2]
    kept = slot_mapping != -1
    slots = slot_mapping[kept].long()
    _check_indices("slot_mapping", slots, pages * page_size, "slots")
    if len(slots.unique()) < len(slots):
        raise ValueError("slot_mapping names a slot twice; each token needs its own")
    k_cache[slots // page_size, slots % page_size] = k[kept]
    v_cache[slots // page_size, slots % page_size] = v[kept]


def copy_pages(k_cache: Tensor, v_cache: Tensor, source: Tensor, target: Tensor) -> None:
    _check_indices("source", source, len(k_cache), "pages")
    _check_indices("target", target, len(k_cache), "pages")
    written = target[target != source]
    if len(written.unique()) < len(written) or torch.isin(written, source).any():
        raise ValueError(
            "a target page is also a source or another target; each copy needs a page of its own"
        )
    k_cache[target] = k_cache[source]
    v_cache[target] = v_cache[source]


def unpage(
    queries: int,
    cache: Tensor,
    block_table: Tensor,
    cache_seqlens: Tensor,
    cu_seqlens_q: Tensor | None,
    prefix_lens: Tensor | None,
) -> tuple[tuple[Tensor, Tensor], Tensor]:
    """The page and place of every cached token, sequence after sequence, and key ranges into that list."""
    page_size, device = cache.shape[1], cache.device
    lengths, capacity = cache_seqlens.long(), block_table.shape[1] * page_size
    starts = torch.arange(len(lengths) + 1, device=device) if cu_seqlens_q is None else cu_seqlens_q.long()
    prefixes = torch.zeros_like(lengths) if prefix_lens is None else prefix_lens.long()
    if starts[0] != 0 or starts[-1] != queries or (starts.diff() < 0).any():
        raise ValueError(f"cu_seqlens_q must rise from 0 to {queries}, the number of queries")
    if ((lengths < 0) | (lengths > capacity)).any():
        raise ValueError(f"cache_seqlens must be 0 to {capacity}, the tokens that a row of block_table holds")
    if (prefixes < 0).any():
        raise ValueError("prefix_lens cannot be negative")

    sequence, position = (torch.arange(capacity, device=device) < lengths[:, None]).nonzero().unbind(1)
    pages = block_table[sequence, position // page_size].long()
    _check_indices("block_table", pages, len(cache), "pages")

    owner = torch.repeat_interleave(starts.diff())
    query_position = lengths[owner] - (starts[owner + 1] - torch.arange(queries, device=device))
    seen = torch.maximum(query_position + 1, prefixes[owner]).minimum(lengths[owner])
    first = (lengths.cumsum(0) - lengths)[owner]
    return (pages, position % page_size), torch.stack([first, first + seen], -1)[:, None]


def _check_indices(name: str, indices: Tensor, count: int, unit: str) -> None:
    outside = indices[(indices < 0) | (indices >= count)]
    if len(outside):
        raise ValueError(f"{name} holds {int(outside[0])}, but the cache has {count} {unit}")
