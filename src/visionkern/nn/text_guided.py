"""The layers in which YOLO-World's pixels and texts meet. Texts are [texts, dim] or [batch, texts, dim]."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ..ops import max_sigmoid_attention, scaled_dot_product_attention
from . import fusion
from .concat import Concat
from .csp import ConvNorm, SplitLayer

HEAD_SIZE = 32
_GRID = 3  # a map is pooled to this many tokens a side


def batched_texts(texts: Tensor, batch: int, dim: int) -> Tensor:
    """[batch or 1, texts, dim]."""
    given = texts[None] if texts.ndim == 2 else texts
    if given.ndim != 3 or given.shape[0] not in (1, batch) or not given.shape[1] or given.shape[2] != dim:
        raise ValueError(
            f"texts must have shape [texts, {dim}] or [{batch}, texts, {dim}], with at least one text, "
            f"not {list(texts.shape)}"
        )
    return given


def expect_map(x: Tensor, channels: int) -> None:
    if x.ndim != 4 or x.shape[3] != channels:
        raise ValueError(f"a map must have shape [batch, height, width, {channels}], not {list(x.shape)}")


class MaxSigmoidAttention(fusion.Fusing):
    """A 3x3 convolution, with each head of each pixel gated by how well it matches its best text."""

    fuses = ("out",)
    guide: Tensor | None  # of a fixed vocabulary, in place of `gl`

    def __init__(self, channels: int, num_heads: int, text_dim: int) -> None:
        super().__init__()
        self.num_heads = num_heads
        self.gl = nn.Linear(text_dim, channels)
        self.bias = nn.Parameter(torch.zeros(num_heads))
        self.proj_conv = ConvNorm(channels, channels, 3, activation="none")
        self.register_buffer("guide", None)

    def forward(self, x: Tensor, texts: Tensor, *, out: Concat | None = None) -> Tensor:
        guide = fusion.linear(self.gl, texts) if self.guide is None else self.guide
        features, guide = (each.unflatten(-1, (self.num_heads, -1)) for each in (x, guide))
        gates = max_sigmoid_attention(features, guide, self.bias)
        return gated(fusion.call(self.proj_conv, x, out=out), gates, out)

    def fix(self, texts: Tensor) -> None:
        self.guide = self.gl(texts)
        del self.gl


def gated(x: Tensor, gates: Tensor, out: Concat | None) -> Tensor:
    """Each head of x times its gate, of [batch, height, width, heads]."""
    heads = x.unflatten(3, (gates.shape[3], -1))
    if out is None or not out.holds(x):
        return (heads * gates[..., None]).flatten(3)
    heads.mul_(gates[..., None])
    return x


class TextGuidedCSPLayer(SplitLayer):
    """A CSP layer whose last block also passes through max-sigmoid attention.

    Called with x [batch, height, width, in_channels] and texts. Heads have 32 channels by default.
    """

    fuses = ("coarse",)

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        text_dim: int = 512,
        *,
        depth: int = 1,
        num_heads: int | None = None,
    ) -> None:
        num_heads = max(1, out_channels // 2 // HEAD_SIZE) if num_heads is None else num_heads
        if num_heads < 1 or out_channels % (2 * num_heads):
            raise ValueError(f"half of the {out_channels} output channels must divide into {num_heads} heads")
        super().__init__(in_channels, out_channels, depth, residual=False, extra=1)
        self.in_channels, self.text_dim = in_channels, text_dim
        self.attn = MaxSigmoidAttention(self.half_width, num_heads, text_dim)

    def forward(self, x: Tensor, texts: Tensor, *, coarse: Tensor | None = None) -> Tensor:
        expect_map(x, self.in_channels - (0 if coarse is None else coarse.shape[3]))
        return self.attended(x, batched_texts(texts, x.shape[0], self.text_dim), coarse)

    def attended(self, x: Tensor, texts: Tensor, coarse: Tensor | None = None) -> Tensor:
        parts, last = self.chain(x, 1, coarse)
        parts.add(fusion.call(self.attn, last, texts, out=parts))
        return fusion.call(self.cv2, parts.joined())


class ImagePoolingAttention(nn.Module):
    """Updates texts by attending to each map's 3x3 maxima.

    Called with maps [batch, height, width, channels[i]] and texts; returns [batch, texts, text_dim].
    """

    def __init__(
        self, channels: Sequence[int], text_dim: int = 512, *, dim: int = 256, num_heads: int = 8
    ) -> None:
        super().__init__()
        if num_heads < 1 or dim % num_heads:
            raise ValueError(f"dim {dim} must divide into {num_heads} heads")
        self.text_dim, self.dim, self.num_heads = text_dim, dim, num_heads
        self.projections = nn.ModuleList(nn.Conv2d(inputs, dim, 1) for inputs in channels)
        self.query, self.key, self.value = (
            nn.Sequential(nn.LayerNorm(inputs), nn.Linear(inputs, dim)) for inputs in (text_dim, dim, dim)
        )
        self.proj = nn.Linear(dim, text_dim)

    def forward(self, maps: Sequence[Tensor], texts: Tensor) -> Tensor:
        if len(maps) != len(self.projections):
            raise ValueError(f"this layer takes {len(self.projections)} maps, not {len(maps)}")
        pooled = [
            fusion.adaptive_max_pool(fusion.conv(project, x), _GRID).flatten(1, 2)
            for project, x in zip(self.projections, maps, strict=True)
        ]
        tokens = torch.cat(pooled, 1)
        texts = batched_texts(texts, batch := tokens.shape[0], self.text_dim)
        parts = self.query(texts).expand(batch, -1, -1), self.key(tokens), self.value(tokens)
        q, k, v = (x.unflatten(2, (self.num_heads, -1)).transpose(1, 2) for x in parts)
        attended = scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)
        return fusion.linear(self.proj, attended, residual=texts.expand(batch, -1, -1))
