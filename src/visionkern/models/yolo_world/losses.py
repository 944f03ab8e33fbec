"""YOLO-World's task-aligned assignment, and its region-text, CIoU and distribution focal losses."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ...nn.detection_head import Level
from ...reference.detection import boxes_from_bins
from .config import BINS, STRIDES

WEIGHTS = {"region_text": 0.5, "ciou": 7.5, "dfl": 1.5}

_CHOSEN = 10  # anchors for each truth
_EPS = 1e-7


class Truths(NamedTuple):
    boxes: Tensor  # [truths, 4]: x1, y1, x2, y2 in pixels
    texts: Tensor  # of each, in its image's vocabulary
    trust: Tensor  # λ_I: the weight of each one's box


class Assignment(NamedTuple):
    anchors: Tensor
    truths: Tensor
    quality: Tensor  # the soft target of each of those anchors


def complete_iou(a: Tensor, b: Tensor) -> Tensor:
    """Of corners, which broadcast."""
    (a_low, a_high), (b_low, b_high) = a.chunk(2, -1), b.chunk(2, -1)
    (a_width, a_height), (b_width, b_height) = (a_high - a_low).unbind(-1), (b_high - b_low).unbind(-1)
    a_height, b_height = a_height + _EPS, b_height + _EPS
    across, down = (a_high.minimum(b_high) - a_low.maximum(b_low)).clamp(min=0).unbind(-1)
    iou = across * down / (a_width * a_height + b_width * b_height - across * down + _EPS)
    diagonal = (a_high.maximum(b_high) - a_low.minimum(b_low)).square().sum(-1) + _EPS
    apart = (a_low + a_high - b_low - b_high).square().sum(-1) / 4
    skew = ((a_width / a_height).atan() - (b_width / b_height).atan()).square() * (4 / math.pi**2)
    return iou - apart / diagonal - skew * (skew / (1 + _EPS - iou + skew)).detach()


@torch.no_grad()
def assign(logits: Tensor, boxes: Tensor, centres: Tensor, truths: Truths) -> Assignment:
    """For one image's anchors, all in pixels."""
    low, high = truths.boxes[:, None].chunk(2, 2)
    # A short side may pass between the anchors, and so counts as two of the finest strides.
    growth = (STRIDES[0] - (high - low) / 2).clamp(min=0)
    inside = ((centres > low - growth) & (centres < high + growth)).all(2)
    owner, anchor = inside.nonzero().unbind(1)
    overlap = torch.zeros_like(inside, dtype=boxes.dtype)
    overlap[owner, anchor] = complete_iou(truths.boxes[owner], boxes[anchor]).clamp(min=0)
    alignment = logits[:, truths.texts].T.sigmoid().sqrt() * overlap**6
    best = alignment.topk(min(_CHOSEN, len(centres)), 1).indices
    chosen = torch.zeros_like(inside).scatter_(1, best, True) & inside
    anchors = chosen.any(0).nonzero()[:, 0]
    if not len(anchors):
        return Assignment(anchors, anchors, anchors.float())
    chosen = chosen[:, anchors]
    owners = torch.where(chosen.sum(0) > 1, overlap[:, anchors].argmax(0), chosen.int().argmax(0))

    def most(x: Tensor) -> Tensor:
        return x.new_zeros(len(inside)).scatter_reduce_(0, owners, x, "amax")[owners]

    aligned = alignment[owners, anchors]
    return Assignment(anchors, owners, aligned * most(overlap[owners, anchors]) / (most(aligned) + 1e-9))


def losses(levels: Sequence[Level], batch: Sequence[Truths]) -> dict[str, Tensor]:
    """Weighted, divided by the sum of the soft targets, and multiplied by the number of images."""
    logits = torch.cat([level.logits.flatten(1, 2) for level in levels], 1).float()
    bins = torch.cat([level.bins.flatten(1, 2) for level in levels], 1).float().unflatten(2, (4, BINS))
    boxes = torch.cat([boxes_from_bins(x.bins, stride) for x, stride in zip(levels, STRIDES, strict=True)], 1)
    centres, strides = _anchors(levels)
    parts = []
    for image, truths in enumerate(batch):
        anchors, owners, quality = assign(logits[image], boxes[image], centres, truths)
        parts.append((torch.full_like(anchors, image), anchors, quality, *(x[owners] for x in truths)))
    images, anchors, quality, true, texts, trust = map(torch.cat, zip(*parts, strict=True))

    wanted = torch.zeros_like(logits).index_put_((images, anchors, texts), quality)
    centre, stride = centres[anchors], strides[anchors]
    sides = (torch.cat([centre - true[:, :2], true[:, 2:] - centre], 1) / stride).clamp(0, BINS - 1.01)
    # The two bins around each side, each weighted by its nearness.
    shares = (1 - (torch.arange(BINS, device=sides.device) - sides[..., None]).abs()).clamp(min=0)
    overlap = complete_iou(boxes[images, anchors] / stride, true / stride)
    sums = {
        "region_text": F.binary_cross_entropy_with_logits(logits, wanted, reduction="sum"),
        "ciou": ((1 - overlap) * quality * trust).sum(),
        "dfl": -((shares * bins[images, anchors].log_softmax(2)).sum(2).mean(1) * quality * trust).sum(),
    }
    return {name: x * (WEIGHTS[name] * len(batch) / quality.sum().clamp(min=1)) for name, x in sums.items()}


def _anchors(levels: Sequence[Level]) -> tuple[Tensor, Tensor]:
    """Their centres [anchors, 2] in pixels, and their strides [anchors, 1]."""
    centres, strides = [], []
    for level, stride in zip(levels, STRIDES, strict=True):
        axes = (torch.arange(side, device=level.bins.device) + 0.5 for side in level.bins.shape[1:3])
        centres.append(torch.cartesian_prod(*axes).view(-1, 2).flip(1) * stride)
        strides.append(torch.full_like(centres[-1][:, :1], stride))
    return torch.cat(centres), torch.cat(strides)
