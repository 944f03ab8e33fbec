"""The DaViT tower of Florence-2. Activations stay channels-last, and parameters have transformers' names."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from . import fusion
from .attention import ChannelAttention, WindowAttention


def mlp(fc1: nn.Linear, fc2: nn.Linear, x: Tensor, residual: Tensor | None) -> Tensor:
    return fusion.linear(fc2, fusion.linear(fc1, x, "gelu"), residual=residual)


class Mlp(fusion.Fusing):
    fuses = ("residual",)

    def __init__(self, dim: int, hidden: int) -> None:
        super().__init__()
        self.fc1, self.fc2 = nn.Linear(dim, hidden), nn.Linear(hidden, dim)

    def forward(self, x: Tensor, *, residual: Tensor | None = None) -> Tensor:
        return mlp(self.fc1, self.fc2, x, residual)


class _HalfBlock(nn.Module):
    """Attention and then an MLP, each after a depthwise convolution and a norm."""

    def __init__(self, dim: int, mlp_ratio: float, drop_path: float) -> None:
        super().__init__()
        self.drop_path = drop_path
        self.conv1, self.conv2 = (nn.Conv2d(dim, dim, 3, padding=1, groups=dim) for _ in range(2))
        self.norm1, self.norm2 = nn.LayerNorm(dim), nn.LayerNorm(dim)
        self.ffn = Mlp(dim, int(dim * mlp_ratio))

    def attend(self, x: Tensor, normed: Tensor) -> Tensor:
        raise NotImplementedError

    def add(self, x: Tensor, branch: nn.Module, normed: Tensor) -> Tensor:
        """`x + branch(normed)`. In training, each image skips the branch with probability `drop_path`."""
        if not (self.training and self.drop_path):
            return fusion.call(branch, normed, residual=x)
        kept = x.new_empty(x.shape[0], *[1] * (x.ndim - 1)).bernoulli_(1 - self.drop_path)
        return x + branch(normed) * (kept / (1 - self.drop_path))

    def forward(self, x: Tensor) -> Tensor:
        x = self.attend(*fusion.conv_norm(self.conv1, self.norm1, x))
        x, normed = fusion.conv_norm(self.conv2, self.norm2, x)
        return self.add(x, self.ffn, normed)


class _SpatialBlock(_HalfBlock):
    def __init__(self, attention: WindowAttention, mlp_ratio: float, drop_path: float) -> None:
        super().__init__(attention.dim, mlp_ratio, drop_path)
        self.window_attn = attention

    def attend(self, x: Tensor, normed: Tensor) -> Tensor:
        return self.add(x, self.window_attn, normed)


class _ChannelBlock(_HalfBlock):
    def __init__(self, attention: ChannelAttention, mlp_ratio: float, drop_path: float) -> None:
        super().__init__(attention.dim, mlp_ratio, drop_path)
        self.channel_attn = attention

    def attend(self, x: Tensor, normed: Tensor) -> Tensor:
        return self.add(x.flatten(1, 2), self.channel_attn, normed.flatten(1, 2)).view(x.shape)


class DaViTBlock(nn.Module):
    """A window block and then a channel block, on x [batch, height, width, dim]."""

    def __init__(
        self,
        dim: int,
        num_heads: int,
        window_size: int = 12,
        *,
        num_groups: int | None = None,
        mlp_ratio: float = 4.0,
        qkv_bias: bool = True,
        drop_path: tuple[float, float] = (0.0, 0.0),
    ) -> None:
        super().__init__()
        window = WindowAttention(dim, num_heads, window_size, qkv_bias=qkv_bias)
        channel = ChannelAttention(dim, num_groups or num_heads, qkv_bias=qkv_bias)
        self.spatial_block = _SpatialBlock(window, mlp_ratio, drop_path[0])
        self.channel_block = _ChannelBlock(channel, mlp_ratio, drop_path[1])

    def forward(self, x: Tensor) -> Tensor:
        return self.channel_block(self.spatial_block(x))


class _Downsample(nn.Module):
    """The first stage embeds patches and then normalises; the others normalise and then halve the grid."""

    def __init__(self, inputs: int, outputs: int, first: bool) -> None:
        super().__init__()
        self.first = first
        self.conv = nn.Conv2d(inputs, outputs, 7, 4, 3) if first else nn.Conv2d(inputs, outputs, 3, 2, 1)
        self.norm = nn.LayerNorm(outputs if first else inputs)

    def forward(self, x: Tensor) -> Tensor:
        if not self.first:
            x = fusion.norm(self.norm, x)
        x = fusion.conv(self.conv, x)
        return fusion.norm(self.norm, x) if self.first else x


class DaViT(nn.Module):
    """From images [batch, 3, height, width] to features [batch, height / 32, width / 32, dims[-1]].

    The defaults are Florence-2-base's. Heads and groups default to one for every 32 channels, and
    `drop_path` is the rate of the last block, rising from 0 at the first.
    """

    def __init__(
        self,
        dims: Sequence[int] = (128, 256, 512, 1024),
        depths: Sequence[int] = (1, 1, 9, 1),
        *,
        num_heads: Sequence[int] | None = None,
        num_groups: Sequence[int] | None = None,
        window_size: int = 12,
        mlp_ratio: float = 4.0,
        qkv_bias: bool = True,
        drop_path: float = 0.0,
    ) -> None:
        super().__init__()
        num_heads = num_heads or [dim // 32 for dim in dims]
        rates = iter(torch.linspace(0, drop_path, 2 * sum(depths), device="cpu").tolist())
        self.convs = nn.ModuleList(
            _Downsample(dims[i - 1] if i else 3, dim, first=i == 0) for i, dim in enumerate(dims)
        )
        self.blocks = nn.ModuleList()
        for dim, depth, heads, groups in zip(dims, depths, num_heads, num_groups or num_heads, strict=True):
            blocks = (
                DaViTBlock(
                    dim,
                    heads,
                    window_size,
                    num_groups=groups,
                    mlp_ratio=mlp_ratio,
                    qkv_bias=qkv_bias,
                    drop_path=(next(rates), next(rates)),
                )
                for _ in range(depth)
            )
            self.blocks.append(nn.Sequential(*blocks))

    def forward(self, images: Tensor) -> Tensor:
        if images.ndim != 4 or images.shape[1] != 3:
            raise ValueError(f"images must have shape [batch, 3, height, width], not {list(images.shape)}")
        x = images.movedim(1, 3)
        for downsample, blocks in zip(self.convs, self.blocks, strict=True):
            x = blocks(downsample(x))
        return x
