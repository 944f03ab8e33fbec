"""The F1 of what a model reports, for models that decide and do not rank."""

from collections import Counter
from collections.abc import Iterable

import numpy as np

from ..data.coco import mask_of
from ..data.dataset import Dataset, folded
from ..data.result import Result
from . import needs
from .found import paired
from .overlap import Floats, box_iou, mask_iou


def f1(dataset: Dataset, results: Iterable[Result], masks: bool = False) -> dict[str, float]:
    """Over all instances, matched one to one within a class at IoU 0.5. What lies on a crowd is not counted.

    `absent_found` is the share of the classes that an image lacks for which something was reported.
    """
    needs.classes(dataset)
    if masks:
        needs.masks(dataset)
    names, sums = [folded(category.phrase) for category in dataset.categories], Counter[str]()
    phrases = {folded(category.name): name for category, name in zip(dataset.categories, names, strict=True)}
    phrases |= {name: name for name in names}
    for sample, found in paired(dataset, results, "boxes", "labels", *["masks"] * masks):
        labels = [phrases.get(folded(label)) for label in found.labels]
        named = [(names[each.class_id or 0], each) for each in sample.instances]
        present = {name for name, _ in named}
        absent = set(names if sample.absent is None else [names[i] for i in sample.absent]) - present
        sums.update(absent=len(absent), absent_found=len(absent.intersection(labels)))
        sums.update(found=sum(label in absent or label is None for label in labels))
        for name in present:
            ours = [i for i, label in enumerate(labels) if label == name]
            truths, crowds = ([x for n, x in named if n == name and x.crowd == c] for c in (False, True))
            hits = _matched(box_iou(found.boxes[ours], [each.box for each in truths]))
            on_crowds = box_iou(found.boxes[ours], [each.box for each in crowds], [True] * len(crowds)) >= 0.5
            spared = sum(row not in hits for row in np.flatnonzero(on_crowds.any(1)))
            sums.update(found=len(ours) - spared, truths=len(truths), hits=len(hits))
            if masks:
                true = [mask_of(each.segmentation, sample.size) for each in truths]
                sums["mask_hits"] += len(_matched(mask_iou([found.masks[i] for i in ours], true)))
    both = sums["found"] + sums["truths"]
    figures = {"F1": 2 * sums["hits"] / both} | ({"mask_F1": 2 * sums["mask_hits"] / both} if masks else {})
    figures |= {"precision": sums["hits"] / max(sums["found"], 1), "recall": sums["hits"] / sums["truths"]}
    return figures | ({"absent_found": sums["absent_found"] / sums["absent"]} if sums["absent"] else {})


def _matched(overlaps: Floats) -> set[int]:
    """The rows of a largest matching."""
    rows, columns = needs.assignment()(overlaps >= 0.5, maximize=True)
    return set(rows[overlaps[rows, columns] >= 0.5].tolist())
