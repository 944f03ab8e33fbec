"""AnyUp as Falcon Perception has it: each pixel attends to the coarse features near it."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..ops import backend
from ..ops import upsampler as ops
from ..ops.checks import FLOATS, expect
from ..reference import upsampler as reference
from ..reference.precision import einsum, widen
from ..reference.upsampler import CHANNELS, GROUPS, TAPS
from . import glue, upsampler_fused

HEADS = 4
_MEAN, _STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)

Guide = tuple[Tensor, Tensor]


class Residual(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.block = nn.Sequential()
        for _ in range(2):
            self.block.extend([nn.GroupNorm(GROUPS, CHANNELS), nn.SiLU(), _conv(CHANNELS, 1)])

    def forward(self, x: Tensor) -> Tensor:
        return x + self.block(x)


class Unification(nn.Module):
    """Turns features of any width into `CHANNELS`."""

    def __init__(self) -> None:
        super().__init__()
        self.basis = nn.Parameter(torch.randn(CHANNELS, 1, TAPS, TAPS))

    def forward(self, x: Tensor) -> Tensor:
        return _planes(ops.unify_features(_map(x), self.basis[:, 0].to(x.dtype)))


class Rope(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.freqs = nn.Parameter(torch.randn(2, CHANNELS))

    def turns(self, side: int) -> Tensor:
        freqs = widen(self.freqs)
        angles = torch.linspace(0, 1, side, dtype=freqs.dtype, device=freqs.device)[:, None, None] * freqs
        return torch.stack([angles.cos(), angles.sin()], 2)

    def forward(self, x: Tensor) -> Tensor:
        return _planes(reference.rotate(_map(x), self.turns(x.shape[2])))


class Projections(nn.Module):
    """Of the queries and the keys. The last third, for values, is in the checkpoints but has no use."""

    def __init__(self) -> None:
        super().__init__()
        self.in_proj_weight = nn.Parameter(torch.randn(3 * CHANNELS, CHANNELS) * CHANNELS**-0.5)
        self.in_proj_bias = nn.Parameter(torch.zeros(3 * CHANNELS))

    def third(self, index: int) -> tuple[Tensor, Tensor]:
        return self.in_proj_weight.chunk(3)[index], self.in_proj_bias.chunk(3)[index]

    def forward(self, queries: Tensor, keys: Tensor) -> Guide:
        return F.linear(queries, *self.third(0)), F.linear(keys, *self.third(1))


class CrossAttention(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm_q, self.norm_k = nn.RMSNorm(CHANNELS), nn.RMSNorm(CHANNELS)
        self.attention = Projections()

    def forward(self, queries: Tensor, keys: Tensor) -> Guide:
        dtype = self.attention.in_proj_weight.dtype  # autocast leaves the norms' weights as they are
        return self.attention(self.norm_q(queries.to(dtype)), self.norm_k(keys.to(dtype)))


class CrossDecode(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.cross_attn = CrossAttention()
        self.conv2d = _conv(CHANNELS, 3)

    def forward(self, queries: Tensor, keys: Tensor) -> Guide:
        return self.cross_attn(_map(self.conv2d(_planes(queries))), keys)


class Upsampler(nn.Module):
    """Raises a square grid of features to `side` pixels. `guide` is most of the work."""

    def __init__(self) -> None:
        super().__init__()
        self.image_encoder = _encoder(_conv(3, 1))
        self.key_encoder = _encoder(_conv(CHANNELS, 1))
        self.query_encoder = _encoder(_conv(CHANNELS, 1))
        self.key_features_encoder = _encoder(Unification())
        self.cross_decode = CrossDecode()
        self.aggregation = _encoder(_conv(2 * CHANNELS, 3, reflect=True))
        self.rope = Rope()
        self._kinds = [type(part) for part in self.modules()][1:]

    def guide(self, image: Tensor, features: Tensor, side: int, crop: tuple[int, int]) -> Guide:
        """Queries [height, width, heads, dim] for the top left `crop`, and keys [cells, cells, heads, dim].

        `image` is [canvas, canvas, 3] in -1..1 and `features` is [cells, cells, channels]. The norms count
        every pixel, so the image's padding changes the result.
        """
        _expect_sizes(image, features, side, crop)
        mean, std = image.new_tensor((_MEAN, _STD))
        image = (image * 0.5 + 0.5 - mean) / std
        unit = F.normalize(widen(features), dim=2).to(features.dtype)
        # The queries' 3x3 convolution reads one pixel past the crop.
        width, height = (min(length + 1, side) for length in crop)
        if glue.inferring(features) and self._is_as_built():
            queries, keys = upsampler_fused.guide(self, image, unit, side, width, height)
        else:
            queries, keys = self._plain(image, unit, side, width, height)
        return queries[: crop[1], : crop[0]].unflatten(2, (HEADS, -1)), keys.unflatten(2, (HEADS, -1))

    def forward(self, guide: Guide, features: Tensor, side: int) -> Tensor:
        """The features at each of the guide's pixels, as [height, width, channels]."""
        return ops.local_attention(*guide, _split_heads(features).to(guide[0].dtype), side).flatten(2)

    def logits(self, guide: Guide, features: Tensor, side: int, seg_tokens: Tensor) -> Tensor:
        """The products of `seg_tokens` [count, channels] with `forward`, as float32 [count, height, width].

        Attention is linear in its values, so the products are taken first, on the coarse grid. That is less
        work for fewer tokens than a head has channels.
        """
        values = _split_heads(features)
        expect("seg_tokens", seg_tokens, ("count", features.shape[2]), FLOATS)
        count = len(seg_tokens)
        shares = einsum("yxhd,nhd->yxhn", values, seg_tokens.unflatten(1, (HEADS, -1)))
        if backend.on_gpu(shares.device):
            shares = F.pad(shares, (0, -count % 32))
        return ops.local_logits(*guide, shares.to(guide[0].dtype), side, count)

    def _is_as_built(self) -> bool:
        _, *parts = self.modules()
        return len(parts) == len(self._kinds) and all(map(glue.is_plain, parts, self._kinds))

    def _plain(self, image: Tensor, unit: Tensor, side: int, width: int, height: int) -> Guide:
        encoded = self.rope(self.image_encoder(_planes(image.to(self.rope.freqs.dtype))))
        queries = reference.pool(_map(self.query_encoder(encoded)), len(image) // side)[:height, :width]
        keys = reference.pool(_map(self.key_encoder(encoded)), len(image) // len(unit))
        unified = _map(self.key_features_encoder(_planes(unit)))
        return self.cross_decode(queries, _map(self.aggregation(_planes(torch.cat([keys, unified], 2)))))


def _conv(inputs: int, taps: int, reflect: bool = False) -> nn.Conv2d:
    return nn.Conv2d(
        inputs, CHANNELS, taps, padding=taps // 2, padding_mode="reflect" if reflect else "zeros", bias=False
    )


def _encoder(first: nn.Module) -> nn.Sequential:
    return nn.Sequential(first, Residual(), Residual())


def _planes(x: Tensor) -> Tensor:
    return x[None].movedim(3, 1)


def _map(planes: Tensor) -> Tensor:
    return planes[0].movedim(0, 2)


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
