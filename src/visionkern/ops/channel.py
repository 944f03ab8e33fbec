from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .. import reference
from ..reference import attention_backward
from .checks import autocast, expect, expect_same_qkv
from .registry import define, recomputed


def channel_attention(q: Tensor, k: Tensor, v: Tensor, *, softmax_scale: float | None = None) -> Tensor:
    """Attention between the channels of each group: `softmax(scale * QᵀK)` applied to V.

    q, k, v and the result are [batch, tokens, groups, dim]. The scale defaults to `tokens ** -0.5`.
    """
    return _op(*autocast(q, k, v), softmax_scale)


def _outputs(q: Tensor, k: Tensor, v: Tensor, scale: float | None) -> tuple[Tensor]:
    expect_same_qkv(q, k, v, ("batch", "tokens", "groups", "dim"), scale)
    return (q.new_empty(q.shape),)


def _backward_outputs(grad: Tensor, q: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    _outputs(q, *rest)
    expect("grad", grad, q.shape, (q.dtype,))
    return (q.new_empty((*q.shape[:2], 3 * q.shape[2], q.shape[3])),)


def _gradient(grads: Sequence[Tensor], args: dict[str, Any]) -> dict[str, Tensor | None]:
    if torch.is_grad_enabled():  # a second derivative is wanted
        return recomputed(reference.channel_attention)(grads, args)
    return dict(zip("qkv", _backward(*grads, **args).tensor_split(3, 2), strict=True))


_op = define(
    "channel_attention(Tensor q, Tensor k, Tensor v, float? softmax_scale) -> Tensor",
    _outputs,
    reference.channel_attention,
    _gradient,
)
_backward = define(
    "channel_attention_backward(Tensor grad, Tensor q, Tensor k, Tensor v, float? softmax_scale) -> Tensor",
    _backward_outputs,
    attention_backward.channel_attention_backward,
)
