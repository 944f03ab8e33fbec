"""Reads a labelled data set of any format that we know, and checks it before anything runs."""

import math
import os
import re
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, suppress
from functools import partial
from pathlib import Path

from . import splits, yolo
from .answers import JSON_LINES, read_answers, read_sidecars
from .coco import read_coco
from .dataset import Dataset, Sample
from .errors import out_of_memory
from .fields import Problems, read_text
from .flickr import read_flickr
from .folders import NamedImages, files_in
from .images import IMAGE_SUFFIXES, load_image, open_image, shown_size
from .splits import SplitError
from .voc import read_voc, xml_files

PathLike = str | os.PathLike[str]

_THREADS, _AT_ONCE = 16, 1024
_LARGE = 16_000_000  # pixels; such images are decoded one at a time


def read_dataset(
    path: PathLike, images: PathLike | None = None, split: str | None = None, *, literal: bool = False
) -> Dataset:
    """Reads a COCO, LVIS, MDETR, YOLO, Pascal VOC, Flickr30k Entities or Florence-2 data set, or captions.

    `path` is its annotation file, its `data.yaml` or its folder, which may hold a file or a folder for each
    split. `images` is the folder of the images, if they are not where the format has them. `split` picks one,
    and "val" also finds "valid".
    `literal` ignores what CVAT and Roboflow mean by COCO's fields, to resume a run that 0.1.0 began.
    One ValueError names every bad annotation. No image is decoded: `check_images` does that.
    """
    path = Path(path).expanduser()
    dataset = (_read_folder if path.is_dir() else _read_file)(path, images, split, literal)
    if not dataset.samples:
        raise ValueError(f"{dataset.source} lists no images")
    return dataset


def _read_file(path: Path, images: PathLike | None, split: str | None, literal: bool) -> Dataset:
    finder = NamedImages(path.parent, images)
    if path.suffix.lower() in yolo.SETTINGS:
        return yolo.read_yaml(path, None if images is None else finder.roots[0], split)
    if path.suffix.lower() in JSON_LINES:
        return _unsplit(partial(read_answers, path, finder), path, split)
    return read_coco(path, finder, split, literal)


def _read_folder(folder: Path, images: PathLike | None, split: str | None, literal: bool) -> Dataset:
    finder = NamedImages(folder, images)
    if (folder / "Sentences").is_dir():
        return read_flickr(folder, finder, split)
    files = {x.stem: x for x in (*files_in(folder, *JSON_LINES), *files_in(folder, ".json"))}
    if split is not None and (name := splits.spelled(split, files)):
        return _read_file(files[name], images, None, literal)
    if settings := _yolo_settings(folder):
        return _read_file(settings, images, split, literal)
    inner = {x.name: x for x in folder.iterdir() if splits.usual_name(x.name) in splits.USUAL and x.is_dir()}
    if xml_files(folder):
        return read_voc(folder, finder, split)
    if names := next((folder / x for x in yolo.NAME_FILES if (folder / x).is_file()), None):
        apart = None if images is None else finder.roots[0]
        if inner:
            return yolo.read_named(names, inner[splits.chosen(split, inner, folder)], apart)
        return _unsplit(partial(yolo.read_named, names, folder, apart), folder, split)
    if len(files) > 1:
        missing = "" if split is None else f"no {split}.json, but "
        listed = ", ".join(sorted(x.name for x in files.values()))
        raise SplitError(f"{folder} holds {missing}{listed}; give one of them, or its name as the split")
    if files:
        return _read_file(next(iter(files.values())), images, split, literal)
    if inner:
        return _read_folder(inner[splits.chosen(split, inner, folder)], images, None, literal)
    if files_in(finder.roots[0], ".txt") and files_in(finder.roots[0], *IMAGE_SUFFIXES):
        return _unsplit(partial(read_sidecars, finder.roots[0]), folder, split)
    raise ValueError(
        f"{folder} holds no JSON file, data.yaml, classes.txt, VOC's XML files, captions beside images, "
        "folder named train, or Sentences folder of Flickr30k Entities"
    )


def _unsplit(read: Callable[[], Dataset], source: Path, split: str | None) -> Dataset:
    if split is not None:
        raise SplitError(f"{source} has no splits, so give none")
    return read()


def _yolo_settings(folder: Path) -> Path | None:
    found = [
        x for x in files_in(folder, *yolo.SETTINGS) if re.search(r"(^|[\r\n])\W?names\W?\s*:", read_text(x))
    ]
    if len(found := [x for x in found if x.stem == "data"] or found) > 1:
        raise ValueError(f"{folder} holds {', '.join(x.name for x in found)}; give one of them")
    return found[0] if found else None


def check_images(dataset: Dataset) -> None:
    """Names every image that is missing, cannot be decoded, or is not of its annotated size when upright."""
    samples = list({(each.path, each.size): each for each in dataset.samples}.values())
    problems, alone = Problems(dataset.source), threading.Lock()
    with ThreadPoolExecutor(min(_THREADS, os.cpu_count() or 1), "visionkern-check") as threads:
        for first in range(0, len(samples), _AT_ONCE):
            faults = threads.map(lambda each: _fault(each, alone), samples[first : first + _AT_ONCE])
            problems.found += filter(None, faults)
    problems.raise_any()


def _fault(sample: Sample, alone: threading.Lock) -> str | None:
    path, size = sample.path, sample.size
    try:
        if not os.path.isfile(path):
            raise ValueError(f"{path} is missing; give the folder that holds the images")
        with alone if math.prod(shown_size(path)) > _LARGE else nullcontext():
            found = _decoded_size(path)
        if found != size:
            raise ValueError(
                f"{path} is {found[0]} x {found[1]} when upright, but is annotated as {size[0]} x {size[1]}; "
                + ("check its EXIF orientation" if found == size[::-1] else "use the image as labelled")
            )
    except (OSError, ValueError) as error:
        if out_of_memory(error):
            raise
        return f"image {sample.id}: {error}"
    return None


def _decoded_size(path: Path) -> tuple[int, int]:
    with suppress(Exception), open_image(path) as image:  # load_image then says what is wrong, if anything
        if image.draft("L", (1, 1)):  # a JPEG is read to its end for an eighth of its size
            image.load()
            return shown_size(path)
    return load_image(path).size
