"""timm's DaViT, both the ImageNet models and Florence-2's towers."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from ..nn import fusion, kinds
from ..nn.attention import attend_channels, attend_windows
from ..runtime import gate
from ..runtime.gate import Kind
from . import davit
from .adapter import Replacement

_HOME = "timm.models.davit"
_GELU = Kind(nn.GELU, approximate="none"), Kind("timm.layers.activations.GELU")


def _is_windowed(layer: Any) -> bool:
    scaled = layer.fused_attn or layer.scale == (layer.dim // layer.num_heads) ** -0.5
    return scaled and gate.matches(layer.softmax, kinds.SOFTMAX) and davit.sees_no_windows(layer)


def _is_gelu_mlp(layer: Any) -> bool:
    return (
        any(gate.matches(layer.act, kind) for kind in _GELU)
        and gate.matches(layer.norm, kinds.IDENTITY)
        and all(gate.matches(x, kinds.IDLE_DROPOUT) for x in (layer.drop1, layer.drop2))
    )


_WINDOWS = Kind(f"{_HOME}.WindowAttention", free=("fused_attn",), check=_is_windowed)
_CHANNELS, _CHANNELS_V2 = Kind(f"{_HOME}.ChannelAttention"), Kind(f"{_HOME}.ChannelAttentionV2")
_POSITIONS = Kind(f"{_HOME}.ConvPosEnc", check=lambda layer: gate.matches(layer.act, kinds.IDENTITY))
_MLP = Kind("timm.layers.mlp.Mlp", check=_is_gelu_mlp)


class _Block(Replacement):
    def attend(self, normed: Tensor, residual: Tensor | None) -> Tensor:
        """From [batch, height, width, channels] to [batch, tokens, channels], which `residual` is too."""
        raise NotImplementedError

    def run(self, x: Tensor) -> Tensor:
        x, normed = _encode_positions(self.cpe1, self.norm1, x.movedim(1, 3).contiguous())
        x = davit.add(x.flatten(1, 2), lambda rest: self.attend(normed, rest), self.drop_path1).view(x.shape)
        if self.mlp is None:
            return self.cpe2(x.movedim(3, 1))
        x, normed = _encode_positions(self.cpe2, self.norm2, x)
        return davit.feed_forward(self.mlp, _MLP, x, normed, self.drop_path2).movedim(3, 1)


class _SpatialBlock(_Block):
    def handles(self, x: Tensor) -> bool:
        return gate.matches(self.attn, _WINDOWS) and len(set(self.window_size)) == 1

    def attend(self, normed: Tensor, residual: Tensor | None) -> Tensor:
        layer, residual = self.attn, None if residual is None else residual.view(normed.shape)
        out = attend_windows(layer.qkv, layer.proj, normed, layer.num_heads, self.window_size[0], residual)
        return out.flatten(1, 2)


class _ChannelBlock(_Block):
    def attend(self, normed: Tensor, residual: Tensor | None) -> Tensor:
        layer, x = self.attn, normed.flatten(1, 2)
        if gate.matches(layer, _CHANNELS):  # ImageNet's: softmax(scale * KᵀV), applied to Q
            return attend_channels(
                layer.qkv, layer.proj, x, layer.num_heads, layer.scale, residual, (1, 2, 0)
            )
        if gate.matches(layer, _CHANNELS_V2):
            scale = None if layer.dynamic_scale else layer.head_dim**-0.5
            return attend_channels(layer.qkv, layer.proj, x, layer.groups, scale, residual)
        return fusion.unfused(layer, x, residual=residual)


class _Stem(Replacement):
    def run(self, x: Tensor) -> Tensor:
        x = _padded(x.movedim(1, 3), self.stride)
        return davit.norm_2d(self.norm, fusion.conv(self.conv, x)).movedim(3, 1)


class _Downsample(Replacement):
    def run(self, x: Tensor) -> Tensor:
        x = davit.norm_2d(self.norm, x.movedim(1, 3))
        x = _padded(x, self.conv.kernel_size) if self.even_k else x
        return fusion.conv(self.conv, x).movedim(3, 1)


def _padded(x: Tensor, multiples: tuple[int, int]) -> Tensor:
    below, right = -x.shape[1] % multiples[0], -x.shape[2] % multiples[1]
    return F.pad(x, (0, 0, 0, right, 0, below)) if below or right else x


def _encode_positions(layer: Any, norm: Any, x: Tensor) -> tuple[Tensor, Tensor]:
    if gate.matches(layer, _POSITIONS):
        return fusion.conv_norm(layer.proj, norm, x, davit.NORM)
    x = layer(x.movedim(3, 1)).movedim(1, 3).contiguous()
    return x, norm(x.flatten(1, 2)).view(x.shape)


ADAPTERS: dict[str, type[Replacement]] = {
    f"{_HOME}.Stem": _Stem,
    f"{_HOME}.Downsample": _Downsample,
    f"{_HOME}.SpatialBlock": _SpatialBlock,
    f"{_HOME}.ChannelBlock": _ChannelBlock,
}
