"""Instance masks, and their non-maximum suppression."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from ... import ops
from . import Draw, Samples, Timed, Work, register


def _logits(instances: int, side: int, channels: int, dtype: torch.dtype) -> Work:
    tokens = torch.randn(instances, channels).to(dtype)
    features = torch.rand(side, side, channels).to(dtype)
    return Work(
        lambda: ops.mask_logits(tokens, features),
        lambda: (tokens @ features.flatten(0, 1).T).view(-1, side, side),
        2 * instances * features.numel(),
        features.nbytes + instances * side * side * features.element_size(),
    )


@register(
    Timed("4x256x256x256", "matmul", partial(_logits, 4, 256, 256)),
    Timed("96x256x256x256", "matmul", partial(_logits, 96, 256, 256)),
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
    return F.interpolate(logits[:, None].float(), scale_factor=scale, mode="bilinear")[:, 0].sigmoid() > 0.3


def _whole(draw: Draw, *shape: int) -> Tensor:
    """Resized as below, these are multiples of 1/40 or 1/32, and none is near the threshold."""
    return draw(*shape).round()


def _binarize(count: int, width: int, height: int, scale: int, dtype: torch.dtype) -> Work:
    logits, size = _discs(count, width, height).to(dtype), (scale * width, scale * height)
    return Work(
        lambda: ops.binarize_masks(logits, size, threshold=0.3),
        lambda: _resized(logits, scale),
        0,
        logits.nbytes + logits.numel() * scale**2,
    )


@register(Timed("4x192x256 to 1536x2048", "interpolate + sigmoid", partial(_binarize, 4, 256, 192, 8)))
def binarize_masks(draw: Draw) -> Samples:
    for width, packed in (15, True), (15, False), (24, False):
        yield _whole(draw, 2, 5, 6), width, 10, 0.3, packed


def _decode(count: int, side: int, channels: int, scale: int, dtype: torch.dtype) -> Work:
    tokens = torch.eye(count, channels).to(dtype)
    features = F.pad(_discs(count, side, side).movedim(0, 2), (0, channels - count)).to(dtype).contiguous()
    return Work(
        lambda: ops.decode_masks(tokens, features, (scale * side, scale * side), threshold=0.3),
        lambda: _resized((tokens @ features.flatten(0, 1).T).view(-1, side, side), scale),
        2 * count * features.numel(),
        features.nbytes + count * (scale * side) ** 2,
    )


@register(
    Timed("8x256x256x256 to 1024x1024", "matmul + interpolate + sigmoid", partial(_decode, 8, 256, 256, 4))
)
def decode_masks(draw: Draw) -> Samples:
    for instances, width, channels in (3, 6, 8), (33, 3, 8), (2, 6, 3):
        yield _whole(draw, instances, channels), _whole(draw, 2, width, channels), 15, 4, 0.3, True


def _nms(count: int, side: int, dtype: torch.dtype) -> Work:
    masks, scores = _discs(count, side, side) > 0, torch.rand(count).to(dtype)
    order = scores.argsort(descending=True, stable=True)

    # Both stop short of listing the indices, whose count a GPU would have to wait for.
    def peer() -> Tensor:
        pixels = masks[order].flatten(1).float()
        shared, areas = pixels @ pixels.T, pixels.sum(1)
        spared = ~(3 * shared > areas[:, None] + areas).triu(1)
        kept = torch.ones_like(order, dtype=torch.bool)
        for i in range(count):
            kept &= spared[i] | ~kept[i]
        return kept

    return Work(lambda: torch.ops.visionkern.mask_nms(masks, order, 0.5), peer, 0, masks.nbytes)


@register(Timed("100x256x256", "matmul + a loop", partial(_nms, 100, 256)), dtypes=[torch.bool, torch.uint8])
def mask_nms(draw: Draw) -> Samples:
    for count, width in (35, 8), (4, 7):
        bits = (draw.float32(count, 2, width) * 1000).long()
        masks = bits > 0 if draw.dtype == torch.bool else bits.to(torch.uint8)
        yield masks, draw.float32(count).argsort(), 0.4
