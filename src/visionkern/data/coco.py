"""COCO JSON, with what LVIS, MDETR and SA-Co add to it."""

import warnings
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import torch

from . import fields
from .dataset import Category, Dataset, Instance, Sample
from .exports import as_meant, parent_class
from .fields import Problems, required
from .folders import NamedImages
from .images import shown_size
from .rle import Masks
from .splits import SplitError, spelled

T = TypeVar("T")
Id = int | str


def read_coco(path: Path, images: NamedImages, split: str | None, literal: bool) -> Dataset:
    problems, text = Problems(path), fields.read_text(path)
    with problems.of("the file"):
        content = fields.parse_json(text)
        records = lists_of(content)
    problems.raise_any()

    categories = by_id(records["categories"], "category", problems, category_of)
    parent = None if problems.found else parent_class(records["categories"], records["annotations"])
    if parent is not None and literal:
        _warn_literal(path)
    elif parent is not None:
        del categories[parent]
    class_ids = {id_: index for index, id_ in enumerate(categories)}
    samples = by_id(records["images"], "image", problems, lambda r, id_: _sample(r, id_, images, class_ids))
    instances: dict[Id, list[Instance]] = {id_: [] for id_ in samples}
    captions: dict[Id, list[Sample]] = {id_: [] for id_ in samples}  # of COCO's caption files

    saco = any(isinstance(record, dict) and "text_input" in record for record in records["images"])

    def add(record: dict[str, Any], id_: Id) -> None:
        image_id = fields.identifier(required(record, "image_id"), "image_id")
        if image_id not in samples:
            raise ValueError(f"its image_id {image_id!r} is not the id of any of the {len(samples)} images")
        sample = samples[image_id]  # if it is bad, it has been named already
        if sample and is_caption(record):
            if (caption := fields.string(record["caption"], "caption")).strip():  # a blank page has no text
                captions[image_id].append(replace(sample, id=id_, caption=caption))
        elif sample:
            # SA-Co's boxes and areas are fractions of the image, so they are taken from the mask.
            if saco and record.get("segmentation"):
                record = record | {"bbox": None, "area": None}
            if (meant := as_meant(record)) != record and literal:
                _warn_literal(path)
            instances[image_id].append(_instance(record if literal else meant, sample, class_ids))

    by_id(records["annotations"], "annotation", problems, add)
    problems.raise_any()
    kept = [replace(sample, instances=tuple(instances[id_])) for id_, sample in samples.items() if sample]
    if split is not None:
        splits = [str(record.get("split") or "").strip() for record in records["images"]]
        if (wanted := spelled(split, splits)) is None:
            known = ", ".join(sorted(set(splits) - {""})) or "no 'split' field, so give that file, unsplit"
            raise SplitError(f"{path}: no image is of the split {split!r}; they have {known}")
        kept = [sample for sample, its in zip(kept, splits, strict=True) if its == wanted]
    if any(captions.values()) and not any(instances.values()):
        kept = [each for sample in kept for each in captions[sample.id]]
    return Dataset(str(path), tuple(kept), tuple(filter(None, categories.values())), parent)


def lists_of(content: Any) -> dict[str, list[Any]]:
    lists = {name: fields.listed(required(content, name), name) for name in ("images", "annotations")}
    return lists | {"categories": fields.listed(content.get("categories") or [], "categories")}


def is_caption(annotation: dict[str, Any]) -> bool:
    return "caption" in annotation and not (annotation.get("bbox") or annotation.get("segmentation"))


def file_name_of(image: dict[str, Any]) -> str:
    # LVIS names its images by URL alone.
    written = image.get("file_name") or image.get("coco_url") or required(image, "file_name")
    fields.name(written, "file_name")
    return str(written)


def mask_of(segmentation: Any, size: tuple[int, int]) -> dict[str, Any]:
    """The compressed RLE of what `fields.segmentation` has checked."""
    from pycocotools import mask as coco

    if not isinstance(segmentation, dict):
        rings = [torch.tensor(ring, dtype=torch.float64).view(len(ring) // 2, 2) for ring in segmentation]
        return Masks.from_polygons([rings], size).rle()[0]
    if isinstance(segmentation["counts"], str):
        return segmentation
    return segmentation | {"counts": coco.frPyObjects([segmentation], size[1], size[0])[0]["counts"].decode()}


def bbox_of(record: dict[str, Any], segmentation: Any, size: tuple[int, int]) -> Any:
    """The record's own, or else its mask's."""
    if record.get("bbox") or segmentation is None:
        return required(record, "bbox")
    from pycocotools import mask as coco

    return coco.toBbox([mask_of(segmentation, size)])[0].tolist()


def class_of(value: Any, class_ids: dict[Id, int], what: str = "category_id") -> int:
    if (id_ := fields.identifier(value, what)) not in class_ids:
        known = ", ".join(map(str, list(class_ids)[:10])) + (", ..." if len(class_ids) > 10 else "")
        raise ValueError(f"its {what} {id_!r} is not among the categories ({known or 'there are none'})")
    return class_ids[id_]


def by_id(
    records: list[Any], kind: str, problems: Problems, read: Callable[[dict[str, Any], Id], T]
) -> dict[Id, T | None]:
    """A bad record keeps its id, so that those that point to it are not blamed."""
    found: dict[Id, T | None] = {}
    for index, record in enumerate(records):
        id_ = record.get("id") if isinstance(record, dict) else None
        with problems.of(f"the {kind} at index {index}" if id_ is None else f"{kind} {id_!s:.60}"):
            id_ = fields.identifier(required(record, "id"), "id")
            if id_ in found:
                raise ValueError(f"an earlier {kind} has this id; give each its own")
            found[id_] = None
            found[id_] = read(record, id_)
    return found


def category_of(record: dict[str, Any], id_: Id) -> Category:
    name, frequency = fields.name(required(record, "name"), "name"), record.get("frequency")
    frequency = frequency if frequency in ("r", "c", "f") else None
    # LVIS writes aerosol_can.
    phrase = record.get("phrase") or (name.replace("_", " ") if frequency else name)
    others = record["synonyms"] if isinstance(record.get("synonyms"), list) else []
    synonyms = tuple(x.replace("_", " ") for x in others if isinstance(x, str) and x.strip() and x != name)
    return Category(fields.whole(id_, "id"), name, fields.name(phrase, "phrase"), frequency, synonyms)


def _sample(record: dict[str, Any], id_: Id, images: NamedImages, class_ids: dict[Id, int]) -> Sample:
    def classes(key: str) -> frozenset[int]:
        return frozenset(class_of(x, class_ids, key) for x in fields.listed(record.get(key) or [], key))

    path = images.meant(file_name_of(record), path=record.get("path"), coco_url=record.get("coco_url"))
    # Label Studio learns an image's size from its boxes, so one without any has none.
    unsized = record.get("width") is record.get("height") is None and path.is_file()
    size = shown_size(path) if unsized else (required(record, "width"), required(record, "height"))
    caption = record.get("caption", record.get("text_input"))
    caption = None if caption is None else _caption(caption)
    phrases = fields.listed(record.get("tokens_positive_eval") or [], "tokens_positive_eval")
    return Sample(
        id_,
        path,
        fields.image_size(*size),
        (),
        caption,
        phrases=tuple(fields.spans(phrase, caption, "tokens_positive_eval") for phrase in phrases),
        subset=fields.name(record["dataset_name"], "dataset_name") if record.get("dataset_name") else None,
        absent=None if record.get("neg_category_ids") is None else classes("neg_category_ids"),
        incomplete=classes("not_exhaustive_category_ids"),
        exhaustive=fields.flag(record.get("is_instance_exhaustive", 1), "is_instance_exhaustive")
        and not fields.flag(record.get("truncated"), "truncated"),
        model_labelled=fields.flag(record.get("model_labelled"), "model_labelled"),
    )


def _warn_literal(path: Path) -> None:
    warnings.warn(
        f"this run goes on reading {path} as 0.1.0 did; one in a new folder would turn CVAT's boxes, "
        "learn its masks, and leave out Roboflow's parent class",
        stacklevel=1,
    )


def _caption(value: Any) -> str:
    """As it is, since spans count its characters."""
    if not (caption := fields.string(value, "caption")).strip():
        raise ValueError("its caption is empty; write one, or leave the field out")
    return caption


def _instance(record: dict[str, Any], sample: Sample, class_ids: dict[Id, int]) -> Instance:
    segmentation = fields.segmentation(record.get("segmentation"), sample.size)
    box = fields.on_image(fields.corners(bbox_of(record, segmentation, sample.size)), sample.size)
    text, area = record.get("text"), record.get("area")
    if sample.caption is None and text is None:
        class_id = class_of(required(record, "category_id"), class_ids)
    elif class_ids and record.get("category_id") is not None:
        class_id = class_of(record["category_id"], class_ids)
    else:
        class_id = None  # MDETR's files give a category_id, but list no categories
    area = None if area in (None, "") else fields.number(area, "area")
    if area is not None and area < 0:
        raise ValueError(f"its area is {area:g}; give square pixels, or leave the field out")
    return Instance(
        box,
        class_id,
        fields.spans(record.get("tokens_positive") or [], sample.caption, "tokens_positive"),
        fields.flag(record.get("iscrowd"), "iscrowd"),
        area,
        segmentation,
        None if text is None else fields.string(text, "text"),
    )
