"""AnyUp as Falcon Perception has it: each pixel attends to the coarse features near it."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..ops import backend
from ..ops import upsampler as ops
from ..ops.checks import FLOATS, expect
from ..reference.precision import einsum, widen
from ..reference.upsampler import CHANNELS, TAPS
from ..runtime import gate
from . import fusion
from .pixel_encoder import Rope, as_map, conv, encode, encode_colours, encoder, planes

HEADS = 4
_MEAN, _STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)

Guide = tuple[Tensor, Tensor]


class Unification(nn.Module):
    """Turns features of any width into `CHANNELS`."""

    def __init__(self) -> None:
        super().__init__()
        self.basis = nn.Parameter(torch.randn(CHANNELS, 1, TAPS, TAPS))

    def forward(self, x: Tensor) -> Tensor:
        return planes(ops.unify_features(as_map(x), self.basis[:, 0].to(x.dtype)))


class Projections(nn.Module):
    """Of the queries and the keys. The last third, for values, is in the checkpoints but has no use."""

    def __init__(self) -> None:
        super().__init__()
        self.in_proj_weight = nn.Parameter(torch.randn(3 * CHANNELS, CHANNELS) * CHANNELS**-0.5)
        self.in_proj_bias = nn.Parameter(torch.zeros(3 * CHANNELS))

    def third(self, index: int) -> tuple[Tensor, Tensor]:
        return self.in_proj_weight.chunk(3)[index], self.in_proj_bias.chunk(3)[index]

    def forward(self, queries: Tensor, keys: Tensor) -> Guide:
        return fusion.matmul(queries, *self.third(0)), fusion.matmul(keys, *self.third(1))


class CrossAttention(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm_q, self.norm_k = nn.RMSNorm(CHANNELS), nn.RMSNorm(CHANNELS)
        self.attention = Projections()

    def forward(self, queries: Tensor, keys: Tensor) -> Guide:
        dtype = next(self.parameters()).dtype  # autocast leaves the norms' weights as they are
        pairs = (self.norm_q, queries), (self.norm_k, keys)
        return self.attention(
            *(fusion.add_rms_norm(norm, x.to(dtype).flatten(0, 1))[1].view(x.shape) for norm, x in pairs)
        )


class CrossDecode(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.cross_attn = CrossAttention()
        self.conv2d = conv(CHANNELS, 3)

    def forward(self, queries: Tensor, keys: Tensor) -> Guide:
        return self.cross_attn(fusion.conv(self.conv2d, queries[None])[0], keys)


class Upsampler(nn.Module):
    """Raises a square grid of features to `side` pixels. `guide` is most of the work."""

    def __init__(self) -> None:
        super().__init__()
        self.image_encoder = encoder(conv(3, 1))
        self.key_encoder = encoder(conv(CHANNELS, 1))
        self.query_encoder = encoder(conv(CHANNELS, 1))
        self.key_features_encoder = encoder(Unification())
        self.cross_decode = CrossDecode()
        self.aggregation = encoder(conv(2 * CHANNELS, 3, reflect=True))
        self.rope = Rope()

    def guide(self, image: Tensor, features: Tensor, side: int, crop: tuple[int, int]) -> Guide:
        """Queries [height, width, heads, dim] for the top left `crop`, and keys [cells, cells, heads, dim].

        `image` is [canvas, canvas, 3] in -1..1 and `features` is [cells, cells, channels]. The norms count
        every pixel, so the image's padding changes the result.
        """
        _expect_sizes(image, features, side, crop)
        mean, std = image.new_tensor((_MEAN, _STD))
        image = (image * 0.5 + 0.5 - mean) / std
        dtype = next(self.parameters()).dtype
        spares: list[Tensor] = []
        encoded = encode_colours(self.image_encoder, self.rope, image, dtype, spares)
        keys = encode(self.key_encoder, encoded, len(image) // len(features), spares=spares)
        # The queries' 3x3 convolution reads one pixel past the crop.
        width, height = (min(length + 1, side) for length in crop)
        queries = encode(self.query_encoder, encoded, len(image) // side, (width, height), spares)
        del encoded, spares  # each of these maps may take half a gigabyte
        unified = encode(self.key_features_encoder, F.normalize(widen(features), dim=2).to(features.dtype))
        queries, keys = self.cross_decode(queries, encode(self.aggregation, torch.cat([keys, unified], 2)))
        return queries[: crop[1], : crop[0]].unflatten(2, (HEADS, -1)), keys.unflatten(2, (HEADS, -1))

    def forward(self, guide: Guide, features: Tensor, side: int) -> Tensor:
        """The features at each of the guide's pixels, as [height, width, channels]."""
        return ops.local_attention(*guide, _split_heads(features).to(guide[0].dtype), side).flatten(2)

    def prefers_logits(self, features: Tensor, count: int) -> bool:
        """Whether `logits` may stand in for `forward`, and is less work for so many seg tokens."""
        return count < features.shape[2] // HEADS and gate.is_builtin(self)

    def logits(self, guide: Guide, features: Tensor, side: int, seg_tokens: Tensor) -> Tensor:
        """The dot products of `seg_tokens` [count, channels] with `forward`, as [count, height, width].

        Attention is linear in its values, so they are taken first, on the coarse grid. They are float32.
        """
        values = _split_heads(features)
        expect("seg_tokens", seg_tokens, ("count", features.shape[2]), FLOATS)
        count = len(seg_tokens)
        shares = einsum("yxhd,nhd->yxhn", values, seg_tokens.unflatten(1, (HEADS, -1)))
        if backend.on_gpu(shares.device):
            shares = F.pad(shares, (0, -count % 32))
        return ops.local_logits(*guide, shares.to(guide[0].dtype), side, count)


def _split_heads(features: Tensor) -> Tensor:
    expect("features", features, ("cells", "cells", "channels"), FLOATS)
    if features.shape[0] != features.shape[1] or features.shape[2] % HEADS:
        raise ValueError(
            f"features must be square, with a multiple of {HEADS} channels, not {list(features.shape)}"
        )
    return features.unflatten(2, (HEADS, -1))


def _expect_sizes(image: Tensor, features: Tensor, side: int, crop: tuple[int, int]) -> None:
    expect("image", image, ("canvas", "canvas", 3), (torch.float32,))
    canvas, cells = len(image), len(_split_heads(features))
    if image.shape[1] != canvas:
        raise ValueError(f"image must be padded to a square, not {list(image.shape)}")
    if not 2 <= cells <= side <= canvas or side % cells or canvas % side:
        raise ValueError(
            f"side must divide the image's {canvas} pixels and be a multiple of the features' {cells} cells, "
            f"of which there must be at least 2, but it is {side}"
        )
    if not all(1 <= length <= side for length in crop):
        raise ValueError(f"the sides of crop must be 1 to {side}, not {crop}")
