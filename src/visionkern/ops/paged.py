from collections.abc import Sequence
from functools import partial
from typing import Any, Literal, overload

from torch import Tensor

from ..reference import paged as reference
from .checks import INDICES, as_float32, autocast, autocasting, expect, expect_caches, packed_outputs
from .paged_backward import paged_attention_backward
from .registry import define


@overload
def paged_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    block_table: Tensor,
    cache_seqlens: Tensor,
    *,
    cu_seqlens_q: Tensor | None = ...,
    prefix_lens: Tensor | None = ...,
    softmax_scale: float | None = ...,
    sinks: Tensor | None = ...,
    return_lse: Literal[False] = ...,
) -> Tensor: ...
@overload
def paged_attention(*tensors: Tensor, return_lse: Literal[True], **options: Any) -> tuple[Tensor, Tensor]: ...
def paged_attention(  # type: ignore[misc]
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
    """Attention of each sequence's last tokens over its pages of a KV cache.

    Token `t` of sequence `s` lies in page `block_table[s, t // page_size]`, at place `t % page_size`. The
    tables are int32 or int64. A bad entry raises ValueError on a CPU. On a GPU the rows that read it are NaN,
    and all rows are for a bad `cu_seqlens_q`.

    It accumulates in float32, and has a first derivative only. Under autocast it computes in the KV cache's
    dtype, and casts the result.

    Args:
        q: `[queries, heads, dim]` in the KV cache's dtype. `dim` is 1 to 256.
        k_cache: `[pages, page_size, key_heads, dim]` in float32, bfloat16 or float16. For grouped-query
            attention, `key_heads` divides `heads`.
        v_cache: `[pages, page_size, value_heads, value_dim]` in the same dtype. `value_heads` divides `heads`
            too, and `value_dim` is 1 to 256.
        block_table: `[sequences, max_pages]`. Entries past a sequence's length are not read.
        cache_seqlens: `[sequences]`, counting the new tokens too, so call `append_kv` first. A length of 0
            gives zeros.
        cu_seqlens_q: `[sequences + 1]`, where each sequence's queries start. By default each has one.
        prefix_lens: `[sequences]`. The query at position p sees the keys below `max(p + 1, prefix)`. By
            default attention is causal.
        softmax_scale: defaults to `dim ** -0.5`.
        sinks: `[heads]`, attention sinks. Each is one more unscaled logit with a zero value.
        return_lse: also return the log-sum-exp of the logits and the sink, as float32 `[queries, heads]`.

    Returns:
        `[queries, heads, value_dim]` in q's dtype, or a pair of that and the log-sum-exp.
    """
    (cast,) = autocast(q)
    if autocasting(q):
        q = q.to(k_cache.dtype)  # casting the cache instead would copy all of it at every step
    out, lse = _op(
        q,
        k_cache,
        v_cache,
        block_table,
        cache_seqlens,
        cu_seqlens_q,
        prefix_lens,
        softmax_scale,
        as_float32(sinks),
    )
    if out.dtype != cast.dtype:
        out = out.to(cast.dtype)
    return (out, lse) if return_lse else out


def _outputs(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    block_table: Tensor,
    cache_seqlens: Tensor,
    cu_seqlens_q: Tensor | None,
    prefix_lens: Tensor | None,
    scale: float | None,
    sinks: Tensor | None,
) -> tuple[Tensor, Tensor]:
    expect_caches(k_cache, v_cache)
    expect("block_table", block_table, ("sequences", "pages"), INDICES)
    sequences = block_table.shape[0]
    expect(
        "q",
        q,
        (sequences if cu_seqlens_q is None else "queries", "heads", k_cache.shape[3]),
        (k_cache.dtype,),
    )
    expect("cache_seqlens", cache_seqlens, (sequences,), INDICES)
    expect("cu_seqlens_q", cu_seqlens_q, (sequences + 1,), INDICES)
    expect("prefix_lens", prefix_lens, (sequences,), INDICES)
    return packed_outputs(q, k_cache, v_cache, scale, sinks)


def _gradient(grads: Sequence[Tensor], args: dict[str, Any]) -> dict[str, Tensor | None]:
    return dict(
        zip(("q", "k_cache", "v_cache", "sinks"), paged_attention_backward(*grads, **args), strict=True)
    )


_op = define(
    "paged_attention(Tensor q, Tensor k_cache, Tensor v_cache, Tensor block_table, Tensor cache_seqlens, "
    "Tensor? cu_seqlens_q, Tensor? prefix_lens, float? softmax_scale, Tensor? sinks) -> (Tensor, Tensor)",
    _outputs,
    partial(reference.paged_attention, return_lse=True),
    _gradient,
)
