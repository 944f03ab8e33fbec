"""The vision tower of transformers' Florence-2."""

import torch.nn.functional as F
from torch import Tensor

from ..nn import fusion
from ..nn.attention import attend_channels, attend_windows
from ..runtime import gate
from ..runtime.gate import Kind
from . import davit
from .adapter import Replacement

_PREFIX = "transformers.models.florence2.modeling_florence2.Florence2Vision"
_GELU = Kind("transformers.activations.GELUActivation", act=F.gelu)
_MLP = Kind(f"{_PREFIX}MLP", check=lambda layer: gate.matches(layer.activation_fn, _GELU))


class _Attention(Replacement, fusion.Fusing):
    fuses = ("residual",)

    def fused(self, x: Tensor, *, residual: Tensor | None = None) -> Tensor:
        return (
            self.run(x, residual)
            if self.is_current() and self.handles(x)
            else fusion.unfused(self, x, residual=residual)
        )


class _WindowAttention(_Attention):
    def handles(self, x: Tensor) -> bool:
        return davit.sees_no_windows(self) and self.scale == (self.dim // self.num_heads) ** -0.5

    def run(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        residual = None if residual is None else residual.view(x.shape)
        out = attend_windows(self.qkv, self.proj, x, self.num_heads, self.window_size, residual)
        return out.flatten(1, 2)


class _ChannelAttention(_Attention):
    def run(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        return attend_channels(self.qkv, self.proj, x, self.groups, None, residual)


class _Block(Replacement):
    def run(self, x: Tensor) -> Tensor:
        x, normed = fusion.conv_norm(self.conv1, self.norm1, x.movedim(1, 3).contiguous())
        spatial = "window_attn" in self._modules
        layer, normed = (self.window_attn, normed) if spatial else (self.channel_attn, normed.flatten(1, 2))
        added = davit.add(
            x.flatten(1, 2), lambda rest: fusion.call(layer, normed, residual=rest), self.drop_path1
        )
        x = added.view(x.shape)
        x, normed = fusion.conv_norm(self.conv2, self.norm2, x)
        return davit.feed_forward(self.ffn, _MLP, x, normed, self.drop_path2).movedim(3, 1)


class _Embedding(Replacement):
    def handles(self, x: Tensor) -> bool:
        return bool(self.norm)

    def run(self, x: Tensor) -> Tensor:
        x = x.movedim(1, 3)
        if self.pre_norm:
            return fusion.conv(self.conv, fusion.norm(self.norm, x.contiguous())).movedim(3, 1)
        return fusion.norm(self.norm, fusion.conv(self.conv, x)).movedim(3, 1)


ADAPTERS: dict[str, type[Replacement]] = {
    f"{_PREFIX}ConvEmbed": _Embedding,
    f"{_PREFIX}SpatialBlock": _Block,
    f"{_PREFIX}ChannelBlock": _Block,
    f"{_PREFIX}WindowAttention": _WindowAttention,
    f"{_PREFIX}ChannelAttention": _ChannelAttention,
}
