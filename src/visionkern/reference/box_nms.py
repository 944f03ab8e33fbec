"""Greedy non-maximum suppression of boxes. Memory is linear in their number."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import _register_namedtuple

__all__ = ["Detections", "batched_nms", "detection_nms", "nms"]


class Detections(NamedTuple):
    """Each image's best detections by falling score. Past its count, floats are 0 and integers are -1."""

    boxes: Tensor  # [batch, max_detections, 4]
    scores: Tensor  # [batch, max_detections]
    class_ids: Tensor  # int64 [batch, max_detections]
    indices: Tensor  # int64 [batch, max_detections], of the given boxes
    counts: Tensor  # int64 [batch]


# So that an exported program that returns them can be saved.
_register_namedtuple(Detections, serialized_type_name="visionkern.Detections")


def nms(boxes: Tensor, scores: Tensor, iou_threshold: float) -> Tensor:
    return batched_nms(boxes, scores, torch.zeros_like(scores, dtype=torch.int64), iou_threshold)


def batched_nms(boxes: Tensor, scores: Tensor, idxs: Tensor, iou_threshold: float) -> Tensor:
    order = scores.argsort(descending=True, stable=True)  # NaN comes first
    return order[_survivors(boxes[order], idxs[order], iou_threshold, len(order))]


def detection_nms(
    boxes: Tensor,
    scores: Tensor,
    *,
    score_threshold: float = 0.25,
    iou_threshold: float = 0.7,
    max_detections: int = 300,
    max_candidates: int = 30000,
    multi_label: bool = False,
    class_agnostic: bool = False,
    class_ids: Tensor | None = None,
) -> Detections:
    boxes, scores, shape = widened(boxes), widened(scores), (len(boxes), max_detections)
    passing = scores > score_threshold
    if class_ids is not None:
        passing &= class_ids[..., None] >= 0
    if not multi_label and scores.numel():
        best = scores.where(passing, -math.inf).argmax(2, keepdim=True)
        passing &= best == torch.arange(scores.shape[2], device=scores.device)
    found = Detections(
        boxes.new_zeros((*shape, 4)),
        scores.new_zeros(shape),
        boxes.new_full(shape, -1, dtype=torch.int64),
        boxes.new_full(shape, -1, dtype=torch.int64),
        boxes.new_zeros(len(boxes), dtype=torch.int64),
    )
    for image in range(len(boxes)):
        indices, labels = passing[image].nonzero(as_tuple=True)
        values = scores[image, indices, labels]
        if class_ids is not None:
            labels = class_ids[image, indices]
        order = values.argsort(descending=True, stable=True)[:max_candidates]
        groups = torch.zeros_like(order) if class_agnostic else labels[order]
        kept = order[_survivors(boxes[image, indices[order]], groups, iou_threshold, max_detections)]
        places = image, slice(len(kept))
        found.boxes[places], found.scores[places] = boxes[image, indices[kept]], values[kept]
        found.class_ids[places], found.indices[places] = labels[kept], indices[kept]
        found.counts[image] = len(kept)
    return found


def _survivors(boxes: Tensor, groups: Tensor, threshold: float, most: int) -> Tensor:
    """The first places, up to `most`, that no earlier survivor of their group suppresses."""
    device = boxes.device
    boxes, groups = widened(boxes).cpu(), groups.cpu()  # every step would wait for another device
    low, high = boxes[:, :2], boxes[:, 2:]
    areas = (high - low).prod(1)
    waiting, kept = torch.arange(len(boxes), device="cpu"), list[int]()
    while len(waiting) and len(kept) < most:
        best, waiting = int(waiting[0]), waiting[1:]
        kept.append(best)
        (places,) = (groups.index_select(0, waiting) == groups[best]).nonzero(as_tuple=True)
        rivals = waiting[places]
        sides = high.index_select(0, rivals).minimum(high[best]) - low.index_select(0, rivals).maximum(
            low[best]
        )
        shared = torch.mul(*sides.clamp(min=0).unbind(1))
        iou = shared / (areas[best] + areas[rivals] - shared)
        beaten = places[iou.double() > threshold]
        if len(beaten):
            waiting = waiting[torch.ones_like(waiting, dtype=torch.bool).index_fill_(0, beaten, False)]
    return torch.tensor(kept, dtype=torch.int64, device=device)


def widened(x: Tensor) -> Tensor:
    return x.detach() if x.dtype == torch.float64 else x.detach().float()
