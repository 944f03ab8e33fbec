import torch
from torch import Tensor

from .attention import hybrid_attention
from .capture import can_read_values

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
    tokens, key_ranges = unpage(q.shape[0], k_cache, block_table, cache_seqlens, cu_seqlens_q, prefix_lens)
    k, v = (cache[tokens].masked_fill(tokens[0][:, None, None] < 0, 0) for cache in (k_cache, v_cache))
    return hybrid_attention(
        q, k, v, key_ranges, softmax_scale=softmax_scale, sinks=sinks, return_lse=return_lse
    )


def append_kv(k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, slot_mapping: Tensor) -> None:
    pages, page_size = k_cache.shape[:2]
    kept = slot_mapping != -1
    slots = slot_mapping[kept].long()
    if can_read_values():
        _check_indices("slot_mapping", slots, pages * page_size, "slots")
        if len(slots.unique()) < len(slots):
            raise ValueError("slot_mapping names a slot twice; each token needs its own")
    k_cache[slots // page_size, slots % page_size] = k[kept]
    v_cache[slots // page_size, slots % page_size] = v[kept]


def copy_pages(k_cache: Tensor, v_cache: Tensor, source: Tensor, target: Tensor) -> None:
    if can_read_values():
        _check_indices("source", source, len(k_cache), "pages")
        _check_indices("target", target, len(k_cache), "pages")
        written = target[target != source]
        if len(written.unique()) < len(written) or torch.isin(written, source).any():
            raise ValueError(
                "a target page is also a source or another target; each copy needs a page of its own"
            )
    source, target = source.long(), target.long()  # ONNX takes no other indices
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
    """The page and place of every cached token, sequence after sequence, and key ranges into that list.

    Where shapes cannot follow the data, each sequence is filled to the table's capacity with page -1.
    """
    (sequences, width), page_size, device = block_table.shape, cache.shape[1], cache.device
    lengths, capacity = cache_seqlens.long(), width * page_size
    starts = torch.arange(sequences + 1, device=device) if cu_seqlens_q is None else cu_seqlens_q.long()
    prefixes = torch.zeros_like(lengths) if prefix_lens is None else prefix_lens.long()
    positions = torch.arange(capacity, device=device)
    held = positions < lengths[:, None]
    pages, places = block_table.long()[:, positions // page_size], (positions % page_size).expand_as(held)
    if can_read_values():
        if starts[0] != 0 or starts[-1] != queries or (starts.diff() < 0).any():
            raise ValueError(f"cu_seqlens_q must rise from 0 to {queries}, the number of queries")
        if ((lengths < 0) | (lengths > capacity)).any():
            raise ValueError(
                f"cache_seqlens must be 0 to {capacity}, the tokens that a row of block_table holds"
            )
        if (prefixes < 0).any():
            raise ValueError("prefix_lens cannot be negative")
        tokens, firsts = (pages[held], places[held]), lengths.cumsum(0) - lengths
        _check_indices("block_table", tokens[0], len(cache), "pages")
    else:
        tokens = pages.masked_fill(~held, -1).flatten(), places.flatten()
        firsts = torch.arange(sequences, device=device) * capacity

    numbers = torch.arange(queries, device=device)
    owner = (numbers[:, None] >= starts[1:]).sum(1)
    query_position = lengths[owner] - (starts[owner + 1] - numbers)
    seen = torch.maximum(query_position + 1, prefixes[owner]).minimum(lengths[owner])
    return tokens, torch.stack([firsts[owner], firsts[owner] + seen], -1)[:, None]


def _check_indices(name: str, indices: Tensor, count: int, unit: str) -> None:
    outside = indices[(indices < 0) | (indices >= count)]
    if len(outside):
        raise ValueError(f"{name} holds {int(outside[0])}, but the cache has {count} {unit}")
