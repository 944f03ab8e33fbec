"""Gradients of hybrid and paged attention, recomputed with torch ops a block of queries at a time.

They are ops themselves, since their loops depend on the data and so cannot be traced.
"""

from collections.abc import Iterator
from typing import Any, NoReturn

import torch
from torch import Tensor

from ..reference.attention import share_heads, visible_keys
from ..reference.paged import unpage
from .registry import define

_FEWEST_QUERIES, _BLOCK_QUERIES = 64, 384
_BLOCK_LOGITS = 1 << 23

Gradients = tuple[Tensor, Tensor, Tensor, Tensor]


def _hybrid(
    grad_out: Tensor,
    grad_lse: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    key_ranges: Tensor,
    softmax_scale: float | None,
    sinks: Tensor | None,
    key_mask: Tensor | None,
) -> Gradients:
    heads, scale = q.shape[1], q.shape[2] ** -0.5 if softmax_scale is None else softmax_scale
    dq, dk, dv = (torch.zeros_like(x, dtype=torch.float32) for x in (q, k, v))
    dsinks = dq.new_zeros(heads)
    for rows, keys in _blocks(key_ranges.cpu(), heads):
        numbers = torch.arange(keys.start, keys.stop, device=q.device)
        visible = visible_keys(numbers, key_ranges[rows], None if key_mask is None else key_mask[rows])
        # Heads come first from here on. A query that sees nothing has no gradient.
        seeing = visible.any(1, keepdim=True)
        queries, douts = (x.float().transpose(0, 1) for x in (q[rows], grad_out[rows] * seeing[..., None]))
        own_keys, values = (share_heads(x[keys].float(), heads).transpose(0, 1) for x in (k, v))
        with torch.autocast(q.device.type, enabled=False):
            logits = torch.baddbmm(
                torch.where(visible | ~seeing, 0, -torch.inf), queries, own_keys.mT, alpha=scale
            )
            if sinks is not None:
                logits = torch.cat([logits, sinks[:, None, None].expand(-1, len(visible), 1)], 2)
            weights, sunk = logits.softmax(2).tensor_split([len(numbers)], 2)
            dlogits = (douts @ values.mT).mul_(weights)
            shift = (grad_lse[rows] * seeing).T[..., None] - dlogits.sum(2, keepdim=True)
            dlogits.addcmul_(weights, shift)
            dq[rows] = (dlogits @ own_keys).transpose(0, 1) * scale
            dk[keys].add_(_unshared(dlogits.mT @ queries, k.shape[1]), alpha=scale)
            dv[keys].add_(_unshared(weights.mT @ douts, v.shape[1]))
        if sinks is not None:
            dsinks += (sunk * shift).sum((1, 2)) - (grad_lse[rows] * seeing).sum(0)
    if sinks is not None:  # where no key is seen, the sink is the whole of the log-sum-exp
        dsinks += grad_lse.sum(0)
    return dq, dk, dv, dsinks


def _unshared(x: Tensor, heads: int) -> Tensor:
    return (x if len(x) == heads else x.unflatten(0, (heads, -1)).sum(1)).transpose(0, 1)


def _blocks(key_ranges: Tensor, heads: int) -> Iterator[tuple[slice, slice]]:
    """Queries, and the keys that they span. Where it can, a block ends with a sequence."""
    begins, ends = key_ranges.long().unbind(2)
    lows, highs = (
        begins.masked_fill(begins >= ends, 1 << 62).amin(1),
        ends.masked_fill(begins >= ends, 0).amax(1),
    )
    cuts, first = ((lows[1:] >= highs[:-1]).nonzero()[:, 0] + 1).tolist(), 0
    for last in *cuts, len(lows):
        if last - first < (1 if last == len(lows) else _FEWEST_QUERIES):
            continue
        span = max(1, int(highs[first:last].max() - lows[first:last].min()))
        step = max(1, min(_BLOCK_QUERIES, _BLOCK_LOGITS // (heads * span)))
        for start in range(first, last, step):
            rows = slice(start, min(last, start + step))
            if high := int(highs[rows].max()):
                yield rows, slice(int(lows[rows].min()), high)
        first = last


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
    dq, dk, dv, dsinks = _hybrid(grad_out, grad_lse, q, k, v, key_ranges, softmax_scale, sinks, None)
    # Sequences may share pages, so their gradients add up.
    dk = dk.new_zeros(k_cache.shape).index_put_(tokens, dk, accumulate=True)
    dv = dv.new_zeros(v_cache.shape).index_put_(tokens, dv, accumulate=True)
    return dq, dk, dv, dsinks


def _outputs(grad_out: Tensor, grad_lse: Tensor, q: Tensor, k: Tensor, v: Tensor, *_: Any) -> Gradients:
    return q.new_empty(q.shape), k.new_empty(k.shape), v.new_empty(v.shape), grad_lse.new_empty(q.shape[1])


def _no_second_derivative(*_: Any) -> NoReturn:
    raise NotImplementedError(
        "hybrid and paged attention have no second derivative; visionkern.reference's do"
    )


hybrid_attention_backward = define(
    "hybrid_attention_backward(Tensor grad_out, Tensor grad_lse, Tensor q, Tensor k, Tensor v, "
    "Tensor key_ranges, float? softmax_scale, Tensor? sinks, Tensor? key_mask) "
    "-> (Tensor, Tensor, Tensor, Tensor)",
    _outputs,
    _hybrid,
    _no_second_derivative,
    native=False,
)
paged_attention_backward = define(
    "paged_attention_backward(Tensor grad_out, Tensor grad_lse, Tensor q, Tensor k_cache, Tensor v_cache, "
    "Tensor block_table, Tensor cache_seqlens, Tensor? cu_seqlens_q, Tensor? prefix_lens, "
    "float? softmax_scale, Tensor? sinks) -> (Tensor, Tensor, Tensor, Tensor)",
    _outputs,
    _paged,
    _no_second_derivative,
    native=False,
)
