"""The gradient of paged attention: that of hybrid attention on the gathered keys."""

from typing import Any

from torch import Tensor

from ..reference.attention_backward import Gradients
from ..reference.paged import unpage
from .hybrid import hybrid_gradients, no_second_derivative
from .registry import define


def _paged(
    grad_out: Tensor,
    grad_lse: Tensor,
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    softmax_scale: float | None,
    sinks: Tensor | None,
    **tables: Any,
) -> Gradients:
    tokens, key_ranges = unpage(len(q), k_cache, **tables)
    k, v = k_cache[tokens], v_cache[tokens]
    dq, dk, dv, dsinks = hybrid_gradients(grad_out, grad_lse, q, k, v, key_ranges, softmax_scale, sinks, None)
    # Sequences may share pages, so their gradients add up.
    dk = dsinks.new_zeros(k_cache.shape).index_put_(tokens, dk.float(), accumulate=True)
    dv = dsinks.new_zeros(v_cache.shape).index_put_(tokens, dv.float(), accumulate=True)
    return dq, dk, dv, dsinks


def _paged_outputs(grad_out: Tensor, grad_lse: Tensor, q: Tensor, k: Tensor, v: Tensor, *_: Any) -> Gradients:
    return q.new_empty(q.shape), k.new_empty(k.shape), v.new_empty(v.shape), grad_lse.new_empty(q.shape[1])


paged_attention_backward = define(
    "paged_attention_backward(Tensor grad_out, Tensor grad_lse, Tensor q, Tensor k_cache, Tensor v_cache, "
    "Tensor block_table, Tensor cache_seqlens, Tensor? cu_seqlens_q, Tensor? prefix_lens, "
    "float? softmax_scale, Tensor? sinks) -> (Tensor, Tensor, Tensor, Tensor)",
    _paged_outputs,
    _paged,
    no_second_derivative,
    devices=(),
)
