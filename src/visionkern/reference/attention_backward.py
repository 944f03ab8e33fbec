"""The gradients of attention, written out: an op cannot call autograd."""

from collections.abc import Iterator

import torch
from torch import Tensor

from .attention import Windows, share_heads, visible_keys
from .precision import einsum

_FEWEST_QUERIES, _BLOCK_QUERIES = 64, 384
_BLOCK_LOGITS = 1 << 23

Gradients = tuple[Tensor, Tensor, Tensor, Tensor]


def _through_softmax(weights: Tensor, grad: Tensor) -> Tensor:
    return weights * (grad - (weights * grad).sum(-1, keepdim=True))


def window_attention_backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    window_size: int,
    softmax_scale: float | None,
    pad_key: Tensor | None,
    pad_value: Tensor | None,
    shift: int,
    bias: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of q, k and v, joined along the heads; shares of any padding's; and any bias's.

    A share is a window's, or under a bias a padded token's.
    """
    shares, dbias = q.new_zeros(0, 2, *q.shape[3:]), q.new_zeros(0, dtype=torch.float32)
    if not q.numel():
        return torch.cat([q, k, v], 3), shares, dbias if bias is None else torch.zeros_like(bias)
    cut, (height, width) = Windows(q, window_size, shift), q.shape[1:3]
    scale = q.shape[4] ** -0.5 if softmax_scale is None else softmax_scale
    grad, q, k, v = cut(grad), cut(q), cut(k, pad_key), cut(v, pad_value)
    weights = cut.weights(q, k, scale, pad_key is not None, bias)
    slopes = _through_softmax(weights, einsum("byxihd,byxjhd->byxhij", grad, v))
    if bias is not None:
        dbias = slopes.sum((0, 1, 2))
    dq = einsum("byxhij,byxjhd->byxihd", slopes * scale, k)
    dk = einsum("byxhij,byxihd->byxjhd", slopes * scale, q)
    dv = einsum("byxhij,byxihd->byxjhd", weights, grad)
    if pad_key is not None and bias is None:
        shares = torch.stack([(x * ~cut.real).sum(3).flatten(0, 2) for x in (dk, dv)], 1)
    elif pad_key is not None:
        both = torch.stack([cut.undo(x, padded=True) for x in (dk, dv)], 3)
        beside, below = both[:, :height, width:].flatten(1, 2), both[:, height:].flatten(1, 2)
        shares = torch.cat([beside, below], 1).flatten(0, 1)
    return torch.cat([cut.undo(x) for x in (dq, dk, dv)], 3), shares, dbias


def channel_attention_backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, softmax_scale: float | None
) -> Tensor:
    """The gradients of q, k and v, joined along the groups."""
    scale = max(q.shape[1], 1) ** -0.5 if softmax_scale is None else softmax_scale
    weights = (einsum("btgi,btgj->bgij", q, k) * scale).softmax(-1)
    slopes = _through_softmax(weights, einsum("btgi,btgj->bgij", grad, v)) * scale
    dq = einsum("bgij,btgj->btgi", slopes, k)
    return torch.cat([dq, einsum("bgij,btgi->btgj", slopes, q), einsum("bgij,btgi->btgj", weights, grad)], 2)


def hybrid_attention_backward(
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
    """A block of queries at a time. The last result is each query's share of the sinks' gradient."""
    heads, scale = q.shape[1], q.shape[2] ** -0.5 if softmax_scale is None else softmax_scale
    dq, dk, dv = (torch.zeros_like(x, dtype=torch.float32) for x in (q, k, v))
    # Where no key is seen, the sink is the whole of the log-sum-exp.
    dsinks = dq.new_zeros(q.shape[:2]) if sinks is None else grad_lse.to(torch.float32, copy=True)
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
                logits = torch.cat([logits, sinks.float()[:, None, None].expand(-1, len(visible), 1)], 2)
            weights, sunk = logits.softmax(2).tensor_split([len(numbers)], 2)
            dlogits = (douts @ values.mT).mul_(weights)
            shift = (grad_lse[rows].float() * seeing).T[..., None] - dlogits.sum(2, keepdim=True)
            dlogits.addcmul_(weights, shift)
            dq[rows] = (dlogits @ own_keys).transpose(0, 1) * scale
            dk[keys].add_(_unshared(dlogits.mT @ queries, k.shape[1]), alpha=scale)
            dv[keys].add_(_unshared(weights.mT @ douts, v.shape[1]))
        if sinks is not None:
            dsinks[rows] = torch.where(seeing, (sunk * shift)[..., 0].T, dsinks[rows])
    return dq, dk, dv, dsinks


def _unshared(x: Tensor, heads: int) -> Tensor:
    return (x if len(x) == heads else x.unflatten(0, (heads, -1)).sum(1)).transpose(0, 1)


def _blocks(key_ranges: Tensor, heads: int) -> Iterator[tuple[slice, slice]]:
    """Queries, and the keys that they span. Where it can, a block ends with a sequence."""
    begins, ends = key_ranges.long().unbind(2)
    empty = begins >= ends
    lows, highs = begins.masked_fill(empty, 1 << 62).amin(1), ends.masked_fill(empty, 0).amax(1)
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
