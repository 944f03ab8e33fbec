"""Greedy NMS for exported programs: fixed shapes, and one loop that tracers keep as a loop.

The results are those of `box_nms` and `instance_masks`. A step keeps one box of each image, in linear memory.
"""

import math

import torch
from torch import Tensor

from .box_nms import widened
from .capture import exporting
from .instance_masks import unpacked


def batched_nms(
    boxes: Tensor, scores: Tensor, idxs: Tensor | None, iou_threshold: float
) -> tuple[Tensor, Tensor]:
    """The count, and the indices padded with -1."""
    order = ranked(scores)
    groups = torch.zeros_like(order) if idxs is None else idxs[order]
    kept = _greedy(widened(boxes)[order][None], groups[None], order[None] >= 0, iou_threshold, -1)[0]
    return kept.sum()[None], order.masked_fill(~kept, -1)[ranked(kept.float())]


def detection_nms(
    boxes: Tensor,
    scores: Tensor,
    class_ids: Tensor | None,
    score_threshold: float,
    iou_threshold: float,
    max_detections: int,
    max_candidates: int,
    multi_label: bool,
    class_agnostic: bool,
) -> tuple[Tensor, ...]:
    boxes, scores = widened(boxes), widened(scores)
    passing = scores > score_threshold
    if class_ids is not None:
        passing = passing & (class_ids[..., None] >= 0)
    scores = scores.masked_fill(~passing, -math.inf)
    if multi_label:
        order = ranked(scores.flatten(1))[:, :max_candidates]
        indices, labels = order // scores.shape[2], order % scores.shape[2]
    else:
        scores, labels = scores.max(2)
        indices = order = ranked(scores)[:, :max_candidates]
        labels = labels.gather(1, order)
    if class_ids is not None:
        labels = class_ids.long().gather(1, indices)
    boxes, scores = _rows(boxes, indices), scores.flatten(1).gather(1, order)
    groups = torch.zeros_like(labels) if class_agnostic else labels
    kept = _greedy(boxes, groups, scores > -math.inf, iou_threshold, max_detections)

    # Candidates that are never kept fill the results of an image with few boxes.
    boxes, scores, labels, indices, kept = (
        torch.cat([x, x.new_zeros((x.shape[0], max_detections, *x.shape[2:]))], 1)
        for x in (boxes, scores, labels, indices, kept.long())
    )
    places = ranked(kept.float())[:, :max_detections]
    spare = kept.gather(1, places) == 0
    return (
        _rows(boxes, places).masked_fill(spare[..., None], 0),
        scores.gather(1, places).masked_fill(spare, 0),
        labels.gather(1, places).masked_fill(spare, -1),
        indices.gather(1, places).masked_fill(spare, -1),
        kept.sum(1),
    )


def unsuppressed(masks: Tensor, order: Tensor, iou_threshold: float) -> Tensor:
    pixels = unpacked(masks[order]).double()
    areas, shared = pixels.sum(1), pixels @ pixels.transpose(0, 1)
    iou = shared / (areas[:, None] + areas - shared).clamp(min=1)
    return _greedy(iou[None], None, order[None] >= 0, iou_threshold, -1)[0]


def ranked(scores: Tensor) -> Tensor:
    """The order of falling scores along the last axis, with NaN first and ties to the lower index."""
    if not exporting():
        return scores.argsort(dim=-1, descending=True, stable=True)
    # ONNX gives NaN no place, and its exporters have no stable sort. So a second sort puts ties in order.
    scores = scores.double()
    finite = scores.minimum(scores.new_full((), torch.finfo(torch.float64).max))
    values, order = finite.masked_fill(scores != scores, math.inf).sort(dim=-1, descending=True)
    levels = (values != torch.cat([values[..., :1], values[..., :-1]], -1)).long().cumsum(-1)
    return order.gather(-1, (levels * order.shape[-1] + order).sort(dim=-1)[1])


def _rows(x: Tensor, places: Tensor) -> Tensor:
    return x.gather(1, places[..., None].expand(-1, -1, x.shape[2]))


def _greedy(rows: Tensor, groups: Tensor | None, alive: Tensor, threshold: float, most: int) -> Tensor:
    """Which of the ranked candidates [batch, n] are kept, up to `most` of each image, unless that is -1.

    `rows` holds their boxes, or without `groups`, the IoU of each pair.
    """
    limit, step = rows.new_full((), threshold, dtype=torch.float64), rows.new_zeros((), dtype=torch.int64)
    if torch.jit.is_tracing():  # type: ignore[attr-defined]
        return torch.jit.script(_loop)(step, alive, rows, groups, limit, most)
    return torch.while_loop(
        lambda step, alive, kept: _goes_on(step, alive, most),
        lambda step, alive, kept: _step(step, alive, kept, rows, groups, limit),
        (step, alive, torch.zeros_like(alive)),
    )[2]


def _loop(
    step: Tensor, alive: Tensor, rows: Tensor, groups: Tensor | None, limit: Tensor, most: int
) -> Tensor:
    kept = torch.zeros_like(alive)
    while bool(_goes_on(step, alive, most)):
        step, alive, kept = _step(step, alive, kept, rows, groups, limit)
    return kept


def _goes_on(step: Tensor, alive: Tensor, most: int) -> Tensor:
    return (alive.long().sum() > 0) & (step != most)


def _step(
    step: Tensor, alive: Tensor, kept: Tensor, rows: Tensor, groups: Tensor | None, limit: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    best = alive.float().argmax(1, keepdim=True)
    chosen, row = alive & (alive.long().cumsum(1) == 1), _rows(rows, best)
    if groups is None:
        beaten = row[:, 0] > limit
    else:
        sides = torch.minimum(rows[:, :, 2:], row[:, :, 2:]) - torch.maximum(rows[:, :, :2], row[:, :, :2])
        shared = sides[:, :, 0].clamp(min=0) * sides[:, :, 1].clamp(min=0)
        iou = shared / (_areas(row) + _areas(rows) - shared)
        beaten = (iou.double() > limit) & (groups == groups.gather(1, best))
    return step + 1, alive & ~(beaten | chosen), kept | chosen


def _areas(boxes: Tensor) -> Tensor:
    return (boxes[:, :, 2] - boxes[:, :, 0]) * (boxes[:, :, 3] - boxes[:, :, 1])
