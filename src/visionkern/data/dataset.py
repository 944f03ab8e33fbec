"""Labelled images, whatever file they were read from."""

import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

Box = tuple[float, float, float, float]  # x1, y1, x2, y2 in pixels
Spans = tuple[tuple[int, int], ...]  # half-open characters of a caption

DETECTION = "<OD>"  # the one prompt whose answer labels every object


@dataclass(frozen=True)
class Category:
    id: int  # the file's own
    name: str
    phrase: str  # what a model is asked for: the file's `phrase`, or else the name
    frequency: str | None = None  # LVIS's r, c or f
    synonyms: tuple[str, ...] = ()


@dataclass(frozen=True)
class Instance:
    box: Box
    class_id: int | None = None  # into the dataset's categories
    spans: Spans = ()
    crowd: bool = False
    area: float | None = None
    segmentation: Any = None  # COCO's polygons or RLE
    text: str | None = None


@dataclass(frozen=True)
class Sample:
    """An image, or an image with one of its captions."""

    id: int | str
    path: Path
    size: tuple[int, int]  # width and height
    instances: tuple[Instance, ...]
    caption: str | None = None
    phrases: tuple[Spans, ...] = ()  # those that Recall@k asks for, if the file lists them
    subset: str | None = None  # MDETR's dataset_name, or PBench's level
    absent: frozenset[int] | None = None  # LVIS: the classes known not to be there
    incomplete: frozenset[int] = frozenset()  # LVIS: the classes of which not every instance is labelled
    exhaustive: bool = True  # false where SA-Co says so, or where `label`'s answer was cut off
    model_labelled: bool = False
    exchange: tuple[str, str] | None = None  # a prompt of Florence-2's and its answer, as they are written


@dataclass(frozen=True)
class Dataset:
    source: str
    samples: tuple[Sample, ...]
    categories: tuple[Category, ...]
    parent_id: int | None = None  # of Roboflow's category that only heads the others


def expect_only(prompt: str, dataset: Dataset) -> None:
    """A sample of another prompt would pass for an image with nothing in it."""
    for sample in dataset.samples:
        if sample.exchange and sample.exchange[0] != prompt:
            raise ValueError(
                f"{dataset.source}: line {sample.id} answers {sample.exchange[0]!r:.60}, which only "
                f"Florence-2 learns, without --task; for anything else, give a file of {prompt} lines alone"
            )


def categories_of(labels: Iterable[str]) -> tuple[tuple[Category, ...], dict[str, int]]:
    """For a format that lists no classes: those that its labels name, sorted, and each spelling's id."""
    first = dict[str, Category]()
    ids = {x: first.setdefault(folded(x), Category(len(first), x, x)).id for x in sorted({*labels})}
    return tuple(first.values()), ids


def folded(label: str) -> str:
    """Labels that differ only in case, spacing or Unicode form name one class."""
    return " ".join(unicodedata.normalize("NFC", label).casefold().split())
