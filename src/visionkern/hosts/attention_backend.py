"""An attention implementation for transformers, with the results of its "eager" one.

Models treat a name that they do not know as "eager": they add to its masks, or build additive ones of their
own. So it takes eager's masks, which also hold causality and sliding windows in full.
"""

import sys
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .. import ops
from ..extras import needs_extra

NAME = "visionkern"


def register_attention() -> None:
    """Makes `attn_implementation="visionkern"` a choice in every model on transformers' attention interface.

    Attention then goes through `ops.scaled_dot_product_attention`. Sinks, soft-capping and returned weights
    are computed in plain PyTorch. Calling it again does nothing.
    """
    with needs_extra("text", "register_attention"):
        from transformers import AttentionInterface
        from transformers.masking_utils import AttentionMaskInterface, eager_mask
    AttentionInterface.register(NAME, _attention)
    AttentionMaskInterface.register(NAME, eager_mask)


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    *,
    is_causal: bool | None = None,
    position_bias: Tensor | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    sinks: Tensor | None = None,
    **options: Any,
) -> tuple[Tensor, Tensor | None]:
    """Takes [batch, heads, tokens, dim], and gives [batch, tokens, heads, dim] and perhaps the weights."""
    if options.get("block_indices") is not None:
        raise ValueError(
            f'{type(module).__name__} gives its block-sparse mask only to "eager" and "sdpa"; load the model '
            "with one of those as attn_implementation"
        )
    mask, dropout = attention_mask, dropout if module.training else 0.0
    if mask is None and is_causal and query.shape[2] > 1:
        mask = query.new_ones((query.shape[2], key.shape[2]), dtype=torch.bool).tril()
    if mask is not None:
        if mask.dtype == torch.bool:
            mask = torch.where(mask, query.new_zeros(()), torch.finfo(query.dtype).min)
        mask = mask[..., : key.shape[2]]
    if position_bias is not None:
        mask = position_bias if mask is None else mask + position_bias
    if s_aux is not None:
        sinks = s_aux.reshape(-1, 1, 1)

    weights = None
    if softcap is not None or sinks is not None or _wants_weights(options):
        key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
        weights = F.dropout(_weights(query, key, mask, scaling, softcap, sinks).to(value.dtype), dropout)
        out = weights @ value
    else:
        if mask is not None and mask.dtype != query.dtype:
            mask = mask.to(torch.promote_types(query.dtype, torch.float32))
        grouped = bool(query.shape[1] != key.shape[1])
        out = ops.scaled_dot_product_attention(
            query, key, value, mask, dropout, scale=scaling, enable_gqa=grouped
        )
    return out.transpose(1, 2).contiguous(), weights


def _weights(
    query: Tensor,
    key: Tensor,
    mask: Tensor | None,
    scaling: float | None,
    softcap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    logits = (query @ key.transpose(2, 3)).to(torch.promote_types(query.dtype, torch.float32))
    logits = logits * (query.shape[3] ** -0.5 if scaling is None else scaling)
    if softcap is not None:
        logits = (logits / softcap).tanh() * softcap
    if mask is not None:
        logits = logits + mask
    if sinks is None:
        return logits.softmax(3)
    return torch.cat([logits, sinks.expand(*logits.shape[:3], 1)], 3).softmax(3)[..., :-1]


def _wants_weights(options: dict[str, Any]) -> bool:
    """Some models do not pass `output_attentions` down, and only collect the weights by hooks."""
    if options.get("output_attentions"):
        return True
    collector = getattr(sys.modules.get("transformers.utils.output_capturing"), "_active_collector", None)
    return collector is not None and any(name.endswith("attentions") for name in collector.get() or ())
