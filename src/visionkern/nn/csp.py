"""The convolutional blocks of YOLO networks, on [batch, height, width, channels], with Ultralytics' names.

The options of each `forward` are those of `fusion.call`.
"""

from typing import Any

import torch
from torch import Tensor, nn

from . import fusion, norms
from .concat import Concat
from .quantized import Int8Conv


def set_weights(conv: nn.Conv2d, weight: Tensor, bias: Tensor) -> None:
    like = conv.weight
    conv.weight = nn.Parameter(weight.to(like.dtype, memory_format=torch.channels_last))
    conv.bias, conv.out_channels = nn.Parameter(bias.to(like.dtype)), len(weight)


class ConvNorm(fusion.Fusing):
    """A convolution, a batch norm and an activation."""

    fuses = "residual", "coarse", "out"

    def __init__(
        self, inputs: int, outputs: int, size: int = 1, stride: int = 1, activation: str = "silu"
    ) -> None:
        super().__init__()
        self.conv = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
        self.bn: nn.BatchNorm2d | nn.Identity = norms.batch_norm(outputs)
        self.activation = activation

    def forward(self, x: Tensor, *, residual: Tensor | None = None, **options: Any) -> Tensor:
        return fusion.conv(self.conv, x, self.bn, self.activation, shortcut=residual, **options)

    def fold(self) -> None:
        """Moves the batch norm into the convolution."""
        scale, bias = norms.folded(self.conv, self.bn)
        if scale is not None and bias is not None:
            if isinstance(self.conv, Int8Conv):
                self.conv.scale, self.conv.bias = self.conv.scale * scale, bias.to(self.conv.weight.dtype)
            else:
                set_weights(self.conv, self.conv.weight * scale[:, None, None, None], bias)
            self.bn = nn.Identity()


class Bottleneck(fusion.Fusing):
    fuses = ("out",)

    def __init__(self, channels: int, residual: bool) -> None:
        super().__init__()
        self.cv1, self.cv2 = ConvNorm(channels, channels, 3), ConvNorm(channels, channels, 3)
        self.residual = residual

    def forward(self, x: Tensor, *, out: Concat | None = None) -> Tensor:
        return fusion.call(self.cv2, fusion.call(self.cv1, x), residual=x if self.residual else None, out=out)


class SplitLayer(fusion.Fusing):
    """Halves a 1x1 convolution, chains blocks from one half, and joins them all with `extra` more parts."""

    def __init__(self, inputs: int, outputs: int, depth: int, residual: bool, extra: int = 0) -> None:
        super().__init__()
        self.half_width = outputs // 2
        self.cv1 = ConvNorm(inputs, 2 * self.half_width)
        self.m = nn.ModuleList(Bottleneck(self.half_width, residual) for _ in range(depth))
        self.cv2 = ConvNorm((2 + depth + extra) * self.half_width, outputs)

    def chain(self, x: Tensor, extra: int = 0, coarse: Tensor | None = None) -> tuple[Concat, Tensor]:
        """The input of `cv2`, less its extra parts, and the last part so far."""
        parts = Concat((2 + len(self.m) + extra) * self.half_width)
        _, last = parts.add(fusion.call(self.cv1, x, coarse=coarse, out=parts)).chunk(2, 3)
        for block in self.m:
            last = parts.add(fusion.call(block, last, out=parts))
        return parts, last


class CSPLayer(SplitLayer):
    def __init__(self, channels: int, depth: int) -> None:
        super().__init__(channels, channels, depth, residual=True)

    def forward(self, x: Tensor) -> Tensor:
        return fusion.call(self.cv2, self.chain(x)[0].joined())


class PyramidPooling(nn.Module):
    """Joins a map with its maxima over windows of 5, 9 and 13."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.half_width = channels // 2
        self.cv1, self.cv2 = ConvNorm(channels, self.half_width), ConvNorm(4 * self.half_width, channels)

    def forward(self, x: Tensor) -> Tensor:
        parts = Concat(4 * self.half_width)
        last = parts.add(fusion.call(self.cv1, x, out=parts))
        for _ in range(3):
            last = parts.add(fusion.max_pool(last, 5, 1, parts))
        return fusion.call(self.cv2, parts.joined())
