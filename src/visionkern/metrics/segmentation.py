"""PBench and SA-Co: the F1 of the masks that answer a phrase, and whether any should."""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from ..data.coco import mask_of
from ..data.dataset import Dataset
from ..data.result import Result
from . import needs
from .found import paired
from .overlap import Floats, mask_iou

_THRESHOLDS = np.arange(50, 100, 5) / 100


@dataclass(frozen=True)
class _Tally:
    subset: str | None
    found: int
    targets: int
    hits: Floats  # at each threshold

    def f1(self) -> Floats:
        return 2 * self.hits / (self.found + self.targets)


def pbench(dataset: Dataset, results: Iterable[Result]) -> dict[str, float]:
    """The mean F1 of the samples that have a target, over IoU 0.5 to 0.95; the subset "dense" at 0.5 only."""
    tallies, scores = _tallies(dataset, results), defaultdict(list)
    for tally in (tally for tally in tallies if tally.targets):
        f1 = tally.f1()[0] if tally.subset == "dense" else tally.f1().mean()
        scores["macro_F1"].append(f1)
        if tally.subset is not None:
            scores[f"macro_F1/{tally.subset}"].append(f1)
    return {name: float(np.mean(its)) for name, its in sorted(scores.items())} | _presence(tallies)


def saco(dataset: Dataset, results: Iterable[Result]) -> dict[str, float]:
    """SA-Co's figures. Its macro-F1 skips samples in which nothing was found, which MCC counts."""
    tallies = _tallies(dataset, results)
    positive = [tally for tally in tallies if tally.targets]
    micro = 2 * sum(t.hits.mean() for t in positive) / sum(t.found + t.targets for t in positive)
    macro = np.mean([tally.f1().mean() for tally in positive if tally.found] or [0])
    figures = {"macro_F1": float(macro), "micro_F1": float(micro)} | _presence(tallies)
    return figures | ({"cgF1": figures["MCC"] * figures["micro_F1"]} if "MCC" in figures else {})


def matthews_correlation(said: ArrayLike, truths: ArrayLike) -> float:
    """From -1 to 1, of two lists of yes and no. It is 0 if either never changes."""
    ours, theirs = np.asarray(said, dtype=bool), np.asarray(truths, dtype=bool)
    if ours.ndim != 1 or ours.shape != theirs.shape:
        raise ValueError(f"said and truths must both be [n], not {list(ours.shape)} and {list(theirs.shape)}")
    tn, fn, fp, tp = np.bincount(2 * ours + theirs, minlength=4).tolist()
    return (tp * tn - fp * fn) / (math.sqrt((tp + fp) * (tp + fn) * (tn + fp) * (tn + fn)) or 1)


def _presence(tallies: list[_Tally]) -> dict[str, float]:
    if all(tally.targets for tally in tallies):
        return {}  # with no negatives, 0 would say nothing of the model
    return {"MCC": matthews_correlation([t.found for t in tallies], [t.targets for t in tallies])}


def _tallies(dataset: Dataset, results: Iterable[Result]) -> list[_Tally]:
    linear_sum_assignment = needs.assignment()
    needs.captions(dataset)
    needs.masks(dataset)
    tallies = []
    for sample, found in paired(dataset, results, "masks"):
        if not sample.exhaustive:
            continue
        truths = [mask_of(truth.segmentation, sample.size) for truth in needs.targets(sample)]
        overlaps = mask_iou(found.masks, truths)
        matched = overlaps[linear_sum_assignment(overlaps, maximize=True)]  # once, for all the thresholds
        hits = (matched[:, None] >= _THRESHOLDS).sum(0, dtype=np.float64)
        tallies.append(_Tally(sample.subset, len(found.masks), len(truths), hits))
    if not any(tally.targets for tally in tallies):
        raise ValueError(f"{dataset.source} has no mask to find, but for crowds and images labelled in part")
    return tallies
