"""Which proposals become labels: suppression, agreement between models, and the image filter."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

import numpy as np
import torch

from .. import ops
from ..checks import expect_number
from ..metrics.overlap import box_iou
from .proposals import Proposal


@dataclass(frozen=True)
class Rules:
    threshold: float = 0.3
    iou_threshold: float = 0.5
    image_threshold: float = 0.3
    agreement_iou: float = 0.8
    agree: int = 1  # how many models must find a box
    relabel: bool = False

    def __post_init__(self) -> None:
        for name in "threshold", "iou_threshold", "image_threshold", "agreement_iou":
            expect_number(f"--{name.replace('_', '-')}", getattr(self, name), 0, 1)


def select(found: Sequence[Proposal], likeness: float, rules: Rules) -> tuple[list[Proposal], list[Proposal]]:
    """Those accepted, and those for review. An image that fails the filter has neither."""
    kept = _suppressed([each for each in found if each.score >= rules.threshold], rules.iou_threshold)
    if not kept or math.sqrt(likeness * fmean(each.likeness for each in kept)) <= rules.image_threshold:
        return [], []
    merged = [_merged(group) for group in _groups(kept, rules.agreement_iou)]
    accepted = [x for x in merged if len(x.models) >= rules.agree]
    return accepted, [x for x in merged if len(x.models) < rules.agree]


def _suppressed(found: list[Proposal], iou_threshold: float) -> list[Proposal]:
    """Within each phrase of each model, and by falling score."""
    ids: dict[object, int] = {}
    groups = torch.tensor([ids.setdefault((x.phrase, x.models), len(ids)) for x in found], dtype=torch.int64)
    boxes, scores = torch.tensor([x.box for x in found]).view(-1, 4), torch.tensor([x.score for x in found])
    return [found[i] for i in ops.batched_nms(boxes.float(), scores.float(), groups, iou_threshold).tolist()]


def _groups(found: list[Proposal], least: float) -> list[list[Proposal]]:
    """Each box joins the first group of its phrase whose boxes are of other models, and all overlap it."""
    overlaps, groups = box_iou([x.box for x in found], [x.box for x in found]), list[list[int]]()

    def fits(i: int, j: int) -> bool:
        a, b = found[i], found[j]
        return a.phrase == b.phrase and a.models != b.models and overlaps[i, j] > least

    for i in range(len(found)):
        if home := next((group for group in groups if all(fits(i, j) for j in group)), None):
            home.append(i)
        else:
            groups.append([i])
    return [[found[i] for i in group] for group in groups]


def _merged(group: list[Proposal]) -> Proposal:
    box = np.average([x.box for x in group], 0, [x.score + 1e-9 for x in group]).tolist()
    models = tuple(sorted(number for x in group for number in x.models))
    score, likeness = fmean(x.score for x in group), fmean(x.likeness for x in group)
    return Proposal(group[0].phrase, tuple(box), score, models, likeness)
