import math

import torch
import torch.nn.functional as F
from torch import Tensor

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
    shift: int = 0,
    bias: Tensor | None = None,
) -> Tensor:
    if not q.numel():  # older torch cannot pad an empty tensor
        return q + k + v
    cut = Windows(q, window_size, shift)
    scale = q.shape[4] ** -0.5 if softmax_scale is None else softmax_scale
    weights = cut.weights(cut(q), cut(k, pad_key), scale, pad_key is not None, bias)
    return cut.undo(einsum("byxhij,byxjhd->byxihd", weights, cut(v, pad_value))).to(q.dtype)


def padded_side(side: int, size: int, shift: int) -> int:
    """With the padding up to whole windows, as far as it shares a shifted window with a real token."""
    padding = -side % size
    # The lesser of that and `(shift - side) % size`, with no comparison, since a traced side is a tensor.
    return side + padding - (padding + shift) // size * (size - shift)


class Windows:
    """Cuts images like q into [batch, down, across, tokens, heads, dim].

    A shifted grid starts before the image. That keeps apart the tokens that Swin's roll joins and masks.
    """

    def __init__(self, q: Tensor, size: int, shift: int) -> None:
        self._size, self._lead, (self._height, self._width) = size, -shift % size, q.shape[1:3]
        self._below, self._beside = (-(side + self._lead) % size for side in q.shape[1:3])
        self._padded = [padded_side(side, size, shift) for side in q.shape[1:3]]
        self.real = self(q.new_ones(1, self._height, self._width, 1, 1)) > 0
        self.present = self(q.new_ones(1, *self._padded, 1, 1)) > 0

    def __call__(self, x: Tensor, filler: Tensor | None = None) -> Tensor:
        below, beside = self._height + self._below - x.shape[1], self._width + self._beside - x.shape[2]
        x = F.pad(x, (0, 0, 0, 0, self._lead, beside, self._lead, below))
        x = x.unflatten(2, (-1, self._size)).unflatten(1, (-1, self._size)).transpose(2, 3).flatten(3, 4)
        return x if filler is None else torch.where(self.real, x, filler)

    def undo(self, x: Tensor, padded: bool = False) -> Tensor:
        height, width = self._padded if padded else (self._height, self._width)
        x = x.unflatten(3, (self._size, self._size)).transpose(2, 3).flatten(3, 4).flatten(1, 2)
        return x[:, self._lead : self._lead + height, self._lead : self._lead + width]

    def weights(self, q: Tensor, k: Tensor, scale: float, padded: bool, bias: Tensor | None) -> Tensor:
        logits = einsum("byxihd,byxjhd->byxhij", q, k) * scale
        if bias is not None:
            logits = logits + bias.to(logits.dtype)
        if self._lead or not padded:
            logits = logits.masked_fill(~(self.present if padded else self.real).movedim(3, -1), -math.inf)
        if bias is None:
            return logits.softmax(-1)
        empty = (logits == -math.inf).all(-1, keepdim=True)  # softmax would give NaN
        return logits.masked_fill(empty, 0).softmax(-1).masked_fill(empty, 0)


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
    check_ranges(key_ranges, len(k))
    visible = visible_keys(torch.arange(len(k), device=q.device), key_ranges, key_mask)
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
        inside[:, -1] &= (columns < 0) | key_mask.gather(1, columns.clamp(0, key_mask.shape[1] - 1))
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
    empty = logits.isneginf().all(-1, keepdim=True)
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
