from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..reference import attention as reference
from ..reference import attention_backward
from . import gemm
from .checks import autocast, expect, expect_same_qkv
from .memory import empty
from .registry import define, recomputed


def channel_attention(q: Tensor, k: Tensor, v: Tensor, *, softmax_scale: float | None = None) -> Tensor:
    """Attention between the channels of each group: `softmax(scale * QᵀK)` applied to V.

    It follows autocast, accumulates in float32, and has first and second derivatives.

    Args:
        q: `[batch, tokens, groups, dim]` in float32, bfloat16 or float16. `dim` is 1 to 256.
        k: like q.
        v: like q.
        softmax_scale: defaults to `tokens ** -0.5`.

    Returns:
        A tensor with the shape and dtype of q.
    """
    return _op(*autocast(q, k, v), softmax_scale)


def projected_channel_attention(
    x: Tensor,
    qkv: tuple[Tensor, Tensor],
    proj: tuple[Tensor, Tensor],
    groups: int,
    scale: float,
    roles: tuple[int, int, int],
    residual: Tensor | None,
) -> Tensor:
    """Channel attention fused with the linear layers around it, for one float32 image [1, tokens, dim].

    QᵀK follows from XᵀX, and its softmax folds into the weights: two long GEMMs in place of four. `roles`
    says which thirds of `qkv` make the queries, the keys and the values. It has no gradient.
    """
    tokens, parts, mean = x.shape[1], (3, groups, x.shape[2] // groups), x[0].mean(0, keepdim=True)
    centred = torch.sub(x, mean, out=empty(x.shape, x.dtype, x.device))  # a large mean drowns the variance
    channels = empty((x.shape[2], tokens), x.dtype, x.device).copy_(centred[0].T)
    weights, means = qkv[0].view(*parts, -1), gemm.linear(mean, *qkv).view(*parts, 1)
    (wq, wk, wv), (mean_q, mean_k, mean_v) = ([whole[i] for i in roles] for whole in (weights, means))
    logits = gemm.linear(wq, gemm.linear(channels, channels)) @ wk.mT + tokens * mean_q * mean_k.mT
    mixing = (logits * scale).softmax(2)
    weight = gemm.linear(proj[0], (mixing @ wv).flatten(0, 1).T)
    return gemm.linear(
        centred, weight, gemm.linear((mixing @ mean_v).view(1, -1), *proj)[0], residual=residual
    )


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
