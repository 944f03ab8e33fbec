"""timm's DaViT, both the ImageNet models and Florence-2's towers."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from ..nn.attention import attend_channels, attend_windows
from . import davit
from .adapter import Adapter, has_hooks, is_named


class _Block(Adapter):
    def attend(self, normed: Tensor, residual: Tensor | None) -> Tensor:
        """From [batch, height, width, channels] to [batch, tokens, channels], which `residual` is too."""
        raise NotImplementedError

    def run(self, x: Tensor) -> Tensor:
        x, normed = _encode_positions(self.cpe1, self.norm1, x.movedim(1, 3).contiguous())
        x = davit.add(x.flatten(1, 2), lambda rest: self.attend(normed, rest), self.drop_path1).view(x.shape)
        if self.mlp is None:
            return self.cpe2(x.movedim(3, 1))
        x, normed = _encode_positions(self.cpe2, self.norm2, x)
        return davit.feed_forward(self.mlp, _is_gelu_mlp(self.mlp), x, normed, self.drop_path2).movedim(3, 1)


class _SpatialBlock(_Block):
    def handles(self, x: Tensor) -> bool:
        return (
            is_named(self.attn, "WindowAttention")
            and is_named(self.attn.softmax, "Softmax")
            and not has_hooks(self.attn.qkv, self.attn.proj)  # which expect to see windows
            and len(set(self.window_size)) == 1
        )

    def attend(self, normed: Tensor, residual: Tensor | None) -> Tensor:
        layer, residual = self.attn, None if residual is None else residual.view(normed.shape)
        out = attend_windows(layer.qkv, layer.proj, normed, layer.num_heads, self.window_size[0], residual)
        return out.flatten(1, 2)


class _ChannelBlock(_Block):
    def attend(self, normed: Tensor, residual: Tensor | None) -> Tensor:
        layer, x = self.attn, normed.flatten(1, 2)
        if is_named(layer, "ChannelAttention"):  # ImageNet's: softmax(scale * KᵀV), applied to Q
            return attend_channels(
                layer.qkv, layer.proj, x, layer.num_heads, layer.scale, residual, (1, 2, 0)
            )
        if is_named(layer, "ChannelAttentionV2"):
            scale = None if layer.dynamic_scale else layer.head_dim**-0.5
            return attend_channels(layer.qkv, layer.proj, x, layer.groups, scale, residual)
        return davit.called(layer, x, residual)


class _Stem(Adapter):
    def run(self, x: Tensor) -> Tensor:
        x = _padded(x.movedim(1, 3), self.stride)
        return davit.normalize(self.norm, davit.convolve(self.conv, x)).movedim(3, 1)


class _Downsample(Adapter):
    def run(self, x: Tensor) -> Tensor:
        x = davit.normalize(self.norm, x.movedim(1, 3))
        x = _padded(x, self.conv.kernel_size) if self.even_k else x
        return davit.convolve(self.conv, x).movedim(3, 1)


def _padded(x: Tensor, multiples: tuple[int, int]) -> Tensor:
    below, right = -x.shape[1] % multiples[0], -x.shape[2] % multiples[1]
    return F.pad(x, (0, 0, 0, right, 0, below)) if below or right else x


def _encode_positions(layer: Any, norm: Any, x: Tensor) -> tuple[Tensor, Tensor]:
    if is_named(layer, "ConvPosEnc") and is_named(layer.act, "Identity"):
        return davit.conv_norm(layer.proj, norm, x)
    x = layer(x.movedim(3, 1)).movedim(1, 3).contiguous()
    return x, norm(x.flatten(1, 2)).view(x.shape)


def _is_gelu_mlp(layer: Any) -> bool:
    return (
        is_named(layer, "Mlp")
        and is_named(layer.act, "GELU")
        and getattr(layer.act, "approximate", "none") == "none"
        and is_named(layer.norm, "Identity")
        and all(is_named(x, "Dropout") and not (x.training and x.p) for x in (layer.drop1, layer.drop2))
    )


ADAPTERS: dict[str, type[Adapter]] = {
    "timm.models.davit.Stem": _Stem,
    "timm.models.davit.Downsample": _Downsample,
    "timm.models.davit.SpatialBlock": _SpatialBlock,
    "timm.models.davit.ChannelBlock": _ChannelBlock,
}
