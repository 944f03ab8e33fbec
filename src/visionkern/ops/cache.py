"""In-place writes to a paged key-value cache. No gradient flows through them."""

from torch import Tensor

from ..reference import paged as reference
from .checks import INDICES, autocasting, expect, expect_caches, expect_writable
from .registry import define


def append_kv(k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, slot_mapping: Tensor) -> None:
    """Writes k and v, [tokens, heads, dim], into caches of [pages, page_size, heads, dim].

    `slot_mapping` [tokens] gives each token its own slot, `page * page_size + place`, or -1 to skip it.
    """
    if autocasting(k):
        k, v = k.to(k_cache.dtype), v.to(v_cache.dtype)
    if k.requires_grad or v.requires_grad:
        k, v = k.detach(), v.detach()
    _append_kv(k, v, k_cache, v_cache, slot_mapping)


def copy_pages(k_cache: Tensor, v_cache: Tensor, source: Tensor, target: Tensor) -> None:
    """Copies page `source[i]` over page `target[i]` in both caches, for copy-on-write.

    A page that is written may not appear in any other pair.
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
