"""Writes a finished job's records, one at a time, as JSON Lines, COCO or YOLO files."""

import json
import math
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from ..data.dataset import folded
from ..data.images import load_image
from ..data.inputs import CREDIT, Inputs, Item
from ..data.result import class_name
from ..data.rle import Masks
from ..data.splits import groups_to_hold
from .job import Job
from .journal import Journal, Record
from .outlines import outline

FORMATS = {".jsonl": "jsonl", ".json": "coco", "": "yolo"}  # by the suffix of the output

_VALIDATION_SHARE = 0.2
_YOLO_SUFFIXES = ".bmp", ".jpeg", ".jpg", ".png", ".webp"  # loaders differ on TIFFs, and lack the others


@dataclass(frozen=True)
class Labels:
    """A finished job. Each pass reads its records from the journal, in the order of the inputs."""

    job: Job
    inputs: Inputs
    journal: Journal
    classes: list[str]  # those that were known before any picture
    models: list[str]  # their names, for the public

    def __iter__(self) -> Iterator[tuple[Item, Record]]:
        return self.journal.records(self.inputs)

    def good(self) -> Iterator[tuple[int, Item, Record]]:
        return ((i, item, record) for i, (item, record) in enumerate(self, 1) if not record.get("error"))

    @property
    def commits(self) -> dict[str, dict[str, str]]:
        """A field for the output and the summary, which have none if no model came from the hub."""
        return {"commits": self.job.commits} if self.job.commits else {}


class _Box(NamedTuple):
    place: int  # among its record's instances
    name: str
    corners: tuple[float, float, float, float]


def write_lines(path: Path, records: Iterable[Record]) -> None:
    with path.open("w", encoding="utf-8") as file:
        file.writelines(json.dumps(record) + "\n" for record in records)


def _boxes(record: Record) -> Iterator[_Box]:
    """Cut to the image. Loaders refuse a box that has no area there."""
    for place, box in enumerate(record["boxes"] or ()):
        (left, right), (top, bottom) = (
            sorted(round(min(max(x, 0.0), side), 2) for x in box[axis::2])
            for axis, side in enumerate(record["size"])
        )
        if right > left and bottom > top:
            name = class_name(record["labels"][place] if record["labels"] else "", bool(record["quads"]))
            yield _Box(place, name, (left, top, right, bottom))


def _classes(labels: Labels) -> tuple[list[str], dict[str, int]]:
    """The known names in their order, found or not, and then the others, sorted. Spellings share an id."""
    found = {box.name for _, record in labels for box in _boxes(record)}
    spellings, first = [*map(class_name, labels.classes), *sorted(found)], dict[str, tuple[int, str]]()
    numbers = {name: first.setdefault(folded(name), (len(first), name))[0] for name in spellings}
    return [name for _, name in first.values()], numbers


def write_coco(file: TextIO, labels: Labels, root: Path, stills: Path) -> None:
    """File names start from `root`."""
    (names, classes), prompt = _classes(labels), labels.job.prompt
    sentence = prompt[0] if prompt and len(prompt) == 1 else None  # a span does not say of which

    def image(number: int, item: Item, record: Record) -> Record:
        path = stills / f"{item.stem}.jpg" if item.file.unit else Path(item.file.path)
        entry = {"id": number, "file_name": path.relative_to(root).as_posix(), "model_labelled": True}
        entry |= dict(zip(("width", "height"), record["size"], strict=True))
        entry |= {name: record[name] for name in ("page", "frame", "time") if name in record}
        entry |= {"truncated": True} if record["truncated"] else {}
        return entry | ({"caption": sentence} if sentence and record["spans"] is not None else {})

    annotations = (
        {"image_id": number} | each
        for number, _, record in labels.good()
        for each in _annotations(record if sentence else record | {"spans": None}, classes)
    )
    lists: dict[str, Iterable[Any]] = {
        "categories": ({"id": number, "name": name} for number, name in enumerate(names, 1)),
        "images": (image(*each) for each in labels.good()),
        "annotations": ({"id": number} | each for number, each in enumerate(annotations, 1)),
    }
    if not classes and any(record["text"] is not None for _, record in labels):
        del lists["categories"]  # a file of captions has none
    file.write('{"info": ' + json.dumps({"description": CREDIT, "models": labels.models} | labels.commits))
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


def _place(item: Item, folder: Path) -> str:
    """Gives the name of its picture in the folder, which has the pages and frames already."""
    path = Path(item.file.path)
    if item.file.unit:
        return f"{item.stem}.jpg"
    if path.suffix.lower() in _YOLO_SUFFIXES:
        (target := folder / f"{item.stem}{path.suffix}").symlink_to(path)
    else:
        load_image(path).save(target := folder / f"{item.stem}.png")
    return target.name


def _row(box: _Box, record: Record) -> list[float]:
    """Loaders misread a file that mixes boxes with polygons, so one without a mask is then a rectangle."""
    (left, top, right, bottom), size = box.corners, tuple(record["size"])
    if not record["masks"]:
        values = [(left + right) / 2, (top + bottom) / 2, right - left, bottom - top]
    elif (ring := outline(Masks(size, (record["masks"][box.place]["counts"],))[0].numpy())) is not None:
        values = ring.ravel().tolist()
    else:
        values = [left, top, right, top, right, bottom, left, bottom]
    return [x / size[i % 2] for i, x in enumerate(values)]


def _write_splits(folder: Path, pictures: dict[str, list[tuple[str, set[int]]]]) -> list[str]:
    """Each file's pictures go to one split. Gives a note if they cannot."""
    members = {
        file: Counter[Hashable](x for _, found in own for x in (None, *found))
        for file, own in pictures.items()
    }
    held = groups_to_hold(members, _VALIDATION_SHARE, 0)
    names, notes = {name for file in held for name, _ in pictures[file]}, []
    if not held and (longest := max(pictures.values(), key=len, default=[]))[1:]:
        names = {name for name, _ in longest[-math.ceil(_VALIDATION_SHARE * len(longest)) :]}
        notes = ["No whole file could be spared, so val is the end of one, which flatters a model."]
    for split, out in ("train", False), ("val", True):
        listed = (name for own in pictures.values() for name, _ in own if (name in names) == out)
        (folder / f"{split}.txt").write_text("".join(f"./images/{name}\n" for name in listed), "utf-8")
    return notes


def write_yolo(folder: Path, labels: Labels) -> None:
    (names, classes), cut = _classes(labels), []
    pictures: dict[str, list[tuple[str, set[int]]]] = {}  # of each file, with their classes
    for name in "images", "labels":
        (folder / name).mkdir(parents=True, exist_ok=True)
    for _, item, record in labels.good():
        picture, boxes = _place(item, folder / "images"), list(_boxes(record))
        lines = (
            f"{classes[x.name]} {' '.join(f'{share:.6f}' for share in _row(x, record))}\n" for x in boxes
        )
        (folder / "labels" / f"{item.stem}.txt").write_text("".join(lines))
        pictures.setdefault(item.file.stem, []).append((picture, {classes[x.name] for x in boxes}))
        cut += [f"images/{picture}\n"] if record["truncated"] else []
    notes = [f"{CREDIT} Model: {json.dumps(labels.models[0])}"]
    notes += [f"{name} at commit {commit}" for name, commit in (labels.job.commits or {}).items()]
    notes += _write_splits(folder, pictures)
    if cut:  # a file of labels can hold no comment
        (folder / "truncated.txt").write_text("".join(cut), "utf-8")
        notes.append(f"The labels of the {len(cut)} images in truncated.txt were cut off at the token limit.")
    # Loaders need a class. A JSON string is a YAML one, but for the pairs in which JSON escapes an emoji.
    listed = (f"  {i}: {json.dumps(x, ensure_ascii=False)}\n" for i, x in enumerate(names or ["object"]))
    header = "".join(f"# {note}\n" for note in notes) + "train: train.txt\nval: val.txt\nnames:\n"
    (folder / "data.yaml").write_text(header + "".join(listed), "utf-8", "replace")
