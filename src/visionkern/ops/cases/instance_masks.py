"""Instance masks, and their non-maximum suppression."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from ... import ops
from . import Draw, Samples, Timed, Work, register
from .axes import shape


def _logits(dtype: torch.dtype, instances: int, height: int, width: int, channels: int) -> Work:
    tokens = torch.randn(instances, channels).to(dtype)
    features = torch.rand(height, width, channels).to(dtype)
    return Work(
        lambda: ops.mask_logits(tokens, features),
        {"matmul": lambda: (tokens @ features.flatten(0, 1).T).view(-1, height, width)},
        2 * instances * features.numel(),
        features.nbytes + instances * height * width * features.element_size(),
    )


@register(
    Timed(_logits, "4x256x256x256"),
    Timed(_logits, "96x256x256x256"),
    like=lambda seg_tokens, features: shape(len(seg_tokens), *features.shape),
)
def mask_logits(draw: Draw) -> Samples:
    for instances, width, channels in (5, 4, 72), (35, 5, 40), (3, 5, 36), (3, 4, 7):
        yield draw(instances, channels), draw(9, width, channels)


def _discs(count: int, width: int, height: int) -> Tensor:
    """Logits of round objects. As whole numbers, they resize by a power of two without rounding."""
    x, y, radius = torch.rand(3, count, 1, 1)
    distance = torch.hypot(torch.arange(width) - x * width, torch.arange(height)[:, None] - y * height)
    return ((0.05 + 0.25 * radius) * height - distance).round().clamp(-8, 8)


def _resized(logits: Tensor, scale: int) -> Tensor:
    resized = F.interpolate(logits[:, None].float(), scale_factor=scale, mode="bilinear")[:, 0]
    return resized > math.log(0.3 / 0.7)  # no sigmoid is needed


def _whole(draw: Draw, *shape: int) -> Tensor:
    """Resized as below, these are multiples of 1/40 or 1/32, and none is near the threshold."""
    return draw(*shape).round()


def _binarize(dtype: torch.dtype, instances: int, height: int, width: int, *, scale: int = 4) -> Work:
    logits, size = _discs(instances, width, height).to(dtype), (scale * width, scale * height)
    return Work(
        lambda: ops.binarize_masks(logits, size, threshold=0.3),
        {"interpolate": lambda: _resized(logits, scale)},
        0,
        logits.nbytes + logits.numel() * scale**2,
    )


def _scale(pixels: int, cells: int) -> int:
    return max(1, round((pixels / cells) ** 0.5))


@register(
    Timed(_binarize, "4x192x256,scale=8"),
    like=lambda logits, width, height, **_: shape(
        *logits.shape, scale=_scale(width * height, math.prod(logits.shape[1:]))
    ),
)
def binarize_masks(draw: Draw) -> Samples:
    for width, packed in (15, True), (15, False), (24, False):
        yield _whole(draw, 2, 5, 6), width, 10, 0.3, packed


def _decode(
    dtype: torch.dtype, instances: int, height: int, width: int, channels: int, *, scale: int = 4
) -> Work:
    tokens = F.one_hot(torch.arange(instances) % channels, channels).to(dtype)
    discs = _discs(min(instances, channels), width, height)
    features = F.pad(discs.movedim(0, 2), (0, channels - len(discs))).to(dtype).contiguous()

    def peer() -> Tensor:
        return _resized((tokens @ features.flatten(0, 1).T).view(-1, height, width), scale)

    return Work(
        lambda: ops.decode_masks(tokens, features, (scale * width, scale * height), threshold=0.3),
        {"matmul + interpolate": peer},
        2 * instances * features.numel(),
        features.nbytes + instances * height * width * scale**2,
    )


@register(
    Timed(_decode, "8x256x256x256"),
    like=lambda seg_tokens, features, width, height, **_: shape(
        len(seg_tokens), *features.shape, scale=_scale(width * height, math.prod(features.shape[:2]))
    ),
)
def decode_masks(draw: Draw) -> Samples:
    for instances, width, channels in (3, 6, 8), (33, 3, 8), (2, 6, 3):
        yield _whole(draw, instances, channels), _whole(draw, 2, width, channels), 15, 4, 0.3, True


def _nms(dtype: torch.dtype, instances: int, height: int, width: int) -> Work:
    masks, scores = _discs(instances, width, height) > 0, torch.rand(instances).to(dtype)
    order = scores.argsort(descending=True, stable=True)

    # Both stop short of listing the indices, whose count a GPU would have to wait for.
    def peer() -> Tensor:
        pixels = masks[order].flatten(1).float()
        shared, areas = pixels @ pixels.T, pixels.sum(1)
        spared = ~(3 * shared > areas[:, None] + areas).triu(1)
        kept = torch.ones_like(order, dtype=torch.bool)
        for i in range(instances):
            kept &= spared[i] | ~kept[i]
        return kept

    return Work(
        lambda: torch.ops.visionkern.mask_nms(masks, order, 0.5), {"matmul + a loop": peer}, 0, masks.nbytes
    )


@register(
    Timed(_nms, "100x256x256"),
    like=lambda masks, **_: shape(*masks.shape[:2], masks.shape[2] * (1 if masks.dtype == torch.bool else 8)),
    dtypes=[torch.bool, torch.uint8],
)
def mask_nms(draw: Draw) -> Samples:
    for count, width in (35, 8), (4, 7):
        bits = (draw.float32(count, 2, width) * 1000).long()
        masks = bits > 0 if draw.dtype == torch.bool else bits.to(torch.uint8)
        yield masks, draw.float32(count).argsort(), 0.4
