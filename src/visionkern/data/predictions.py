"""Files of predictions: the JSON Lines and the COCO files that the commands write, and COCO's results."""

import json
import os
import re
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any

from . import fields
from .coco import mask_of
from .coco_results import read_coco_file, read_coco_results
from .dataset import Dataset, Sample
from .fields import Problems, required
from .result import Result
from .sources import Sources, closest, expect_one_image

_LINE = re.compile(r'\s*\{[^\r\n]*("schema_version"|\}[ \t]*[\r\n])')


def read_predictions(path: str | os.PathLike[str], dataset: Dataset) -> list[Result]:
    """A result for each sample. One ValueError names every bad prediction."""
    path = Path(path).expanduser()
    text, problems, content = fields.read_text(path), Problems(path), None
    if not text.strip():
        raise ValueError(f"{path} is empty; give what visionkern run or label writes, or COCO's results JSON")
    # One line may be a whole COCO file too. Of JSON Lines, only the first is parsed here.
    lined = bool(_LINE.match(text))
    with suppress(ValueError) if lined else problems.of("the file"):
        content = fields.parse_json(text)
    problems.raise_any()
    if isinstance(content, list):
        results, unknown = read_coco_results(content, dataset, problems)
    elif isinstance(content, dict) and "annotations" in content:
        results, unknown = read_coco_file(content, dataset, problems)
    elif lined:
        results, unknown = _read_lines(text, dataset, problems)
    else:
        raise ValueError(f"{path} has no annotations; give one result on each line, or a COCO file")
    problems.raise_any()
    # A file may cover more than the split that is scored.
    if unknown:
        warnings.warn(f"{path}: {unknown} predictions are of images that are not scored", stacklevel=2)
    return results


def as_line(sample: Sample, result: Result) -> str:
    """The result as JSON, with what it answers."""
    return json.dumps(result.to_dict() | {"image_id": sample.id, "caption": sample.caption})


def _read_lines(text: str, dataset: Dataset, problems: Problems) -> tuple[list[Result], int]:
    sources, lines, matches = Sources(dataset), dict(fields.numbered_lines(text)), {}
    for number, line in lines.items():
        with problems.of(f"line {number}"):
            required(record := fields.parse_json(line), "schema_version")
            matches[number] = sources.of(record, "source")
    results: dict[int | str, Result] = {}
    for number, samples in (chosen := closest(matches)).items():
        with problems.of(f"line {number}"):
            expect_one_image(samples, "source")
            # The lines of an image answer its captions in turn.
            if not (sample := next((sample for sample in samples if sample.id not in results), None)):
                raise ValueError(f"image {samples[-1].id} has a prediction already; give each one line")
            results[sample.id] = _result(fields.parse_json(lines[number]), sample)
    problems.raise_any()
    for sample in (sample for sample in dataset.samples if sample.id not in results):
        problems.found.append(f"image {sample.id}: no line is of {sample.path.name}; give each image one")
    return [results[x.id] for x in dataset.samples if x.id in results], len(lines) - len(chosen)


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
    version = fields.whole(record["schema_version"], "schema_version")
    rest = {"size": sample.size, "text": text, "truncated": truncated, "quads": record.get("quads")}
    return Result.from_dict({"schema_version": version} | kept | rest)
