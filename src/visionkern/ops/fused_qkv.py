"""Parts a fused projection into q, k and v, whose gradients then join without a copy."""

from typing import Any

import torch
from torch import Tensor

from ..reference import attention as reference
from ..reference.capture import eager


def split_qkv(qkv: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Splits a fused QKV projection for window or channel attention, as `qkv.unbind(-3)` does.

    Their backward kernels write the three gradients side by side, so that these join without a copy.

    Args:
        qkv: `[..., 3, heads, dim]` in any dtype.

    Returns:
        q, k and v as views, each `[..., heads, dim]`.
    """
    if qkv.ndim < 3 or qkv.shape[-3] != 3:
        raise ValueError(f"qkv must have shape [..., 3, heads, dim], not {list(qkv.shape)}")
    if not (qkv.requires_grad and torch.is_grad_enabled() and eager()):
        return reference.split_qkv(qkv)
    return _Split.apply(qkv)


class _Split(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, qkv: Tensor) -> tuple[Tensor, ...]:
        ctx.shape = qkv.shape
        return qkv.unbind(-3)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Tensor:
        # The backward kernels write the three side by side.
        base = grads[0]._base
        if base is not None and base.is_contiguous() and base.numel() == ctx.shape.numel():
            whole = base.view(ctx.shape)
            if all(grad.is_set_to(part) for grad, part in zip(grads, whole.unbind(-3), strict=True)):
                return whole
        return torch.stack(grads, -3)
