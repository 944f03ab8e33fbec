"""Tells which of a data set's samples a prediction is of, by its image's id or name."""

import os
import re
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from . import fields
from .dataset import Dataset, Sample
from .folders import Parts, name_parts

Key = TypeVar("Key")


class Match(NamedTuple):
    samples: list[Sample]  # an image has one for each of its captions
    depth: int = 0  # how many parts of their paths agree, if it went by the name


class Sources:
    def __init__(self, dataset: Dataset) -> None:
        self._by_id = {sample.id: sample for sample in dataset.samples}
        self._by_ending: dict[Parts, list[Sample]] = defaultdict(list)
        for sample in dataset.samples:
            for ending in _endings(os.path.abspath(sample.path)):
                self._by_ending[ending].append(sample)

    def of(self, record: Any, key: str) -> Match:
        """By the record's `image_id`, with which its name under `key` must agree, or else by that name."""
        if not isinstance(record, dict) or record.get("image_id") is None:
            return self.named(record, key)
        sample = self._by_id.get(id_ := fields.identifier(record["image_id"], "image_id"))
        if sample and record.get(key) is not None:
            named = self.named(record, key).samples
            if not any(each is sample for each in named):
                other = f"is image {named[0].id}" if named else "is another"
                raise ValueError(
                    f"its image_id {id_!r} is {sample.path}, but its {key} {record[key]} {other}; score it "
                    "on the annotations that it was made with, or leave out the field that is wrong"
                )
        return Match([sample] if sample else [])

    def named(self, record: Any, key: str) -> Match:
        """The samples whose path ends most like the record's."""
        name = fields.string(fields.required(record, key), key)
        endings = sorted([*_endings(name), *_endings(name.strip())], key=len, reverse=True)
        tried = [(ending, len(ending)) for ending in endings]
        unit = next((unit for unit in ("page", "frame") if record.get(unit) is not None), None)
        if unit and key == "source":
            # A page is the JPEG that `label` saved of it. Only the first is the file itself.
            number = fields.whole(record[unit], unit)
            stills = [((f"{_flat(ending)}.{number:06d}.jpg",), depth) for ending, depth in tried]
            tried = stills + (tried if number == (unit == "page") else [])
        found = (Match(self._by_ending[x], depth) for x, depth in tried if x in self._by_ending)
        return next(found, Match([]))


def closest(matches: dict[Key, Match]) -> dict[Key, list[Sample]]:
    """Those that are of a sample. Of namesakes in several folders, each image keeps its likest."""
    deepest: dict[Path, int] = defaultdict(int)
    for samples, depth in matches.values():
        for sample in samples:
            deepest[sample.path] = max(deepest[sample.path], depth)
    kept = ((key, [x for x in its if depth in (0, deepest[x.path])]) for key, (its, depth) in matches.items())
    return {key: samples for key, samples in kept if samples}


def expect_one_image(samples: list[Sample], key: str) -> None:
    if len(paths := sorted({str(sample.path) for sample in samples})) > 1:
        raise ValueError(f"its {key} could be {paths[0]} or {paths[1]}; give its folder too")


def _endings(name: str) -> list[Parts]:
    parts = name_parts(name)
    return [parts[start:] for start in range(len(parts))]


def _flat(parts: Parts) -> str:
    return re.sub(r"[^\w-]", "_", os.path.splitext("/".join(parts))[0])
