"""COCO's mAP and LVIS's Fixed AP. pycocotools does the matching and the curves."""

import contextlib
import io
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Any

import numpy as np

from ..data.coco import mask_of
from ..data.dataset import Dataset, Sample, folded
from ..data.result import Result
from . import needs
from .found import Found, paired
from .overlap import Floats, with_sizes

_ALL, _AT_50, _AT_75 = 0, 0, 5  # into pycocotools' areas and IoU thresholds
_AREAS = {"small": 1, "medium": 2, "large": 3}
_FREQUENCIES = {"r": "rare", "c": "common", "f": "frequent"}
_COCO_LIMITS = [1, 10, 100]  # detections of a class in an image

Row = dict[str, Any]


def box_map(dataset: Dataset, results: Iterable[Result]) -> dict[str, float]:
    """COCO's figures, and each class's. A label is a category's phrase or name."""
    return _figures(dataset, results, "boxes", None)


def mask_map(dataset: Dataset, results: Iterable[Result]) -> dict[str, float]:
    """As `box_map`, by the overlap of masks."""
    return _figures(dataset, results, "masks", None)


def lvis_ap(
    dataset: Dataset, results: Iterable[Result], *, masks: bool = False, per_class: int = 10_000
) -> dict[str, float]:
    """Fixed AP: each class keeps its `per_class` highest scores of the whole set, and no image is capped.

    A class is scored only on images known to have it or not to. Where not all of its instances are
    labelled, an unmatched detection is no mistake.
    """
    needs.federated(dataset)
    if per_class < 1:
        raise ValueError(f"per_class must be 1 or more, not {per_class}")
    return _figures(dataset, results, "masks" if masks else "boxes", per_class)


def _figures(dataset: Dataset, results: Iterable[Result], shape: str, fixed: int | None) -> dict[str, float]:
    needs.classes(dataset)
    if shape == "masks":
        needs.masks(dataset)
    # pycocotools breaks ties of score by image id.
    pairs = sorted(paired(dataset, results, shape, "labels"), key=lambda p: (type(p[0].id) is str, p[0].id))
    samples, found = [sample for sample, _ in pairs], [each for _, each in pairs]
    truths = _truths(samples, shape)
    classes = _classes(dataset, found, set(truths))
    scores = np.concatenate([each.scores for each in found])
    images = np.repeat(np.arange(len(found)), [len(each.scores) for each in found])
    boxes = with_sizes(np.concatenate([each.boxes for each in found]))
    masks = [mask for each in found for mask in each.masks]

    limits = [fixed] if fixed else _COCO_LIMITS
    most = max(Counter((i, x.class_id) for i, s in enumerate(samples) for x in needs.targets(s)).values())
    if not fixed and most > limits[-1]:  # under COCO's limit, not even the labels themselves would score 1
        limits = [*limits, max(len(scores), most)]

    # One class at a time, on the images that bear on it: LVIS's whole grid has 24 million cells.
    curves = {}
    for class_id, rows in sorted(truths.items()):
        chosen = np.flatnonzero(classes == class_id)
        lenient = set()
        if fixed:
            chosen = chosen[np.argsort(-scores[chosen], kind="stable")[:fixed]]
            present = {row["image_id"] for row in rows}
            known = [i for i, s in enumerate(samples) if i in present or class_id in (s.absent or ())]
            chosen = chosen[np.isin(images[chosen], known)]
            lenient = {i for i in known if class_id in samples[i].incomplete}
        detections = [
            _row(int(images[i]), boxes[i].tolist(), masks[i] if masks else None) | {"score": scores[i]}
            for i in chosen
        ]
        curves[class_id] = _curves(rows, detections, shape, limits, lenient)
    return _summary(dataset, curves, bool(fixed))


def _row(image: int, bbox: list[float], mask: Row | None) -> Row:
    from pycocotools import mask as coco

    area = bbox[2] * bbox[3] if mask is None else float(coco.area([mask])[0])
    return {"image_id": image, "category_id": 0, "bbox": bbox, "segmentation": mask, "area": area}


def _truths(samples: list[Sample], shape: str) -> dict[int, list[Row]]:
    rows = defaultdict(list)
    for image, sample in enumerate(samples):
        boxes = with_sizes([instance.box for instance in sample.instances]).tolist()
        for instance, bbox in zip(sample.instances, boxes, strict=True):
            row = _row(image, bbox, mask_of(instance.segmentation, sample.size) if shape == "masks" else None)
            row["iscrowd"] = int(instance.crowd)
            if instance.area is not None:
                row["area"] = instance.area
            if instance.class_id is not None:
                rows[instance.class_id].append(row)
    return rows


def _classes(dataset: Dataset, found: list[Found], used: set[int]) -> Any:
    """Each detection's class, or -1. Labels are compared, as every model numbers classes its own way."""
    # Some tools export an unused category with the name of a used one, which must not hide it.
    categories = sorted(enumerate(dataset.categories), key=lambda item: item[0] in used)
    known = {folded(c.name): i for i, c in categories}
    known |= {folded(c.phrase): i for i, c in categories}
    counts = Counter(label for each in found for label in each.labels)
    class_of = {label: known.get(folded(label), -1) for label in counts}
    if unknown := [label for label, _ in counts.most_common() if class_of[label] < 0]:
        names = ", ".join(map(repr, unknown[:5])) + (", ..." if len(unknown) > 5 else "")
        if len(unknown) == len(counts):
            example = dataset.categories[0].phrase
            raise ValueError(f"no label of the results ({names}) is a category, such as {example!r}")
        warnings.warn(f"labels that are no category are not scored: {names}", stacklevel=4)
    return np.array([class_of[label] for each in found for label in each.labels], dtype=np.int32)


def _curves(
    truths: list[Row], detections: list[Row], shape: str, limits: list[int], lenient: set[int]
) -> tuple[Floats, Floats]:
    """One class's AP [IoU, area] and recall [IoU, limit], negative where it has no such instance."""
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    # A mask in RLE has its own size.
    images = [{"id": i, "width": 0, "height": 0} for i in {row["image_id"] for row in truths + detections}]

    def indexed(rows: list[Row]) -> Any:
        index = COCO()
        numbered = [row | {"id": id_} for id_, row in enumerate(rows, 1)]  # 0 would mean unmatched
        index.dataset = {"images": images, "categories": [{"id": 0}], "annotations": numbered}
        index.createIndex()
        return index

    with contextlib.redirect_stdout(io.StringIO()):
        evaluation = COCOeval(indexed(truths), indexed(detections), "segm" if shape == "masks" else "bbox")
        evaluation.params.maxDets = list(limits)
        evaluation.evaluate()
        for image in evaluation.evalImgs:
            if image and image["image_id"] in lenient:
                image["dtIgnore"] |= image["dtMatches"] == 0
        evaluation.accumulate()
    return evaluation.eval["precision"][:, :, 0, :, -1].mean(1), evaluation.eval["recall"][:, 0, _ALL]


def _summary(dataset: Dataset, curves: dict[int, tuple[Floats, Floats]], fixed: bool) -> dict[str, float]:
    categories = [dataset.categories[class_id] for class_id in curves]
    precision, recall = (np.stack(each) for each in zip(*curves.values(), strict=True))
    overall = precision[:, :, _ALL]
    parts = {"mAP": overall, "mAP50": overall[:, _AT_50], "mAP75": overall[:, _AT_75]}
    parts |= {f"mAP_{name}": precision[:, :, area] for name, area in _AREAS.items()}
    if fixed:
        for letter, name in _FREQUENCIES.items():
            parts[f"mAP_{name}"] = overall[[category.frequency == letter for category in categories]]
    else:
        names = [*(f"AR{limit}" for limit in _COCO_LIMITS), "AR"]
        parts |= {name: recall[:, :, i] for i, name in enumerate(names[: recall.shape[2]])}
    for category, its in zip(categories, overall, strict=True):
        parts |= {f"AP/{category.phrase}": its, f"AP50/{category.phrase}": its[_AT_50 : _AT_50 + 1]}
    return {name: float(part[part >= 0].mean()) for name, part in parts.items() if (part >= 0).any()}
