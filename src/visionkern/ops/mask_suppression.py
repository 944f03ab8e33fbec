"""Non-maximum suppression of masks."""

import torch
from torch import Tensor

from ..reference import traceable_nms
from ..reference.instance_masks import unsuppressed
from .checks import INDICES, expect, expect_unmapped
from .registry import define

MAX_MASKS = 1 << 15  # a GPU keeps a bit for each pair
MAX_PIXELS = 1 << 30


def mask_nms(masks: Tensor, scores: Tensor, iou_threshold: float) -> Tensor:
    """Greedy non-maximum suppression of masks, which counts their pixels exactly.

    An empty mask is kept, and suppresses nothing. The result's length depends on the data, so the call waits
    for a GPU.

    Args:
        masks: bool `[n, height, width]`, or uint8 with 8 columns a byte and zeros as padding. There can be up
            to 32,768, of 2³⁰ pixels each.
        scores: `[n]`, real numbers of any dtype.
        iou_threshold: 0 to 1. A mask is dropped if its IoU with a kept one of higher score is above it.

    Returns:
        The int64 indices of the kept masks by falling score, with NaN first and ties to the lower index.
    """
    for name, x in ("masks", masks), ("scores", scores):
        if not isinstance(x, Tensor):
            raise TypeError(f"{name} must be a torch.Tensor, not {type(x).__name__}")
    _expect_masks(masks)
    if scores.dtype == torch.bool or scores.is_complex():
        raise TypeError(f"scores must be real numbers, not {scores.dtype}")
    expect("scores", scores, (masks.shape[0],), (scores.dtype,))
    if scores.device != masks.device:
        raise ValueError(f"scores must be on {masks.device} with the masks, not on {scores.device}")
    expect_unmapped("mask_nms", masks, scores)
    order = traceable_nms.ranked(scores)
    return order[_op(masks, order, iou_threshold)]


def _expect_masks(masks: Tensor) -> None:
    expect("masks", masks, ("instances", "height", "width"), (torch.bool, torch.uint8))
    count, height, width = masks.shape
    pixels = height * width * (8 if masks.dtype == torch.uint8 else 1)
    if count > MAX_MASKS or pixels > MAX_PIXELS:
        raise ValueError(f"mask_nms takes up to {MAX_MASKS} masks of 2^30 pixels, not {count} of {pixels}")


def _outputs(masks: Tensor, order: Tensor, iou_threshold: float) -> tuple[Tensor]:
    _expect_masks(masks)
    expect("order", order, (masks.shape[0],), INDICES)
    if not 0 <= iou_threshold <= 1:
        raise ValueError(f"iou_threshold must be 0 to 1, not {iou_threshold}")
    return (order.new_empty(order.shape, dtype=torch.bool),)


# Says whether each place in the order is kept, so that its shape does not depend on the data.
_op = define(
    "mask_nms(Tensor masks, Tensor order, float iou_threshold) -> Tensor",
    _outputs,
    unsuppressed,
    traceable=traceable_nms.unsuppressed,
)
