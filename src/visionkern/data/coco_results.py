"""Predictions in COCO's two forms: a list of results, and a whole file such as `label` writes."""

from collections import defaultdict
from typing import Any

import torch

from . import fields
from .coco import Id, bbox_of, by_id, category_of, class_of, file_name_of, is_caption, lists_of, mask_of
from .dataset import Dataset, Sample
from .exports import as_meant
from .fields import Problems, required
from .result import Result
from .rle import Masks
from .sources import Match, Sources, closest, expect_one_image

Record = dict[str, Any]


def read_coco_results(records: list[Any], dataset: Dataset, problems: Problems) -> tuple[list[Result], int]:
    """Their ids are the data set's. Also counts those that are of other images."""
    if records and isinstance(records[0], dict) and "schema_version" in records[0]:
        problems.found.append("the file: holds visionkern's results in a list; give one on each line")
        problems.raise_any()
    class_ids: dict[Id, int] = {category.id: i for i, category in enumerate(dataset.categories)}
    sources, rows, unknown = Sources(dataset), defaultdict(list), 0
    for index, record in enumerate(records):
        with problems.of(f"the result at index {index}"):
            required(record, "image_id")
            if not (samples := sources.of(record, "file_name").samples):
                unknown += 1
                continue
            row = _row(record, sample := samples[0])
            if record.get("category_id") is not None and sample.caption is None:
                if fields.identifier(record["category_id"], "category_id") == dataset.parent_id:
                    continue
                row["labels"] = dataset.categories[class_of(record["category_id"], class_ids)].phrase
            rows[sample.id].append(row)
    if records and unknown == len(records):
        example = dataset.samples[0].id
        problems.found.append(f"no image_id is among those of {dataset.source}, such as {example}")
    results = []
    for sample in dataset.samples:
        with problems.of(f"image {sample.id}"):
            results.append(_gathered(rows[sample.id], sample))
    return results, unknown


def read_coco_file(content: Record, dataset: Dataset, problems: Problems) -> tuple[list[Result], int]:
    """Its ids are its own, so images go by their file names and captions, and classes by their names."""
    with problems.of("the file"):
        lists = lists_of(content)
    problems.raise_any()
    sources, annotations = Sources(dataset), defaultdict[Id, list[Record]](list)

    def match(image: Record, _: Id) -> Match:
        samples, depth = sources.named({"file_name": file_name_of(image)}, "file_name")
        caption = image.get("caption")
        return Match([x for x in samples if caption is None or x.caption in (None, caption)], depth)

    def add(record: Record) -> None:
        if (image_id := fields.identifier(required(record, "image_id"), "image_id")) not in matches:
            raise ValueError(f"its image_id {image_id!r} is not the id of any of the file's images")
        named = categories and record.get("category_id") is not None
        label = names[class_of(record["category_id"], class_ids)] if named else None
        annotations[image_id].append(as_meant(record) | {"label": label})

    categories = by_id(lists["categories"], "category", problems, category_of)
    class_ids = {id_: index for index, id_ in enumerate(categories)}
    names = [category and category.phrase for category in categories.values()]
    matches = by_id(lists["images"], "image", problems, match)
    for index, record in enumerate(lists["annotations"]):
        with problems.of(f"the annotation at index {index}"):
            add(record)
    problems.raise_any()

    images, answers = dict(zip(matches, lists["images"], strict=True)), dict[Id, list[Id]]()
    for id_, samples in (chosen := closest({id_: x for id_, x in matches.items() if x})).items():
        with problems.of(f"image {id_}"):
            expect_one_image(samples, "file_name")
            # An image with no caption of its own takes the boxes of all those that it was given.
            shared = samples[0].caption is None and images[id_].get("caption") is not None
            if not (sample := next((x for x in samples if shared or x.id not in answers), None)):
                raise ValueError(f"{samples[-1].path.name} has a prediction already; list each image once")
            answers.setdefault(sample.id, []).append(id_)
    if not chosen:
        first = dataset.samples[0]
        captioned = "" if first.caption is None else f" with the caption {first.caption!r:.60}"
        problems.found.append(f"no image is among those of {dataset.source}, such as {first.path}{captioned}")
    # `label --captions` lists only the images in which it found something.
    sparse = all(image.get("caption") is not None for image in images.values())
    masked = any(record.get("segmentation") for record in lists["annotations"])
    results = []
    for sample in dataset.samples:
        with problems.of(f"image {sample.id}"):
            if sample.id in answers or sparse:
                ids = answers.get(sample.id, [])
                results.append(_answer([(images[i], annotations[i]) for i in ids], sample, masked))
            else:
                results.append(Result(error=f"{sample.path.name} is not among the file's images"))
    return results, len(images) - len(chosen)


def _answer(entries: list[tuple[Record, list[Record]]], sample: Sample, masked: bool) -> Result:
    """Of the file's images that are this sample's, each with its annotations."""
    rows, texts, truncated = list[Record](), list[str](), False
    for image, records in entries:
        size = image.get("width"), image.get("height")
        if size != (None, None) and fields.image_size(*size) != sample.size:
            raise ValueError(f"its size is {list(size)} here, but it is annotated as {list(sample.size)}")
        truncated |= fields.flag(image.get("truncated"), "truncated")
        texts += [fields.string(record["caption"], "caption") for record in records if is_caption(record)]
        # Two captions of one image may name one thing.
        earlier = {(row["boxes"], row.get("labels")) for row in rows}
        for record in (record for record in records if not is_caption(record)):
            row = _row(record if sample.caption else record | {"tokens_positive": None}, sample)
            row |= {"labels": record["label"]} if record["label"] else {}
            if masked and "masks" not in row:  # a box alone, beside others' masks
                row["masks"] = mask_of([], sample.size)["counts"]
            if (row["boxes"], row.get("labels")) not in earlier:
                rows.append(row)
    result = _gathered(rows, sample)
    if texts and not rows:
        result = Result(size=sample.size, text="\n".join(texts))
    result.truncated = truncated or None
    return result


def _row(record: Record, sample: Sample) -> Record:
    segmentation = fields.segmentation(record.get("segmentation"), sample.size)
    row: Record = {"boxes": fields.corners(bbox_of(record, segmentation, sample.size))}
    if segmentation is not None:
        row["masks"] = mask_of(segmentation, sample.size)["counts"]
    if record.get("score") is not None:
        row["scores"] = fields.number(record["score"], "score")
    if record.get("tokens_positive") is not None:
        row["spans"] = list(fields.spans(record["tokens_positive"], sample.caption, "tokens_positive"))
    if record.get("text") is not None:
        row["texts"] = fields.string(record["text"], "text")
    return row


def _gathered(rows: list[Record], sample: Sample) -> Result:
    """The format has no row for an image in which nothing was found."""
    keys = {"scores": "score", "labels": "category_id", "masks": "segmentation", "spans": "tokens_positive"}
    columns: Record = {}
    for name, key in (keys | {"texts": "text"}).items():
        if len(column := [row[name] for row in rows if name in row]) == len(rows):
            columns[name] = column
        elif column:
            raise ValueError(f"{len(column)} of its {len(rows)} results have a {key}; give all or none one")
    # Doubles keep the ties and the overlaps of the file.
    columns["boxes"] = torch.tensor([row["boxes"] for row in rows], dtype=torch.float64).view(-1, 4)
    if "scores" in columns:
        columns["scores"] = torch.tensor(columns["scores"], dtype=torch.float64)
    if "masks" in columns:
        columns["masks"] = Masks(sample.size, tuple(columns["masks"]))
    text = "\n".join(columns["texts"]) if "texts" in columns else None
    return Result(size=sample.size, text=text, **columns)
