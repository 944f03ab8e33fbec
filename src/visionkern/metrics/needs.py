"""The annotations and packages that each metric needs, so that a lack is named before a model runs."""

from collections.abc import Callable
from typing import Any

from ..data.dataset import DETECTION, Dataset, Instance, Sample, expect_only, folded
from ..data.fields import Problems
from ..extras import needs_extra


def targets(sample: Sample) -> list[Instance]:
    return [instance for instance in sample.instances if not instance.crowd]


def classes(dataset: Dataset) -> None:
    expect_only(DETECTION, dataset)
    if any(instance.spans for sample in dataset.samples for instance in sample.instances):
        raise ValueError(
            f"{dataset.source} labels only what its captions name, so classes cannot be scored on it; "
            "use the metric cmap, recall or referring"
        )
    used = {instance.class_id for sample in dataset.samples for instance in targets(sample)}
    if None in used or not used:
        raise ValueError(f"{dataset.source} needs categories, and annotations that each have a category_id")
    problems = Problems(dataset.source)
    first: dict[str, int] = {}
    for category in (category for i, category in enumerate(dataset.categories) if i in used):
        with problems.of(f"category {category.id}"):
            if (other := first.setdefault(folded(category.phrase), category.id)) != category.id:
                raise ValueError(f"category {other} is {category.phrase!r} too; give each its own 'phrase'")
    problems.raise_any()


def masks(dataset: Dataset) -> None:
    problems = Problems(dataset.source)
    for sample in dataset.samples:
        with problems.of(f"image {sample.id}"):
            if bare := sum(instance.segmentation is None for instance in sample.instances):
                raise ValueError(f"{bare} of its annotations have no segmentation; give polygons or RLE")
    if len(problems.found) == sum(bool(sample.instances) for sample in dataset.samples):
        raise ValueError(f"{dataset.source} has no segmentation, so masks cannot be scored on it; boxes can")
    problems.raise_any()


def federated(dataset: Dataset) -> None:
    if bare := [sample for sample in dataset.samples if sample.absent is None]:
        raise ValueError(
            f"{dataset.source}: image {bare[0].id} has no neg_category_ids, which LVIS gives every image; "
            "for a file that labels every class everywhere, use the metric box or mask"
        )


def captions(dataset: Dataset) -> None:
    if bare := [sample for sample in dataset.samples if sample.caption is None]:
        raise ValueError(
            f"{dataset.source}: image {bare[0].id} has no caption; this metric needs one on each image, "
            "as in MDETR's JSON"
        )


def phrases(dataset: Dataset) -> None:
    captions(dataset)
    if not any(instance.spans for sample in dataset.samples for instance in targets(sample)):
        raise ValueError(f"{dataset.source}: no box has a phrase; give annotations their tokens_positive")


def one_target(dataset: Dataset) -> None:
    captions(dataset)
    if odd := [sample for sample in dataset.samples if len(targets(sample)) != 1]:
        raise ValueError(
            f"{dataset.source}: image {odd[0].id} has {len(targets(odd[0]))} boxes, but a referring "
            "expression has one; use the metric cmap or recall"
        )


def true_text(sample: Sample) -> str:
    if sample.model_labelled and not sample.instances:  # `label` writes text without boxes as a caption
        return (sample.caption or "").strip()
    return "\n".join(text for each in sample.instances if (text := (each.text or "").strip()))


def texts(dataset: Dataset) -> None:
    expect_only("<OCR>", dataset)
    if not any(true_text(sample) for sample in dataset.samples):
        raise ValueError(f"{dataset.source} has no text to compare with; give annotations a 'text'")


def assignment() -> Callable[..., Any]:
    with needs_extra("eval", "matching instances"):
        from scipy.optimize import linear_sum_assignment
    return linear_sum_assignment


def edit_distance() -> Callable[..., int]:
    with needs_extra("eval", "an error rate"):
        from rapidfuzz.distance import Levenshtein
    return Levenshtein.distance
