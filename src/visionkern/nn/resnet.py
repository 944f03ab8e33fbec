"""A bottleneck ResNet with frozen batch norms, as DETR uses it. Parameters have torchvision's names."""

from collections.abc import Sequence
from itertools import starmap
from typing import Any

import torch
from torch import Tensor, nn

from ..runtime import gate
from . import fusion, kinds
from .norms import FrozenNorm


class Padding:
    """What lies right of and below the images of a batch. `extents` [batch, 2] are their heights and widths.

    Cleared before each wide convolution, it is the border of zeros that an image would have alone.
    """

    def __init__(self, extents: Tensor, canvas: Sequence[int]) -> None:
        self._extents, self._canvas, self._masks = extents, canvas, dict[int, Tensor]()

    def cells(self, rows: int) -> Tensor:
        """The extents on a map of so many rows."""
        stride = self._canvas[0] // rows
        return (self._extents + stride - 1) // stride

    def outside(self, rows: int) -> Tensor:
        """bool [batch, rows, columns]."""
        if rows not in self._masks:
            sides = rows, self._canvas[1] * rows // self._canvas[0]
            below, right = (
                torch.arange(n, device=x.device) >= x
                for n, x in zip(sides, self.cells(rows).split(1, 1), strict=True)
            )
            self._masks[rows] = below[:, :, None] | right[:, None]
        return self._masks[rows]

    def cleared(self, x: Tensor) -> Tensor:
        """Overwrites a map [batch, rows, columns, channels]."""
        return x.masked_fill_(self.outside(x.shape[1])[..., None], 0)


class _Bottleneck(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        width = outputs // 4
        self.conv1, self.bn1 = nn.Conv2d(inputs, width, 1, bias=False), FrozenNorm(width)
        self.conv2, self.bn2 = nn.Conv2d(width, width, 3, stride, 1, bias=False), FrozenNorm(width)
        self.conv3, self.bn3 = nn.Conv2d(width, outputs, 1, bias=False), FrozenNorm(outputs)
        self.downsample: Any = None
        if inputs != outputs or stride != 1:
            self.downsample = nn.Sequential(
                nn.Conv2d(inputs, outputs, 1, stride, bias=False), FrozenNorm(outputs)
            )

    def forward(self, x: Tensor, *, overwrite: bool = False, padding: Padding | None = None) -> Tensor:
        """`overwrite` lets a kernel put the result where x is."""
        y = fusion.conv(self.conv1, x := x.movedim(1, 3), self.bn1, "relu")
        y = fusion.conv(self.conv2, padding.cleared(y) if padding else y, self.bn2, "relu")
        if (
            gate.allows(x, (self.downsample, kinds.SEQUENTIAL), differentiable=True)
            and len(self.downsample) == 2
        ):
            x = fusion.conv(self.downsample[0], x, self.downsample[1])
        elif self.downsample is not None:
            x = fusion.channels_last(self.downsample, x)
        return fusion.conv(self.conv3, y, self.bn3, "relu", residual=x, overwrite=overwrite).movedim(3, 1)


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

    def forward(self, images: Tensor, padding: Padding | None = None) -> Tensor:
        """With `padding`, the images' sides are multiples of 32, and `takes_padding` must hold."""
        x = fusion.conv(self.conv1, images.movedim(1, 3), self.bn1, "relu")
        x = fusion.max_pool(padding.cleared(x) if padding else x, 3, 2).movedim(3, 1)  # none is below zero
        for stage in self.layer1, self.layer2, self.layer3, self.layer4:
            # Writing fresh memory is most of a narrow layer's cost. But a hook may have kept a block's input.
            if padding or gate.allows(x, (stage, _STAGE)):
                for index, block in enumerate(stage):
                    overwrite = index > 0 or isinstance(block.downsample, nn.Sequential)
                    x = block(x, overwrite=overwrite, padding=padding)
            else:
                x = stage(x)
        return padding.cleared(x.movedim(1, 3)).movedim(3, 1) if padding else x

    def takes_padding(self) -> bool:
        """Whether it is laid out as it was built, so that `Padding` knows where each image ends."""
        stages: Any = self.layer1, self.layer2, self.layer3, self.layer4
        if not (_is_conv(self.conv1, 7, 2) and all(gate.matches(stage, _STAGE) for stage in stages)):
            return False
        norms = [self.bn1]
        for number, stage in enumerate(stages):
            for index, block in enumerate(stage):
                stride, side = 2 if number and not index else 1, block.downsample
                convs = (block.conv1, 1, 1), (block.conv2, 3, stride), (block.conv3, 1, 1)
                plain = side is None or (gate.matches(side, kinds.SEQUENTIAL) and len(side) == 2)
                if not (
                    plain and all(starmap(_is_conv, convs)) and (side is None or _is_conv(side[0], 1, stride))
                ):
                    return False
                norms += block.bn1, block.bn2, block.bn3, *(side or ())[1:]
        return all(type(norm) is FrozenNorm for norm in norms)


def _is_conv(conv: Any, size: int, stride: int) -> bool:
    geometry = (size, size), (stride, stride), (size // 2, size // 2)
    return gate.matches(conv, kinds.CONV) and (conv.weight.shape[2:], conv.stride, conv.padding) == geometry


_STAGE = gate.Kind(nn.Sequential, check=lambda x: gate.is_plain(x) and {*map(type, x)} == {_Bottleneck})
