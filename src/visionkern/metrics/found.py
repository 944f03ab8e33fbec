"""Pairs each sample with its result, checked and in the form that the metrics use."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..data.dataset import Dataset, Sample
from ..data.result import Result
from .overlap import Floats, Phrase, as_boxes

_GIVEN_BY = {"boxes": "detect", "labels": "detect", "masks": "segment", "spans": "ground", "text": "ocr"}


@dataclass(frozen=True)
class Found:
    """A result's instances, by falling score. Only the fields that were asked for are filled."""

    scores: Floats
    boxes: Floats
    labels: list[str]
    masks: list[dict[str, Any]]
    spans: list[Phrase]
    text: str


def paired(dataset: Dataset, results: Iterable[Result], *needed: str) -> Iterator[tuple[Sample, Found]]:
    """A result with an `error` has found nothing."""
    stream, count = iter(results), 0
    for sample, result in zip(dataset.samples, stream, strict=False):
        try:
            found = _found(sample, result, needed)
        except ValueError as error:
            raise ValueError(f"the result of image {sample.id} {error}") from None
        count += 1
        yield sample, found
    if (count := count + sum(1 for _ in stream)) != len(dataset.samples):
        raise ValueError(f"there are {len(dataset.samples)} samples but {count} results; give one for each")


def _found(sample: Sample, result: Result, needed: tuple[str, ...]) -> Found:
    if result.error is not None:
        return Found(np.zeros(0), np.zeros((0, 4)), [], [], [], "")
    for size in result.size, None if result.masks is None else result.masks.size:
        if size is not None and tuple(size) != sample.size:
            raise ValueError(f"is of an image of {tuple(size)}, but the annotations are of {sample.size}")
    columns = {name: getattr(result, name) for name in needed if name != "text"}
    if result.scores is not None and columns:
        columns["scores"] = result.scores
    lengths = {name: len(column) for name, column in columns.items() if column is not None}
    nothing = result.boxes is not None and not len(result.boxes)  # which needs no labels, masks or spans
    for name in needed:
        if getattr(result, name) is None and (name == "text" or not nothing):
            raise ValueError(f"has no {name}, which this metric needs; the task {_GIVEN_BY[name]} gives them")
    if len(set(lengths.values())) > 1:
        raise ValueError(f"has {', '.join(f'{n} {name}' for name, n in lengths.items())}; they must pair up")
    count = max(lengths.values(), default=0)
    # Without scores, the order given is the ranking.
    scores = np.array(columns["scores"].tolist(), dtype=np.float64) if "scores" in columns else np.ones(count)
    boxes = as_boxes(columns["boxes"].tolist() if "boxes" in lengths else np.zeros((count, 4)))
    if scores.ndim != 1 or not (np.isfinite(scores).all() and np.isfinite(boxes).all()):
        raise ValueError("has a score or a box that is not a finite number")
    order = np.argsort(-scores, kind="stable")
    if "labels" in lengths:
        columns["labels"] = result.class_names()
    if "masks" in lengths:
        columns["masks"] = columns["masks"].rle()
    ranked = ([columns[x][i] for i in order] if x in lengths else [] for x in ("labels", "masks", "spans"))
    labels, masks, spans = ranked
    return Found(scores[order], boxes[order], labels, masks, spans, result.text or "")
