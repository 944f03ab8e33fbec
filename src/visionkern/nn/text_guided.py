"""The layers in which YOLO-World's pixels and texts meet. Texts are [texts, dim] or [batch, texts, dim]."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..ops import detection, hybrid_attention
from ..ops.tape import constant, repeat
from . import glue
from .csp import ConvNorm, SplitLayer, channels_last, is_writable, write_linear
from .scratch import Scratch

HEAD_SIZE = 32
_GRID = 3  # a map is pooled to this many tokens a side


def batched_texts(texts: Tensor, batch: int, dim: int) -> Tensor:
    """[batch or 1, texts, dim]."""
    given = texts[None] if texts.ndim == 2 else texts
    if given.ndim != 3 or len(given) not in (1, batch) or not given.shape[1] or given.shape[2] != dim:
        raise ValueError(
            f"texts must have shape [texts, {dim}] or [{batch}, texts, {dim}], with at least one text, "
            f"not {list(texts.shape)}"
        )
    return given


def expect_map(x: Tensor, channels: int) -> None:
    if x.ndim != 4 or x.shape[3] != channels:
        raise ValueError(f"a map must have shape [batch, height, width, {channels}], not {list(x.shape)}")


class MaxSigmoidAttention(nn.Module):
    """A 3x3 convolution, with each head of each pixel gated by how well it matches its best text."""

    guide: Tensor | None  # of a fixed vocabulary, in place of `gl`

    def __init__(self, channels: int, num_heads: int, text_dim: int) -> None:
        super().__init__()
        self.num_heads = num_heads
        self.gl = nn.Linear(text_dim, channels)
        self.bias = nn.Parameter(torch.zeros(num_heads))
        self.proj_conv = ConvNorm(channels, channels, 3, activation="none")
        self.register_buffer("guide", None)

    def forward(self, x: Tensor, texts: Tensor) -> Tensor:
        gate = self._gate(x, self.guide_for(texts))
        return (self._heads(self.proj_conv(x)) * gate).flatten(3)

    def guide_for(self, texts: Tensor) -> Tensor:
        return self.gl(texts) if self.guide is None else self.guide

    def write(self, x: Tensor, guide: Tensor, out: Tensor) -> None:
        repeat(Tensor.mul_, self._heads(self.proj_conv.write(x, out)), self._gate(x, guide))

    def fix(self, texts: Tensor) -> None:
        self.guide = self.gl(texts)
        del self.gl

    def _heads(self, x: Tensor) -> Tensor:
        return x.unflatten(-1, (self.num_heads, -1))

    def _gate(self, x: Tensor, guide: Tensor) -> Tensor:
        return detection.max_sigmoid_attention(self._heads(x), self._heads(guide), self.bias)[..., None]


class TextGuidedCSPLayer(SplitLayer):
    """A CSP layer whose last block also passes through max-sigmoid attention.

    Called with x [batch, height, width, in_channels] and texts. Heads have 32 channels by default.
    """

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

    def forward(self, x: Tensor, texts: Tensor) -> Tensor:
        expect_map(x, self.in_channels)
        texts = batched_texts(texts, len(x), self.text_dim)
        if glue.inferring_on_cpu(x) and is_writable(self):
            return self.write(x, self.attn.guide_for(texts), x.new_empty(self.shape_for(x)), Scratch(x))
        parts = self.parts(x)
        return self.cv2(torch.cat([*parts, self.attn(parts[-1], texts)], 3))

    def write(
        self, x: Tensor, guide: Tensor, out: Tensor, scratch: Scratch, coarse: Tensor | None = None
    ) -> Tensor:
        """With `coarse`, the input is that map at twice its size, and then x."""
        joined = self.write_parts(x, scratch, coarse)
        *_, last, attended = joined.split(self.half_width, 3)
        self.attn.write(last, guide, attended)
        return self.cv2.write(joined, out)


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
            F.adaptive_max_pool2d(channels_last(project, x).movedim(3, 1), _GRID).flatten(2)
            for project, x in zip(self.projections, maps, strict=True)
        ]
        tokens = torch.cat(pooled, 2).mT
        texts = batched_texts(texts, len(tokens), self.text_dim)
        return texts + self.proj(self._attend(texts, self.key(tokens), self.value(tokens)))

    def write(self, maps: Sequence[Tensor], texts: Tensor, scratch: Scratch) -> Tensor:
        batch = len(maps[0])
        tokens = scratch("tokens", batch, len(maps), _GRID, _GRID, self.dim)
        for project, x, out in zip(self.projections, maps, tokens.unbind(1), strict=True):
            projected = scratch("joined", *x.shape[:3], self.dim)
            detection.max_pool(out, write_linear(project.weight, project.bias, x, projected), 0, 1)  # type: ignore[arg-type]
        rows = tokens.view(batch, 1, -1, self.dim)
        keys, values = (
            write_linear(linear.weight, linear.bias, glue.norm(norm, rows), scratch(name, *rows.shape))[:, 0]  # type: ignore[arg-type]
            for name, (norm, linear) in (("keys", self.key), ("values", self.value))
        )
        attended, plus = self._attend(texts, keys, values)[:, None], texts[:, None].expand(batch, -1, -1, -1)
        out = scratch("texts", *plus.shape)
        return write_linear(self.proj.weight, self.proj.bias, attended, out, plus)[:, 0]

    def _attend(self, texts: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        batch, count = len(keys), texts.shape[1]
        starts = torch.arange(batch + 1, dtype=torch.int32, device=keys.device) * keys.shape[1]
        ranges = constant(torch.stack([starts[:-1], starts[1:]], 1).repeat_interleave(count, 0)[:, None])
        queries = constant(self.query(texts).expand(batch, -1, -1).contiguous())
        q, k, v = (x.flatten(0, 1).unflatten(1, (self.num_heads, -1)) for x in (queries, keys, values))
        return hybrid_attention(q, k, v, ranges).view(batch, count, self.dim)
