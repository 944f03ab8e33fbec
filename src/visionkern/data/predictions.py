"""Files of predictions: the JSON Lines that the commands write, and COCO's results JSON."""

import io
import json
import os
import warnings
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch

from . import fields
from .coco import bbox_of, class_of, mask_of
from .dataset import Dataset, Sample
from .fields import Problems, required
from .folders import name_parts
from .result import Result
from .rle import Masks


def read_predictions(path: str | os.PathLike[str], dataset: Dataset) -> list[Result]:
    """A result for each sample. One ValueError names every bad prediction."""
    path = Path(path).expanduser()
    text, problems = fields.read_text(path), Problems(path)
    if not text.strip():
        raise ValueError(f"{path} is empty; give what visionkern run prints, or COCO's results JSON")
    read = _read_coco if text.lstrip().startswith("[") else _read_lines
    results, unknown = read(text, dataset, problems)
    problems.raise_any()
    # A file may cover more than the split that is scored.
    if unknown:
        warnings.warn(f"{path}: {unknown} predictions are of images that are not scored", stacklevel=2)
    return results


def as_line(sample: Sample, result: Result) -> str:
    """The result as JSON, with what it answers."""
    return json.dumps(result.to_dict() | {"image_id": sample.id, "caption": sample.caption})


def _read_lines(text: str, dataset: Dataset, problems: Problems) -> tuple[list[Result], int]:
    by_id = {sample.id: sample for sample in dataset.samples}
    by_name = defaultdict(list)
    for each in dataset.samples:
        by_name[name_parts(each.path.name)].append(each)
    results: dict[int | str, Result] = {}
    unknown = 0
    # splitlines would also cut inside a string.
    for number, line in enumerate(io.StringIO(text, newline=None), 1):
        if not line.strip():
            continue
        with problems.of(f"line {number}"):
            record = fields.parse_json(line.rstrip())
            version = fields.whole(required(record, "schema_version"), "schema_version")
            if record.get("image_id") is None:
                parts = name_parts(fields.name(required(record, "source"), "source"))
                samples = _of_source(parts, by_name.get(parts[-1:], []))
            else:
                id_ = fields.identifier(record["image_id"], "image_id")
                samples = [by_id[id_]] if id_ in by_id else []
            unknown += not samples
            # The lines of an image answer its captions in turn.
            if sample := next((sample for sample in samples if sample.id not in results), None):
                results[sample.id] = _result(record | {"schema_version": version}, sample)
            elif samples:
                raise ValueError(f"image {samples[-1].id} has a prediction already; give each one line")
        if len(problems.found) == 1 and line.strip() == "{":
            problems.found[0] += "; give one result on each line, or a list of COCO results"
            break
    problems.raise_any()
    for sample in (sample for sample in dataset.samples if sample.id not in results):
        problems.found.append(f"image {sample.id}: no line is of {sample.path.name}; give each image one")
    return [results[sample.id] for sample in dataset.samples if sample.id in results], unknown


def _of_source(parts: tuple[str, ...], samples: list[Sample]) -> list[Sample]:
    """Of the samples with that file name, those whose path ends most like it."""

    def shared(sample: Sample) -> int:
        its = name_parts(str(sample.path.absolute()))
        return max(n for n in range(1, len(parts) + 1) if parts[-n:] == its[-n:])

    most = max(map(shared, samples), default=0)
    best = [sample for sample in samples if shared(sample) == most]
    if len(paths := sorted({str(sample.path) for sample in best})) > 1:
        raise ValueError(f"its source could be {paths[0]} or {paths[1]}; give its folder, or an image_id")
    return best


def _result(record: dict[str, Any], sample: Sample) -> Result:
    if record.get("error") is not None:
        return Result(error=str(record["error"]))
    if record.get("caption", sample.caption) != sample.caption:
        raise ValueError(
            f"it answers the caption {record['caption']!r:.60}, but this metric gives image {sample.id} "
            f"{sample.caption!r:.60}; score it on the annotations, classes and task that it was made with"
        )
    size = fields.listed(record.get("size") or list(sample.size), "size")
    if tuple(fields.whole(side, "size") for side in size) != sample.size:
        raise ValueError(f"its size is {size}, but image {sample.id} is annotated as {list(sample.size)}")
    # Only what a metric reads.
    readers: dict[str, Any] = {
        "boxes": lambda box: [fields.number(x, "a box's edge") for x in fields.listed(box, "a box")],
        "scores": lambda score: fields.number(score, "a score"),
        "labels": lambda label: fields.string(label, "a label"),
        "masks": lambda mask: mask_of(fields.segmentation(mask, sample.size) or [], sample.size),
        "spans": lambda spans: fields.spans(spans, sample.caption, "spans") if sample.caption else [],
    }
    kept = {
        name: [read(item) for item in fields.listed(record[name], name)]
        for name, read in readers.items()
        if record.get(name) is not None
    }
    text = None if record.get("text") is None else fields.string(record["text"], "text")
    truncated = fields.flag(record.get("truncated"), "truncated") or None
    rest = {"size": sample.size, "text": text, "truncated": truncated}
    return Result.from_dict({"schema_version": record["schema_version"]} | kept | rest)


def _read_coco(text: str, dataset: Dataset, problems: Problems) -> tuple[list[Result], int]:
    with problems.of("the file"):
        records = fields.parse_json(text)
        if records and isinstance(records[0], dict) and "schema_version" in records[0]:
            raise ValueError("holds visionkern's results in a list; give one on each line")
    problems.raise_any()
    by_id = {sample.id: sample for sample in dataset.samples}
    class_ids: dict[int | str, int] = {category.id: i for i, category in enumerate(dataset.categories)}
    rows, unknown = defaultdict(list), 0
    for index, record in enumerate(records):
        with problems.of(f"the result at index {index}"):
            if not (sample := by_id.get(fields.identifier(required(record, "image_id"), "image_id"))):
                unknown += 1
                continue
            row = _row(record, sample)
            if record.get("category_id") is not None and sample.caption is None:
                row["labels"] = dataset.categories[class_of(record["category_id"], class_ids)].phrase
            rows[sample.id].append(row)
    if records and unknown == len(records):
        problems.found.append(f"no image_id is among those of {dataset.source}, such as {next(iter(by_id))}")
    results = []
    for sample in dataset.samples:
        with problems.of(f"image {sample.id}"):
            results.append(_gathered(rows[sample.id], sample))
    return results, unknown


def _row(record: dict[str, Any], sample: Sample) -> dict[str, Any]:
    segmentation = fields.segmentation(record.get("segmentation"), sample.size)
    row: dict[str, Any] = {"boxes": fields.corners(bbox_of(record, segmentation, sample.size))}
    if segmentation is not None:
        row["masks"] = mask_of(segmentation, sample.size)["counts"]
    if record.get("score") is not None:
        row["scores"] = fields.number(record["score"], "score")
    if record.get("tokens_positive") is not None:
        row["spans"] = list(fields.spans(record["tokens_positive"], sample.caption, "tokens_positive"))
    if record.get("text") is not None:
        row["texts"] = fields.string(record["text"], "text")
    return row


def _gathered(rows: list[dict[str, Any]], sample: Sample) -> Result:
    """The format has no row for an image in which nothing was found."""
    keys = {"scores": "score", "labels": "category_id", "masks": "segmentation", "spans": "tokens_positive"}
    columns: dict[str, Any] = {}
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
