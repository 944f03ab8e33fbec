import math

import torch
import torch.nn.functional as F
from torch import Tensor

from . import precision

__all__ = ["binarize_masks", "decode_masks", "mask_logits", "mask_nms"]


def mask_logits(seg_tokens: Tensor, features: Tensor) -> Tensor:
    return precision.einsum("nc,hwc->nhw", seg_tokens, features).to(seg_tokens.dtype)


def binarize_masks(
    logits: Tensor, size: tuple[int, int], *, threshold: float = 0.5, packed: bool = False
) -> Tensor:
    width, height = size
    resized = F.interpolate(precision.widen(logits)[:, None], (height, width), mode="bilinear")[:, 0]
    # `resized.sigmoid() > threshold`, without the sigmoid's rounding.
    masks = resized > _log(threshold) - _log(1 - threshold)
    if not packed:
        return masks
    bits = F.pad(masks.int(), (0, -width % 8)).unflatten(2, (-1, 8))
    return (bits * _bit_values(masks)).sum(3).to(torch.uint8)


def decode_masks(
    seg_tokens: Tensor,
    features: Tensor,
    size: tuple[int, int],
    *,
    threshold: float = 0.5,
    packed: bool = False,
) -> Tensor:
    logits = precision.einsum("nc,hwc->nhw", seg_tokens, features)
    return binarize_masks(logits, size, threshold=threshold, packed=packed)


def mask_nms(masks: Tensor, scores: Tensor, iou_threshold: float) -> Tensor:
    order = scores.argsort(descending=True, stable=True)
    return order[unsuppressed(masks, order, iou_threshold)]


def unsuppressed(masks: Tensor, order: Tensor, iou_threshold: float) -> Tensor:
    """For each place in `order`, whether its mask is kept."""
    pixels = unpacked(masks[order])
    areas, kept = pixels.sum(1), torch.ones_like(order, dtype=torch.bool)
    for i in range(len(order)):
        if kept[i]:
            shared = (pixels[i] & pixels[i + 1 :]).sum(1)
            iou = shared.double() / (areas[i] + areas[i + 1 :] - shared).clamp(min=1)
            kept[i + 1 :] &= iou <= iou_threshold
    return kept


def unpacked(masks: Tensor) -> Tensor:
    """As bool [instances, pixels]."""
    if masks.dtype == torch.uint8:
        masks = masks[..., None].int() // _bit_values(masks) % 2 != 0
    return masks.flatten(1)


def _log(x: float) -> float:
    return math.log(x) if x else -math.inf


def _bit_values(like: Tensor) -> Tensor:
    return torch.tensor([128, 64, 32, 16, 8, 4, 2, 1], dtype=torch.int32, device=like.device)
