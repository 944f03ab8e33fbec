"""In-place writes to a paged KV cache. No gradient flows through them."""

from torch import Tensor

from ..reference import paged as reference
from .checks import INDICES, autocasting, expect, expect_caches, expect_writable
from .registry import define


def append_kv(k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, slot_mapping: Tensor) -> None:
    """Writes new tokens into a paged KV cache, in place. No gradient flows through it.

    A slot that is outside the cache, or is given twice, raises ValueError on a CPU. A GPU skips the first
    kind, and leaves a mix of both tokens in the second.

    Args:
        k: `[tokens, key_heads, dim]` in the KV cache's dtype, to which autocast casts it.
        v: `[tokens, value_heads, value_dim]`, likewise.
        k_cache: `[pages, page_size, key_heads, dim]` in float32, bfloat16 or float16, with a contiguous last
            axis.
        v_cache: `[pages, page_size, value_heads, value_dim]`, likewise.
        slot_mapping: int32 or int64 `[tokens]`. Each token's slot is `page * page_size + place`, or -1 to
            skip it.
    """
    if autocasting(k):
        k, v = k.to(k_cache.dtype), v.to(v_cache.dtype)
    if k.requires_grad or v.requires_grad:
        k, v = k.detach(), v.detach()
    _append_kv(k, v, k_cache, v_cache, slot_mapping)


def copy_pages(k_cache: Tensor, v_cache: Tensor, source: Tensor, target: Tensor) -> None:
    """Copies page `source[i]` over page `target[i]` of a KV cache, in place, for copy-on-write.

    A page that is written may not appear in any other pair. That, or a page outside the cache, raises
    ValueError on a CPU. A GPU skips a page outside the cache, and leaves a mix in a target that is given
    twice.

    Args:
        k_cache: `[pages, page_size, key_heads, dim]` in float32, bfloat16 or float16, with a contiguous last
            axis.
        v_cache: `[pages, page_size, value_heads, value_dim]`, likewise.
        source: int32 or int64 `[copies]`.
        target: int32 or int64 `[copies]`.
    """
    _copy_pages(k_cache, v_cache, source, target)


def _expect_writable_caches(k_cache: Tensor, v_cache: Tensor) -> None:
    expect_caches(k_cache, v_cache)
    expect_writable(k_cache=k_cache, v_cache=v_cache)


def _append_outputs(
    k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, slot_mapping: Tensor
) -> tuple[()]:
    _expect_writable_caches(k_cache, v_cache)
    expect("slot_mapping", slot_mapping, ("tokens",), INDICES)
    tokens = slot_mapping.shape[0]
    expect("k", k, (tokens, *k_cache.shape[2:]), (k_cache.dtype,))
    expect("v", v, (tokens, *v_cache.shape[2:]), (v_cache.dtype,))
    return ()


def _copy_outputs(k_cache: Tensor, v_cache: Tensor, source: Tensor, target: Tensor) -> tuple[()]:
    _expect_writable_caches(k_cache, v_cache)
    expect("source", source, ("copies",), INDICES)
    expect("target", target, source.shape, INDICES)
    return ()


_append_kv = define(
    "append_kv(Tensor k, Tensor v, Tensor(a!) k_cache, Tensor(b!) v_cache, Tensor slot_mapping) -> ()",
    _append_outputs,
    reference.append_kv,
)
_copy_pages = define(
    "copy_pages(Tensor(a!) k_cache, Tensor(b!) v_cache, Tensor source, Tensor target) -> ()",
    _copy_outputs,
    reference.copy_pages,
)
