"""The convolutional blocks of YOLO networks, on [batch, height, width, channels], with Ultralytics' names.

Each has a plain `forward`, and a `write` for inference, which puts its result into a given view. Writing the
parts of a concatenation side by side is what saves the copies.
"""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..ops import detection, fused
from ..ops.checks import as_float32
from ..ops.tape import constant
from ..reference.fused import activate
from ..reference.precision import widen
from . import glue
from .scratch import Scratch

_TORCH_LAYERS = nn.Conv2d, nn.BatchNorm2d, nn.Identity, nn.Linear, nn.LayerNorm, nn.Sequential, nn.ModuleList


def is_writable(root: nn.Module) -> bool:
    """Whether `write` would do what `forward` does: nothing is hooked, replaced or learning statistics."""
    return all(
        (type(module) in _TORCH_LAYERS or type(module).__module__.startswith("visionkern."))
        and glue.is_plain(module, type(module))
        and not (module.training and isinstance(module, nn.BatchNorm2d))
        for module in root.modules()
    )


def batch_norm(channels: int) -> nn.BatchNorm2d:
    return nn.BatchNorm2d(channels, eps=1e-3, momentum=0.03)


def affine(norm: nn.BatchNorm2d) -> tuple[Tensor, Tensor]:
    """The scale and the shift that a batch norm applies in inference."""
    assert norm.running_mean is not None and norm.running_var is not None
    scale = widen(norm.weight) * (widen(norm.running_var) + norm.eps).rsqrt()
    return scale, norm.bias - norm.running_mean * scale


def epilogue(conv: nn.Conv2d, norm: nn.BatchNorm2d | None) -> tuple[Tensor | None, Tensor | None]:
    """The scale and the shift that follow a convolution's product."""
    if norm is None:
        return None, as_float32(conv.bias)
    scale, shift = affine(norm)
    return scale, shift if conv.bias is None else shift + scale * conv.bias


def channels_last(layer: nn.Module, x: Tensor) -> Tensor:
    """Applies a layer that takes [batch, channels, height, width]."""
    return layer(x.movedim(3, 1)).movedim(1, 3)


def write_linear(
    weight: Tensor, bias: Tensor | None, x: Tensor, out: Tensor, plus: Tensor | None = None
) -> Tensor:
    """A linear layer or a 1x1 convolution over the last of four axes, with `plus` added."""
    taps = constant(weight.flatten(1).contiguous()[:, None, None])
    fused.convolve_to(out, x, taps, None, constant(as_float32(bias)), None, plus, 1, 0, "none")
    return out


def set_weights(conv: nn.Conv2d, weight: Tensor, bias: Tensor) -> None:
    like = conv.weight
    conv.weight = nn.Parameter(weight.to(like.dtype, memory_format=torch.channels_last))
    conv.bias, conv.out_channels = nn.Parameter(bias.to(like.dtype)), len(weight)


class ConvNorm(nn.Module):
    """A convolution, a batch norm and an activation."""

    def __init__(
        self, inputs: int, outputs: int, size: int = 1, stride: int = 1, activation: str = "silu"
    ) -> None:
        super().__init__()
        self.conv = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
        self.bn: nn.BatchNorm2d | nn.Identity = batch_norm(outputs)
        self.activation = activation

    def forward(self, x: Tensor) -> Tensor:
        return activate(self.bn(self.conv(x.movedim(3, 1))), self.activation).movedim(1, 3)

    def shape_for(self, x: Tensor) -> tuple[int, ...]:
        stride = self.conv.stride[0]
        return len(x), -(-x.shape[1] // stride), -(-x.shape[2] // stride), self.conv.out_channels

    def write(
        self,
        x: Tensor,
        out: Tensor,
        shortcut: Tensor | None = None,
        coarse: tuple[Tensor, Scratch] | None = None,
    ) -> Tensor:
        """`shortcut` is added last. A 1x1 layer's first channels may be given apart, at half the size."""
        weight = constant(self.conv.weight.movedim(1, 3).contiguous())
        scale, bias = map(constant, self._epilogue())
        partial = None
        if coarse is not None:  # the product commutes with upsampling, and before it is a quarter of the work
            small, scratch = coarse
            first, weight = weight.split([small.shape[3], x.shape[3]], 3)
            partial = scratch("partial", *self.shape_for(small))
            fused.convolve_to(partial, small, first, scale, None, None, None, 1, 0, "none")
        geometry = self.conv.stride[0], int(self.conv.padding[0])
        fused.convolve_to(out, x, weight, scale, bias, partial, shortcut, *geometry, self.activation)
        return out

    def fold(self) -> None:
        """Moves the batch norm into the convolution."""
        scale, bias = self._epilogue()
        if scale is not None and bias is not None:
            set_weights(self.conv, self.conv.weight * scale[:, None, None, None], bias)
            self.bn = nn.Identity()

    def _epilogue(self) -> tuple[Tensor | None, Tensor | None]:
        return epilogue(self.conv, None if isinstance(self.bn, nn.Identity) else self.bn)


class Bottleneck(nn.Module):
    def __init__(self, channels: int, residual: bool) -> None:
        super().__init__()
        self.cv1, self.cv2 = ConvNorm(channels, channels, 3), ConvNorm(channels, channels, 3)
        self.residual = residual

    def forward(self, x: Tensor) -> Tensor:
        y = self.cv2(self.cv1(x))
        return x + y if self.residual else y

    def write(self, x: Tensor, out: Tensor, scratch: Scratch) -> Tensor:
        hidden = self.cv1.write(x, scratch("hidden", *self.cv1.shape_for(x)))
        return self.cv2.write(hidden, out, x if self.residual else None)


class SplitLayer(nn.Module):
    """Halves a 1x1 convolution, chains blocks from one half, and joins them all with `extra` more parts."""

    def __init__(self, inputs: int, outputs: int, depth: int, residual: bool, extra: int = 0) -> None:
        super().__init__()
        self.half_width = outputs // 2
        self.cv1 = ConvNorm(inputs, 2 * self.half_width)
        self.m = nn.ModuleList(Bottleneck(self.half_width, residual) for _ in range(depth))
        self.cv2 = ConvNorm((2 + depth + extra) * self.half_width, outputs)

    def shape_for(self, x: Tensor) -> tuple[int, ...]:
        return self.cv2.shape_for(x)

    def parts(self, x: Tensor) -> list[Tensor]:
        parts = list(self.cv1(x).chunk(2, 3))
        for block in self.m:
            parts.append(block(parts[-1]))
        return parts

    def write_parts(self, x: Tensor, scratch: Scratch, coarse: Tensor | None = None) -> Tensor:
        """The input of `cv2`, with the extra parts still to be written."""
        joined = scratch("joined", *x.shape[:3], self.cv2.conv.in_channels)
        halves = joined[..., : 2 * self.half_width]
        self.cv1.write(x, halves, coarse=None if coarse is None else (coarse, scratch))
        parts = joined.split(self.half_width, 3)
        for block, source, target in zip(self.m, parts[1:], parts[2:], strict=False):
            block.write(source, target, scratch)  # type: ignore[operator]
        return joined


class CSPLayer(SplitLayer):
    def __init__(self, channels: int, depth: int) -> None:
        super().__init__(channels, channels, depth, residual=True)

    def forward(self, x: Tensor) -> Tensor:
        return self.cv2(torch.cat(self.parts(x), 3))

    def write(self, x: Tensor, out: Tensor, scratch: Scratch) -> Tensor:
        return self.cv2.write(self.write_parts(x, scratch), out)


class PyramidPooling(nn.Module):
    """Joins a map with its maxima over windows of 5, 9 and 13."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.cv1, self.cv2 = ConvNorm(channels, channels // 2), ConvNorm(channels // 2 * 4, channels)

    def forward(self, x: Tensor) -> Tensor:
        parts = [self.cv1(x).movedim(3, 1)]
        for _ in range(3):
            parts.append(F.max_pool2d(parts[-1], 5, 1, 2))
        return self.cv2(torch.cat(parts, 1).movedim(1, 3))

    def shape_for(self, x: Tensor) -> tuple[int, ...]:
        return self.cv2.shape_for(x)

    def write(self, x: Tensor, out: Tensor, scratch: Scratch) -> Tensor:
        joined = scratch("joined", *x.shape[:3], self.cv2.conv.in_channels)
        parts = joined.chunk(4, 3)
        self.cv1.write(x, parts[0])
        for source, target in pairwise(parts):
            detection.max_pool(target, source, 5, 1)
        return self.cv2.write(joined, out)
