"""A bottleneck ResNet with frozen batch norms, as DETR uses it. Parameters have torchvision's names."""

from collections.abc import Sequence
from itertools import chain
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..ops import products
from ..reference.fused import activate
from ..reference.precision import widen
from . import glue
from .int8 import Int8Pointwise


class FrozenNorm(nn.Module):
    """A batch norm whose statistics and affine map are never trained."""

    weight: Tensor
    bias: Tensor
    running_mean: Tensor
    running_var: Tensor

    def __init__(self, channels: int) -> None:
        super().__init__()
        for name, value in ("weight", 1.0), ("bias", 0.0), ("running_mean", 0.0), ("running_var", 1.0):
            self.register_buffer(name, torch.full((channels,), value))

    def affine(self) -> tuple[Tensor, Tensor]:
        scale = widen(self.weight) * (widen(self.running_var) + 1e-5).rsqrt()
        return scale, self.bias - self.running_mean * scale

    def forward(self, x: Tensor) -> Tensor:
        scale, shift = self.affine()
        return torch.addcmul(shift[:, None, None], x, scale[:, None, None]).to(x.dtype)


def _conv_norm(
    conv: nn.Conv2d, norm: FrozenNorm, x: Tensor, activation: str, into: Tensor | None = None
) -> Tensor:
    """`activation(norm(conv(x)) + into)`, which may overwrite `into`."""
    if glue.inferring(x) and glue.is_plain(conv, nn.Conv2d) and glue.is_plain(norm, FrozenNorm):
        return products.conv(
            x, conv.weight, *norm.affine(), conv.stride[0], int(conv.padding[0]), activation, into
        )
    if glue.is_plain(conv, Int8Pointwise) and glue.is_plain(norm, FrozenNorm):
        added = None if into is None else into.movedim(1, 3)
        y = cast(Int8Pointwise, conv).fused(x.movedim(1, 3), activation, added, norm.affine())
        return y.movedim(3, 1)
    y = norm(conv(x))
    return activate(y if into is None else y + into, activation)


class _Bottleneck(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        width = outputs // 4
        self.conv1, self.bn1 = nn.Conv2d(inputs, width, 1, bias=False), FrozenNorm(width)
        self.conv2, self.bn2 = nn.Conv2d(width, width, 3, stride, 1, bias=False), FrozenNorm(width)
        self.conv3, self.bn3 = nn.Conv2d(width, outputs, 1, bias=False), FrozenNorm(outputs)
        self.downsample = None
        if inputs != outputs or stride != 1:
            self.downsample = nn.Sequential(
                nn.Conv2d(inputs, outputs, 1, stride, bias=False), FrozenNorm(outputs)
            )

    def forward(self, x: Tensor, *, overwrite: bool = False) -> Tensor:
        """`overwrite` lets inference put the result where x is."""
        y = _conv_norm(self.conv1, self.bn1, x, "relu")
        y = _conv_norm(self.conv2, self.bn2, y, "relu")
        if self.downsample is not None:
            conv, norm = self.downsample
            x = _conv_norm(conv, norm, x, "none")  # type: ignore[arg-type]
        if not overwrite and glue.inferring(x):
            x = x.clone()
        return _conv_norm(self.conv3, self.bn3, y, "relu", into=x)


class ResNet(nn.Module):
    """From images [batch, 3, height, width] to features [batch, dims[-1], height / 32, width / 32]."""

    def __init__(
        self,
        depths: Sequence[int] = (3, 4, 6, 3),
        dims: Sequence[int] = (256, 512, 1024, 2048),
        stem: int = 64,
    ) -> None:
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(3, stem, 7, 2, 3, bias=False), FrozenNorm(stem)
        self.layer1, self.layer2, self.layer3, self.layer4 = (
            nn.Sequential(
                _Bottleneck(inputs, dim, stride), *(_Bottleneck(dim, dim, 1) for _ in range(depth - 1))
            )
            for inputs, dim, depth, stride in zip((stem, *dims[:-1]), dims, depths, (1, 2, 2, 2), strict=True)
        )

    def forward(self, images: Tensor) -> Tensor:
        x = images.contiguous(memory_format=torch.channels_last)
        x = F.max_pool2d(_conv_norm(self.conv1, self.bn1, x, "relu"), 3, 2, 1)
        stages = self.layer1, self.layer2, self.layer3, self.layer4
        # A hook or a wrapper may keep a tensor that passes between blocks.
        if glue.inferring(x) and all(_is_ours(part) for stage in stages for part in stage.modules()):
            for block in chain(*stages):
                x = block(x, overwrite=True)
            return x
        return self.layer4(self.layer3(self.layer2(self.layer1(x))))


def _is_ours(module: nn.Module) -> bool:
    return any(
        glue.is_plain(module, kind)
        for kind in (nn.Conv2d, Int8Pointwise, FrozenNorm, _Bottleneck, nn.Sequential)
    )
