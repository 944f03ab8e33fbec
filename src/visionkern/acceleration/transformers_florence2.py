"""The vision tower of transformers' Florence-2."""

import functools
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from ..nn.attention import attend_channels, attend_windows
from . import davit
from .adapter import Adapter, has_hooks, is_named


class _WindowAttention(Adapter):
    def handles(self, x: Tensor) -> bool:
        return not has_hooks(self.qkv, self.proj)  # which expect to see windows

    def run(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        residual = None if residual is None else residual.view(x.shape)
        out = attend_windows(self.qkv, self.proj, x, self.num_heads, self.window_size, residual)
        return out.flatten(1, 2)


class _ChannelAttention(Adapter):
    def run(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        return attend_channels(self.qkv, self.proj, x, self.groups, None, residual)


class _Block(Adapter):
    def run(self, x: Tensor) -> Tensor:
        x, normed = davit.conv_norm(self.conv1, self.norm1, x.movedim(1, 3).contiguous())
        spatial = "window_attn" in self._modules
        layer, normed = (self.window_attn, normed) if spatial else (self.channel_attn, normed.flatten(1, 2))
        if isinstance(layer, Adapter) and is_named(layer, type(layer).__name__) and layer.handles(normed):
            branch = functools.partial(layer.run, normed)
        else:
            branch = functools.partial(davit.called, layer, normed)
        x = davit.add(x.flatten(1, 2), branch, self.drop_path1).view(x.shape)
        x, normed = davit.conv_norm(self.conv2, self.norm2, x)
        return davit.feed_forward(self.ffn, _is_gelu_mlp(self.ffn), x, normed, self.drop_path2).movedim(3, 1)


class _Embedding(Adapter):
    def run(self, x: Tensor) -> Tensor:
        x = x.movedim(1, 3)
        if self.pre_norm:
            return davit.convolve(self.conv, davit.normalize(self.norm, x)).movedim(3, 1)
        return davit.normalize(self.norm, davit.convolve(self.conv, x)).movedim(3, 1)


def _is_gelu_mlp(layer: Any) -> bool:
    return (
        is_named(layer, "Florence2VisionMLP")
        and is_named(layer.activation_fn, "GELUActivation")
        and layer.activation_fn.act is F.gelu
    )


_PREFIX = "transformers.models.florence2.modeling_florence2.Florence2Vision"
ADAPTERS: dict[str, type[Adapter]] = {
    f"{_PREFIX}ConvEmbed": _Embedding,
    f"{_PREFIX}SpatialBlock": _Block,
    f"{_PREFIX}ChannelBlock": _Block,
    f"{_PREFIX}WindowAttention": _WindowAttention,
    f"{_PREFIX}ChannelAttention": _ChannelAttention,
}
