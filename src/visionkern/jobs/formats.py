"""Writes a finished job's records, one at a time, as JSON Lines, COCO or YOLO files."""

import json
import os
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from ..data.images import load_image
from .inputs import CREDIT, Item
from .journal import commits_field
from .worker import Job, Record

FORMATS = {".jsonl": "jsonl", ".json": "coco", "": "yolo"}  # by the suffix of the output

_YOLO_SUFFIXES = ".bmp", ".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp"  # which every loader reads


class _Box(NamedTuple):
    place: int  # among its record's instances
    name: str
    corners: tuple[float, float, float, float]


def write(path: Path, kind: str, job: Job, records: Iterable[Record], model: str) -> None:
    """`records` is read several times."""
    if kind == "yolo":
        return _yolo(path, job, records, model)
    with path.open("w", encoding="utf-8") as file:
        if kind == "coco":
            _coco(file, job, records, model)
        else:
            file.writelines(json.dumps(record) + "\n" for record in records)
        file.flush()
        os.fsync(file.fileno())  # the journal is about to go


def image_root(job: Job) -> Path:
    """The folder that COCO's file names start from."""
    paged = {file.unit is not None for file in job.inputs.files if not file.error}
    folders = [(job.stills if each else None) or job.inputs.root for each in paged or [False]]
    return Path(os.path.commonpath(folders))


def _good(job: Job, records: Iterable[Record]) -> Iterator[tuple[int, Item, Record]]:
    for number, (item, record) in enumerate(zip(job.inputs.items(), records, strict=True), 1):
        if not record["error"]:
            yield number, item, record


def _boxes(record: Record) -> Iterator[_Box]:
    """Cut to the image. Loaders refuse a box that has no area there."""
    for place, box in enumerate(record["boxes"] or ()):
        (left, right), (top, bottom) = (
            sorted(round(min(max(x, 0.0), side), 2) for x in box[axis::2])
            for axis, side in enumerate(record["size"])
        )
        # The label of a line of text is the text.
        name = "text" if record["quads"] else record["labels"][place] if record["labels"] else ""
        if right > left and bottom > top:
            yield _Box(place, name.strip() or "object", (left, top, right, bottom))


def _classes(job: Job, records: Iterable[Record]) -> dict[str, int]:
    """The names that were asked for, in their order, and then the others that were found, sorted."""
    asked = [name.strip() for name in job.prompt or ()] if job.task in (None, "detect", "segment") else []
    found = {box.name for record in records for box in _boxes(record)}
    return {name: number for number, name in enumerate(dict.fromkeys([*asked, *sorted(found)]))}


def _coco(file: TextIO, job: Job, records: Iterable[Record], model: str) -> None:
    classes, root = _classes(job, records), image_root(job)
    sentence = job.prompt[0] if job.prompt and len(job.prompt) == 1 else None  # a span does not say of which

    def image(number: int, item: Item, record: Record) -> Record:
        path = job.inputs.path(item.file)
        if job.stills and item.file.unit:
            path = job.stills / f"{item.stem}.jpg"
        entry = {"id": number, "file_name": path.relative_to(root).as_posix(), "model_labelled": True}
        entry |= dict(zip(("width", "height"), record["size"], strict=True))
        entry |= {name: record[name] for name in ("page", "frame", "time") if name in record}
        return entry | ({"caption": sentence} if sentence and record["spans"] is not None else {})

    annotations = (
        {"image_id": number} | each
        for number, _, record in _good(job, records)
        for each in _annotations(record if sentence else record | {"spans": None}, classes)
    )
    lists: dict[str, Iterable[Any]] = {
        "categories": ({"id": number + 1, "name": name} for name, number in classes.items()),
        "images": (image(*each) for each in _good(job, records)),
        "annotations": ({"id": number} | each for number, each in enumerate(annotations, 1)),
    }
    if not classes and any(record["text"] is not None for record in records):
        del lists["categories"]  # a file of captions has none
    file.write(
        '{"info": '
        + json.dumps({"description": CREDIT, "models": [model]} | commits_field(job.finding["commits"]))
    )
    for name, entries in lists.items():
        file.write(f',\n"{name}": [')
        file.writelines(("," if i else "") + "\n" + json.dumps(entry) for i, entry in enumerate(entries))
        file.write("]")
    file.write("}\n")


def _annotations(record: Record, classes: dict[str, int]) -> Iterator[Record]:
    if record["boxes"] is None:
        yield {"caption": record["text"]}
    for place, name, (left, top, right, bottom) in _boxes(record):
        size = [round(right - left, 2), round(bottom - top, 2)]
        entry = {"category_id": classes[name] + 1, "bbox": [left, top, *size], "iscrowd": 0}
        entry["area"] = round(size[0] * size[1], 2)
        for theirs, ours in ("score", "scores"), ("text", "texts"), ("tokens_positive", "spans"):
            if record[ours]:
                entry[theirs] = record[ours][place]
        # Florence-2 may give a box alone beside others' polygons.
        if record["masks"] and (record["polygons"] is None or record["polygons"][place]):
            from pycocotools import mask as coco

            entry |= {"segmentation": record["masks"][place], "area": int(coco.area(record["masks"][place]))}
        yield entry


def _place(path: Path, folder: Path, stem: str) -> None:
    linkable = path.suffix.lower() in _YOLO_SUFFIXES
    (target := folder / f"{stem}{path.suffix if linkable else '.png'}").unlink(missing_ok=True)
    if linkable:
        target.symlink_to(path)
    else:
        load_image(path).save(target)


def _yolo(folder: Path, job: Job, records: Iterable[Record], model: str) -> None:
    classes = _classes(job, records) or {"object": 0}  # loaders need one
    shutil.rmtree(folder / "labels", ignore_errors=True)  # of an attempt that was killed
    for name in "images", "labels":
        (folder / name).mkdir(parents=True, exist_ok=True)
    for _, item, record in _good(job, records):
        if not item.file.unit:
            _place(job.inputs.path(item.file), folder / "images", item.stem)
        (width, height), lines = record["size"], []
        for _, name, (left, top, right, bottom) in _boxes(record):
            shares = (left + right) / 2 / width, (top + bottom) / 2 / height
            shares_of_size = (right - left) / width, (bottom - top) / height
            lines.append(f"{classes[name]} {' '.join(f'{x:.6f}' for x in (*shares, *shares_of_size))}\n")
        (folder / "labels" / f"{item.stem}.txt").write_text("".join(lines))
    # A JSON string is a YAML one, but for the pairs in which JSON escapes an emoji.
    names = "".join(f"  {i}: {json.dumps(name, ensure_ascii=False)}\n" for name, i in classes.items())
    commits = "".join(f"# {name} at commit {commit}\n" for name, commit in job.finding["commits"].items())
    header = f"# {CREDIT} Model: {json.dumps(model)}\n{commits}train: images\nval: images\nnames:\n"
    (folder / "data.yaml").write_text(header + names, "utf-8", "replace")
