"""A bottleneck ResNet with frozen batch norms, as DETR uses it. Parameters have torchvision's names."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from ..runtime import gate
from . import fusion, kinds
from .norms import FrozenNorm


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

    def forward(self, x: Tensor, *, overwrite: bool = False) -> Tensor:
        """`overwrite` lets a kernel put the result where x is."""
        y = fusion.conv(self.conv1, x := x.movedim(1, 3), self.bn1, "relu")
        y = fusion.conv(self.conv2, y, self.bn2, "relu")
        if gate.allows(x, (self.downsample, kinds.SEQUENTIAL)) and len(self.downsample) == 2:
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

    def forward(self, images: Tensor) -> Tensor:
        x = fusion.max_pool(fusion.conv(self.conv1, images.movedim(1, 3), self.bn1, "relu"), 3, 2).movedim(
            3, 1
        )
        for stage in self.layer1, self.layer2, self.layer3, self.layer4:
            # Writing fresh memory is most of a narrow layer's cost. But a hook may have kept a block's input.
            if gate.allows(x, (stage, _STAGE)):
                for index, block in enumerate(stage):
                    x = block(x, overwrite=index > 0 or isinstance(block.downsample, nn.Sequential))
            else:
                x = stage(x)
        return x


_STAGE = gate.Kind(nn.Sequential, check=lambda x: gate.is_plain(x) and {*map(type, x)} == {_Bottleneck})
