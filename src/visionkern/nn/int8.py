"""Layers for inference whose weights are 8-bit integers, with a scale for each output."""

import torch
from torch import Tensor, nn

from ..ops import int8
from ..ops.memory import empty

_PIECE = 1 << 16  # values that are rounded at once, inside the cache


class Int8Linear(nn.Module):
    weight: Tensor
    scale: Tensor
    bias: Tensor | None

    @torch.no_grad()
    def __init__(self, layer: nn.Linear | nn.Conv2d) -> None:
        super().__init__()
        given = layer.weight.flatten(1)
        weight = empty(given.shape, torch.int8, given.device, lasting=True)
        scale = given.new_empty(len(given), dtype=torch.float32)
        rows = max(1, _PIECE // given.shape[1]) if given.is_cpu else len(given)
        for source, steps, step in zip(*(x.split(rows) for x in (given, weight, scale)), strict=True):
            source = source.float()
            step.copy_(source.abs().amax(1) / 127)
            steps.copy_((source / step.clamp(min=1e-30)[:, None]).round_())
        self.register_buffer("weight", weight)
        self.register_buffer("scale", scale)
        self.register_buffer("bias", None if layer.bias is None else layer.bias.detach())
        self.train(layer.training)

    def extra_repr(self) -> str:
        return f"{self.weight.shape[1]}, {self.weight.shape[0]}"

    def forward(self, x: Tensor) -> Tensor:
        return self.fused(x)

    def fused(
        self,
        x: Tensor,
        activation: str = "none",
        residual: Tensor | None = None,
        affine: tuple[Tensor, Tensor] | None = None,
    ) -> Tensor:
        """`activation(layer(x) * affine[0] + affine[1] + residual)`, over the last axis."""
        if x.requires_grad and torch.is_grad_enabled():
            raise RuntimeError("an int8 layer has no gradient; load the model without quantize to train it")
        rows, scale, bias = x.reshape(-1, x.shape[-1]), self.scale.float(), self.bias
        if affine is not None:
            scale, bias = scale * affine[0], affine[1] if bias is None else bias * affine[0] + affine[1]
        bias = None if bias is None else bias.to(x.dtype)
        added = None if residual is None else residual.reshape(len(rows), len(scale)).to(x.dtype)
        y = int8.linear(rows, self.weight, scale, bias, added, activation)
        return y.view(*x.shape[:-1], len(scale))


class Int8Pointwise(Int8Linear):
    """A 1x1 convolution of [batch, channels, height, width]."""

    def forward(self, x: Tensor) -> Tensor:
        return self.fused(x.movedim(1, 3)).movedim(3, 1)


def quantize(root: nn.Module) -> nn.Module:
    """Replaces the linear layers and the 1x1 convolutions in a module, or the module itself if it is one."""
    if type(root) is nn.Linear:
        return Int8Linear(root)
    if type(root) is nn.Conv2d and root.kernel_size == root.stride == (1, 1):
        return Int8Pointwise(root)
    for name in [name for name, _ in root.named_children()]:
        setattr(root, name, quantize(getattr(root, name)))
    return root
