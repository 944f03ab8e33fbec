"""A convolution with gradients on a CPU. Its output and its input's gradient use the kernel of inference."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.grad import conv2d_input, conv2d_weight

from . import backend, fused, gemm
from .checks import autocasting, transforming
from .memory import empty

_WORTH = 1 << 24  # multiply-adds that repay the Python
_WINDOW_BYTES = 4 << 20  # that are laid out at once, inside the cache


def suits(x: Tensor, weight: Tensor) -> bool:
    plain = x.dtype == weight.dtype == torch.float32 and not autocasting(x)
    fits = x.shape[3] == weight.shape[1] and weight.shape[2] == weight.shape[3]
    return plain and fits and x[..., 0].numel() * weight.numel() >= _WORTH


class _Conv(torch.autograd.Function):
    """Maps have their channels last, and the weight has torch's axes."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, stride: int, padding: int
    ) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.geometry = stride, padding
        return _convolved(x, weight.movedim(1, 3), bias, stride, padding).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), (stride, padding) = ctx.saved_tensors, ctx.geometry
        for_x, for_weight, for_bias = ctx.needs_input_grad[:3]
        grad, size, of_x, of_weight = grad.contiguous(), weight.shape[2], None, None
        planes, grads = x.movedim(3, 1), grad.movedim(3, 1)
        # A second derivative or a Jacobian needs torch's own.
        ours = not (
            torch.is_grad_enabled() or transforming() or torch._C._functorch.is_legacy_batchedtensor(grad)
        )
        if for_x and ours and stride == 1 and size > 1:
            of_x = _convolved(grad, weight.flip(2, 3).movedim(0, 3), None, 1, size - 1 - padding)
        elif for_x:
            of_x = conv2d_input(planes.shape, weight, grads, stride, padding).movedim(1, 3)
        if for_weight and ours and backend.current() == "avx2":
            of_weight = _weight_gradient(x, grad, size, stride, padding)
        elif for_weight:
            of_weight = conv2d_weight(planes, weight.shape, grads, stride, padding)
        return of_x, of_weight, grad.sum((0, 1, 2)) if for_bias else None, None, None


def _convolved(x: Tensor, weight: Tensor, bias: Tensor | None, stride: int, padding: int) -> Tensor:
    """A step holds all its maps at once, so the pool would only add to its peak."""
    out = empty(fused.convolved_shape(x, weight, stride, padding), x.dtype, x.device, lasting=True)
    return gemm.conv(x, weight.contiguous(), None, bias, stride, padding, out=out)


def _weight_gradient(x: Tensor, grad: Tensor, size: int, stride: int, padding: int) -> Tensor:
    """As GEMMs over windows that are laid out as rows, which beats oneDNN with AVX2, but not with AVX-512."""
    total = x.new_zeros(grad.shape[3], size * size * x.shape[3])
    lines = max(1, _WINDOW_BYTES // (4 * grad.shape[2] * total.shape[1])) if size > 1 else grad.shape[1]
    for image, own in zip(x, grad, strict=True):
        padded = F.pad(image, (0, 0, *[padding] * 4)) if padding else image
        windows = padded.unfold(0, size, stride).unfold(1, size, stride).movedim(2, 4)
        for some, their in zip(windows.split(lines), own.split(lines), strict=True):
            total.addmm_(their.flatten(0, 1).T, some.reshape(-1, total.shape[1]))
    return total.view(len(total), size, size, -1).movedim(3, 1)


conv = _Conv.apply
