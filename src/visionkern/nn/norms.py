"""Batch norms, and their folding into the convolution before them."""

from typing import Any

import torch
from torch import Tensor, nn

from ..reference.precision import widen


class FrozenNorm(nn.Module):
    """A batch norm whose statistics and affine map are never trained."""

    weight: Tensor
    bias: Tensor
    running_mean: Tensor
    running_var: Tensor

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.eps = 1e-5
        for name, value in ("weight", 1.0), ("bias", 0.0), ("running_mean", 0.0), ("running_var", 1.0):
            self.register_buffer(name, torch.full((channels,), value))

    def forward(self, x: Tensor) -> Tensor:
        scale, shift = affine(self)
        return torch.addcmul(shift[:, None, None], x, scale[:, None, None]).to(x.dtype)


def batch_norm(channels: int) -> nn.BatchNorm2d:
    """With the settings of YOLO networks."""
    return nn.BatchNorm2d(channels, eps=1e-3, momentum=0.03)


def affine(norm: Any) -> tuple[Tensor, Tensor]:
    """The scale and the shift that a batch norm applies in inference."""
    return affine_of(norm.running_mean, norm.running_var, norm.weight, norm.bias, norm.eps)


def affine_of(mean: Any, variance: Any, weight: Any, bias: Any, eps: float) -> tuple[Tensor, Tensor]:
    scale = widen(weight) * (widen(variance) + eps).rsqrt()
    return scale, torch.addcmul(bias, mean, scale, value=-1)


def folded(conv: nn.Conv2d, norm: nn.Module | None) -> tuple[Tensor | None, Tensor | None]:
    """The scale and the shift that stand for a convolution's bias and the norm after it."""
    if norm is None or isinstance(norm, nn.Identity):
        return None, conv.bias
    scale, shift = affine(norm)
    return scale, shift if conv.bias is None else shift + scale * conv.bias
