"""A linear layer with gradients, whose GEMMs on a CPU are those of inference."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.grad import conv2d_weight

from . import gemm
from .checks import autocasting, transforming

_LONG = 1024  # from this many rows, oneDNN's weight gradient and a transposed weight's copy repay themselves


def suits(x: Tensor, weight: Tensor) -> bool:
    return (
        x.numel() >= _LONG * x.shape[-1] and x.dtype == weight.dtype == torch.float32 and not autocasting(x)
    )


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)
        return gemm.linear(x, weight, bias).detach()  # a view could not be changed in place

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), (for_x, for_weight, for_bias) = ctx.saved_tensors, ctx.needs_input_grad
        grad = grad.contiguous()
        of_x = of_weight = None
        batched = transforming() or torch._C._functorch.is_legacy_batchedtensor(grad)
        if for_x and (torch.is_grad_enabled() or batched):  # for a second derivative, or a Jacobian
            of_x = grad @ weight
        elif for_x:
            of_x = gemm.linear(grad, weight.T.contiguous())
        if for_weight:
            inputs, outputs = (each.reshape(1, 1, -1, each.shape[-1]).movedim(3, 1) for each in (x, grad))
            of_weight = conv2d_weight(inputs, (*weight.shape, 1, 1), outputs).reshape(weight.shape)
        return of_x, of_weight, grad.reshape(-1, len(weight)).sum(0) if for_bias else None


linear = _Linear.apply
