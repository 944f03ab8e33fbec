"""torch's multi-head attention, with our GEMMs and attention kernel."""

import copy
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..ops import sdpa, trained_linear
from ..ops.checks import FLOATS, autocasting
from ..reference.sdpa import passing_tangents
from . import fusion

_OVERHEAD = 1 << 22  # the products that take as long as this module's Python


class MultiheadAttention(nn.MultiheadAttention):
    """`torch.nn.MultiheadAttention`, with its constructor, call, state dict and errors.

    Our kernels run on a CPU when it is called with `need_weights=False`. Returned weights, dropout in
    training, `add_bias_kv` and `add_zero_attn` take torch's path.
    """

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        out = try_attending(
            self,
            query,
            key,
            value,
            key_padding_mask,
            need_weights,
            attn_mask,
            average_attn_weights,
            is_causal,
        )
        if not isinstance(out, str):
            return out, None
        with passing_tangents():
            return super().forward(
                query, key, value, key_padding_mask, need_weights, attn_mask, average_attn_weights, is_causal
            )

    def __prepare_scriptable__(self) -> nn.MultiheadAttention:
        """`torch.jit.script` gets torch's layer, over the same parameters."""
        plain = copy.copy(self)
        plain.__class__ = nn.MultiheadAttention  # type: ignore[assignment]
        return plain


def try_attending(
    layer: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    key_padding_mask: Tensor | None = None,
    need_weights: bool = True,
    attn_mask: Tensor | None = None,
    average_attn_weights: bool = True,
    is_causal: bool = False,
) -> Tensor | str:
    """The output of torch's layer by our kernels, or why torch's path is the one to take."""
    if need_weights:
        return "the attention weights are returned"
    if layer.training and layer.dropout != 0:
        return "dropout"
    if layer.bias_k is not None or layer.bias_v is not None or layer.add_zero_attn:
        return "added keys"
    apart = layer.q_proj_weight, layer.k_proj_weight, layer.v_proj_weight
    return _attend(
        (query, key, value),
        (layer.in_proj_weight,) if layer._qkv_same_embed_dim else apart,
        layer.in_proj_bias,
        (layer.out_proj.weight, layer.out_proj.bias),
        (layer.embed_dim, layer.num_heads),
        (key_padding_mask, attn_mask, is_causal),
        layer.batch_first,
    )


def _attend(
    inputs: Sequence[Tensor],
    weights: Sequence[Any],
    bias: Tensor | None,
    out_proj: tuple[Tensor, Tensor | None],
    sizes: tuple[int, int],
    masks: tuple[Tensor | None, Tensor | None, bool],
    batch_first: bool,
) -> Tensor | str:
    """`weights` holds the packed projection, or the three. The result is contiguous."""
    (padding, mask, is_causal), (width, heads) = masks, sizes
    if reason := sdpa.refusal(*inputs, *weights, bias, *out_proj, padding, mask):
        return reason
    dtypes = {x.dtype for x in (*inputs, *weights, bias, *out_proj) if x is not None}
    if not dtypes.issubset(FLOATS) or (len(dtypes) > 1 and not autocasting(inputs[0])):
        return "a dtype that the kernels do not take"
    batched = inputs[0].ndim == 3
    if any(x.ndim != 2 + batched or not x.numel() for x in inputs):
        return "shapes that the kernels do not take"
    q, k, v = (x[None] if not batched else x if batch_first else x.transpose(0, 1) for x in inputs)
    (batch, queries, _), keys = q.shape, k.shape[1]
    packed = len(weights) == 1
    shapes: list[tuple[Any, ...]] = [
        (q, (batch, queries, width)),
        (k, (batch, keys, width if packed else k.shape[2])),
        (v, (batch, keys, width if packed else v.shape[2])),
        *((w, ((3 if packed else 1) * width, x.shape[2])) for w, x in zip(weights, (q, k, v), strict=False)),
        (bias, None, (3 * width,)),
        (out_proj[0], (width, width)),
        (out_proj[1], None, (width,)),
        (padding, None, (batch, keys) if batched else (keys,)),
        (mask, None, (queries, keys), (batch * heads, queries, keys)),
    ]
    if heads < 1 or width % heads or any(getattr(x, "shape", None) not in fits for x, *fits in shapes):
        return "shapes that the kernels do not take"
    kinds = {x.dtype for x in (padding, mask) if x is not None}
    if len(kinds) > 1 or not kinds.issubset((torch.bool, *FLOATS)) or (is_causal and mask is None):
        return "masks that torch warns of or refuses"
    reason = sdpa.slower(q, batch * heads, queries, keys, 2 * width // heads, _OVERHEAD)
    if reason and not _gemm_gains(q if queries > keys else k, out_proj[0]):
        return reason

    is_causal = is_causal and padding is None  # torch then takes the hint, and does not read the mask
    mask = None if is_causal else _merged(padding, mask, batch, heads)
    # Neighbours with one input share a GEMM.
    cuts = [0, *(i for i in (1, 2) if not packed or inputs[i] is not inputs[i - 1]), 3]
    parts: list[Tensor] = []
    for begin, end in pairwise(cuts):
        rows = slice(begin * width, end * width)
        weight = weights[0][rows] if packed else weights[begin]
        y = _linear((q, k, v)[begin], weight, None if bias is None else bias[rows])
        parts += (part.transpose(1, 2) for part in y.unflatten(2, (end - begin, heads, -1)).unbind(2))
    out = sdpa.scaled_dot_product_attention(parts[0], parts[1], parts[2], mask, is_causal=is_causal)
    out = out.transpose(1, 2) if batch_first else out.permute(2, 0, 1, 3)
    return _linear(out.flatten(2).contiguous(), *out_proj).view(inputs[0].shape)


def _gemm_gains(x: Tensor, weight: Tensor) -> bool:
    """Whether our GEMMs alone repay the Python around them. torch's own are closest in half precision."""
    if torch.is_grad_enabled() or autocasting(x):
        return trained_linear.suits(x, weight)
    least = _OVERHEAD * torch.get_num_threads() * (1 if x.dtype == torch.float32 else 4)
    return x.numel() * len(weight) >= least


def _merged(padding: Tensor | None, mask: Tensor | None, batch: int, heads: int) -> Tensor | None:
    """As scaled dot-product attention takes it, for which True shows a key."""
    if mask is not None and mask.ndim == 3:
        mask = mask.unflatten(0, (batch, heads))
    if padding is not None:
        padding = padding.reshape(batch, 1, 1, -1)
        mask = padding if mask is None else mask + padding  # of bools, their union
    return ~mask if mask is not None and mask.dtype == torch.bool else mask


def _linear(x: Tensor, weight: Tensor, bias: Any) -> Tensor:
    if x.stride(0) < x.stride(1) and len(x) > 1:  # the batch is the inner axis, and stays so with no copy
        return _linear(x.transpose(0, 1), weight, bias).transpose(0, 1)
    if not torch.is_grad_enabled():
        return fusion.matmul(x, weight, bias)
    return (trained_linear.linear if trained_linear.suits(x, weight) else F.linear)(x, weight, bias)
