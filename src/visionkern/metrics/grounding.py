"""CMAP, Recall@k and referring accuracy: boxes that answer the words of a caption."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import ArrayLike

from ..data.dataset import Dataset, Sample
from ..data.result import Result
from . import needs
from .found import Found, paired
from .overlap import Floats, as_boxes, box_iou, dual_iou, phrase_iou, tokens_of

_HIT = 0.5 - 1e-9  # a root times a ratio can round to just under a half


def average_precision(scores: ArrayLike, hits: ArrayLike, targets: int) -> float:
    """COCO's: the best precision at each of 101 recalls or beyond, averaged. Ties keep their order."""
    ranks, right = np.asarray(scores, dtype=np.float64), np.asarray(hits, dtype=bool)
    if ranks.ndim != 1 or ranks.shape != right.shape:
        raise ValueError(f"scores and hits must both be [n], not {list(ranks.shape)} and {list(right.shape)}")
    if targets < max(1, right.sum()):
        raise ValueError(f"targets must be at least 1 and at least the {right.sum()} hits, not {targets}")
    so_far = np.cumsum(right[np.argsort(-ranks, kind="stable")])
    precision = np.maximum.accumulate((so_far / np.arange(1, len(so_far) + 1))[::-1])[::-1]
    reached = np.searchsorted(so_far * 100, np.arange(101) * targets)  # whole numbers, so none rounds
    return float(np.append(precision, 0)[reached].mean())


def cmap(dataset: Dataset, results: Iterable[Result]) -> dict[str, float]:
    """The AP of all (box, phrase) pairs as one class. A hit has a dual IoU of 0.5 or more."""
    needs.phrases(dataset)
    scores, hits, targets = [], [], 0
    for sample, found in paired(dataset, results, "boxes", "spans"):
        truths = [instance for instance in sample.instances if instance.spans]
        crowd = np.array([truth.crowd for truth in truths], dtype=bool)
        overlaps = dual_iou(
            box_iou(found.boxes, [truth.box for truth in truths], crowd.tolist()),
            phrase_iou(sample.caption or "", found.spans, [truth.spans for truth in truths]),
        )
        free = ~crowd
        targets += int(free.sum())
        for score, row in zip(found.scores, overlaps, strict=True):
            if hit := bool((row[free] >= _HIT).any()):
                free[np.argmax(row * free)] = False
            elif (row[crowd] >= _HIT).any():
                continue  # as in COCO, part of a crowd is neither right nor wrong
            scores.append(score)
            hits.append(hit)
    return {"CMAP50": average_precision(scores, hits, targets)}


def recall_at_k(
    dataset: Dataset, results: Iterable[Result], *, ks: Sequence[int] = (1, 5, 10)
) -> dict[str, float]:
    """The share of phrases that have a box of IoU 0.5 among the top k that share a token with them.

    "any" (ANY-BOX) takes any of a phrase's boxes, and "merged" (MERGED-BOXES) the box around them all.
    """
    needs.phrases(dataset)
    if not ks or min(ks) < 1:
        raise ValueError(f"ks must be ranks of 1 or more, not {ks}")
    ranks: dict[str, list[float]] = {"any": [], "merged": []}
    for sample, found in paired(dataset, results, "boxes", "spans"):
        for candidates, boxes in _phrases(sample, found):
            around = np.hstack([boxes[:, :2].min(0), boxes[:, 2:].max(0)])[None]
            for protocol, wanted in ("any", boxes), ("merged", around):
                good = (box_iou(candidates, wanted) >= _HIT).any(1)
                ranks[protocol].append(float(good.argmax() + 1) if good.any() else np.inf)
    if not ranks["any"]:
        raise ValueError(f"{dataset.source}: no phrase of tokens_positive_eval has a box")
    return {f"R@{k}/{name}": float(np.mean(np.array(its) <= k)) for name, its in ranks.items() for k in ks}


def referring_accuracy(dataset: Dataset, results: Iterable[Result]) -> dict[str, float]:
    """The share of expressions whose top box has an IoU of 0.5 with the target; also for each subset."""
    needs.one_target(dataset)
    hits = defaultdict(list)
    for sample, found in paired(dataset, results, "boxes"):
        hit = (box_iou(found.boxes[:1], [needs.targets(sample)[0].box]) >= _HIT).any()
        hits["accuracy"].append(hit)
        if sample.subset is not None:
            hits[f"accuracy/{sample.subset}"].append(hit)
    return {name: float(np.mean(its)) for name, its in sorted(hits.items())}


def _phrases(sample: Sample, found: Found) -> Iterable[tuple[Floats, Floats]]:
    """The found boxes and the true ones of each phrase that has any of the latter."""
    caption, truths = sample.caption or "", [truth for truth in needs.targets(sample) if truth.spans]
    phrases = sample.phrases or tuple(dict.fromkeys(truth.spans for truth in truths))
    asked, theirs = tokens_of(caption, phrases), tokens_of(caption, [truth.spans for truth in truths])
    touching = asked @ tokens_of(caption, found.spans).T > 0
    boxes = as_boxes([truth.box for truth in truths])
    for phrase, tokens, candidates in zip(phrases, asked, touching, strict=True):
        # A phrase may lie inside another, whose boxes are not its own; and a box may have several phrases.
        owned = np.array([set(phrase) <= set(truth.spans) for truth in truths], dtype=bool)
        if (owned := owned if owned.any() else theirs @ tokens > 0).any():
            yield found.boxes[candidates], boxes[owned]
