import math

import torch
import torch.nn.functional as F
from torch import Tensor

from .capture import can_read_values
from .precision import einsum

__all__ = ["channel_attention", "hybrid_attention", "split_qkv", "window_attention"]


def window_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    window_size: int,
    *,
    softmax_scale: float | None = None,
    pad_key: Tensor | None = None,
    pad_value: Tensor | None = None,
) -> Tensor:
    if not q.numel():  # older torch cannot pad an empty tensor
        return q + k + v
    cut, scale = Windows(q, window_size), q.shape[4] ** -0.5 if softmax_scale is None else softmax_scale
    weights = cut.weights(cut(q), cut(k, pad_key), scale, pad_key is None)
    return cut.undo(einsum("byxhij,byxjhd->byxihd", weights, cut(v, pad_value))).to(q.dtype)


class Windows:
    """Cuts images like q into [batch, down, across, tokens, heads, dim]."""

    def __init__(self, q: Tensor, size: int) -> None:
        self._size, (self._height, self._width) = size, q.shape[1:3]
        self._padding = 0, 0, 0, 0, 0, -self._width % size, 0, -self._height % size
        self.real = self(q.new_ones(1, self._height, self._width, 1, 1)) > 0

    def __call__(self, x: Tensor, filler: Tensor | None = None) -> Tensor:
        x = F.pad(x, self._padding).unflatten(2, (-1, self._size)).unflatten(1, (-1, self._size))
        x = x.transpose(2, 3).flatten(3, 4)
        return x if filler is None else torch.where(self.real, x, filler)

    def undo(self, x: Tensor) -> Tensor:
        x = x.unflatten(3, (self._size, self._size)).transpose(2, 3).flatten(3, 4).flatten(1, 2)
        return x[:, : self._height, : self._width]

    def weights(self, q: Tensor, k: Tensor, scale: float, hide_padding: bool) -> Tensor:
        logits = einsum("byxihd,byxjhd->byxhij", q, k) * scale
        return (logits.masked_fill(~self.real.movedim(3, -1), -math.inf) if hide_padding else logits).softmax(
            -1
        )


def channel_attention(q: Tensor, k: Tensor, v: Tensor, *, softmax_scale: float | None = None) -> Tensor:
    scale = max(q.shape[1], 1) ** -0.5 if softmax_scale is None else softmax_scale
    weights = (einsum("btgi,btgj->bgij", q, k) * scale).softmax(-1)
    return einsum("bgij,btgj->btgi", weights, v).to(q.dtype)


def hybrid_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    key_ranges: Tensor,
    *,
    softmax_scale: float | None = None,
    sinks: Tensor | None = None,
    key_mask: Tensor | None = None,
    return_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    if can_read_values():
        check_ranges(key_ranges, len(k))
    visible = visible_keys(torch.arange(k.shape[0], device=q.device), key_ranges, key_mask)
    weights, lse = attention_weights(q, k, visible, softmax_scale, sinks)
    out = einsum("ihj,jhd->ihd", weights, share_heads(v, q.shape[1])).to(q.dtype)
    return (out, lse) if return_lse else out


def share_heads(x: Tensor, heads: int) -> Tensor:
    """Grouped-query attention: gives each of `heads` query heads its key or value head."""
    return x.repeat_interleave(heads // x.shape[1], dim=1)


def visible_keys(keys: Tensor, key_ranges: Tensor, key_mask: Tensor | None) -> Tensor:
    """Which of the numbered keys each query sees, as bool [queries, keys]."""
    inside = (key_ranges[..., :1] <= keys) & (keys < key_ranges[..., 1:])
    if key_mask is not None and key_mask.shape[1]:
        columns = keys - key_ranges[:, -1, 1:] + key_mask.shape[1]
        shown = (columns < 0) | key_mask.gather(1, columns.clamp(0, key_mask.shape[1] - 1))
        inside = torch.cat([inside[:, :-1], inside[:, -1:] & shown[:, None]], 1)
    return inside.any(1)


def attention_weights(
    q: Tensor, k: Tensor, visible: Tensor, scale: float | None, sinks: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The softmax [queries, heads, keys] and its log-sum-exp, with the sink as one more logit."""
    logits = einsum("ihd,jhd->ihj", q, share_heads(k, q.shape[1]))
    logits = logits * (q.shape[2] ** -0.5 if scale is None else scale)
    sink = logits.new_full((q.shape[1],), -math.inf) if sinks is None else sinks.to(logits.dtype)
    logits = logits.masked_fill(~visible[:, None], -math.inf)
    logits = torch.cat([logits, sink.expand(q.shape[:2])[..., None]], -1)
    # A row with nothing in it gives zeros and a zero gradient, where softmax would give NaN.
    empty = (logits == -math.inf).all(-1, keepdim=True)
    logits = logits.masked_fill(empty, 0)
    lse = logits.logsumexp(-1).masked_fill(empty[..., 0], -math.inf)
    return logits.softmax(-1)[..., :-1].masked_fill(empty, 0), lse


def check_ranges(key_ranges: Tensor, keys: int) -> None:
    begins, ends = key_ranges.unbind(-1)
    if ((begins < 0) | (begins > ends) | (ends > keys)).any():
        raise ValueError(f"each of key_ranges needs 0 <= begin <= end <= {keys}, the number of keys")
    if key_ranges.shape[1] == 2 and (begins.amax(1) < ends.amin(1)).any():
        raise ValueError("the two key_ranges of a query overlap; they must be disjoint")


def split_qkv(qkv: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    q, k, v = qkv.unbind(-3)
    return q, k, v
