"""Images with the text that a model is to give: Florence-2's JSON Lines, or a caption file beside each."""

import re
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

from . import fields
from .dataset import DETECTION, Box, Dataset, Instance, Sample, categories_of
from .fields import Problems, required
from .folders import NamedImages, files_in, images_under, name_parts
from .images import shown_size
from .yolo import is_row

JSON_LINES = ".jsonl", ".ndjson"

_BINS = 1000
_LOCATIONS = re.compile(r"((?:<loc_\d+>\s*)+)")


def read_answers(path: Path, images: NamedImages) -> Dataset:
    """Each line is a sample. Those of <OD> also have their boxes, and those of <OCR> their text."""
    problems, read = Problems(path), []
    for number, line in fields.numbered_lines(fields.read_text(path)):
        with problems.of(f"line {number}"):
            read.append(_line(number, fields.parse_json(line), images))
    problems.raise_any()
    categories, ids = categories_of(name for _, boxes in read for name, _ in boxes)
    samples = (
        replace(x, instances=tuple(Instance(box, ids[name]) for name, box in boxes)) if boxes else x
        for x, boxes in read
    )
    return Dataset(str(path), tuple(samples), categories)


def _line(number: int, record: Any, images: NamedImages) -> tuple[Sample, list[tuple[str, Box]]]:
    name, prefix, suffix = (fields.string(required(record, x), x) for x in ("image", "prefix", "suffix"))
    if not (image := images.meant(fields.name(name, "image"))).is_file():
        raise ValueError(f"{image} is missing; give the folder that holds the images")
    prefix, suffix = fields.name(prefix, "prefix"), suffix.strip()
    if any(int(x) >= _BINS for x in re.findall(r"<loc_(\d{1,9})>", prefix + suffix)):
        raise ValueError(f"a location must be <loc_0> to <loc_{_BINS - 1}>")
    sample = Sample(number, image, size := shown_size(image), (), exchange=(prefix, suffix))
    if prefix == "<OCR>":
        return replace(sample, instances=(Instance((0, 0, *size), text=suffix),)), []
    return sample, _boxes(suffix, size) if prefix == DETECTION else []


def _boxes(suffix: str, size: tuple[int, int]) -> list[tuple[str, Box]]:
    *pieces, rest = _LOCATIONS.split(suffix)
    found = []
    for name, places in zip([*pieces[::2], rest], [*pieces[1::2], ""], strict=True):
        bins = [int(x) for x in re.findall(r"\d+", places)]
        if (name or bins) and not (name.strip() and bins and len(bins) % 4 == 0):
            raise ValueError(
                f"an answer to <OD> is names, each with 4 locations a box, not {name + places!r:.80}"
            )
        for first in range(0, len(bins), 4):
            x1, y1, x2, y2 = ((x + 0.5) * size[i % 2] / _BINS for i, x in enumerate(bins[first : first + 4]))
            if x2 < x1 or y2 < y1:
                raise ValueError(
                    f"a box of {name.strip()} has a negative size; it must be left, top, right, bottom"
                )
            found.append((fields.name(name, "a name"), (x1, y1, x2, y2)))
    return found


def read_sidecars(folder: Path) -> Dataset:
    """`a.txt` or `a.jpg.txt` holds the caption of `a.jpg`."""
    problems, samples, bare = Problems(folder), [], []
    texts = {name_parts(x.stem)[-1]: x for x in files_in(folder, ".txt")}
    for image in images_under(folder, deep=False):
        path = texts.get(name_parts(image.name)[-1]) or texts.get(name_parts(image.stem)[-1])
        with problems.of((path or image).name):
            lines = [line for _, line in fields.numbered_lines(fields.read_text(path))] if path else []
            if lines and all(map(is_row, lines)):
                raise ValueError(
                    "it holds YOLO's rows; name the classes in a data.yaml or classes.txt beside it"
                )
            if lines:
                samples.append(Sample(image.name, image, shown_size(image), (), " ".join(lines)))
            else:
                bare.append(image.name)
    problems.raise_any()
    if samples and bare:
        warnings.warn(f"{len(bare)} images have no caption and are left out, such as {bare[0]}", stacklevel=1)
    return Dataset(str(folder), tuple(samples), ())
