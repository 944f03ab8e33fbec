"""Reads a labelled data set of any format that we know, and checks it before anything runs."""

import math
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, suppress
from pathlib import Path

from .coco import read_coco
from .dataset import Dataset, Sample
from .errors import out_of_memory
from .fields import Problems
from .flickr import read_flickr
from .folders import NamedImages
from .images import load_image, open_image, shown_size

PathLike = str | os.PathLike[str]

_THREADS, _AT_ONCE = 16, 1024
_LARGE = 16_000_000  # pixels; such images are decoded one at a time


def read_dataset(
    path: PathLike, images: PathLike | None = None, split: str | None = None, *, literal: bool = False
) -> Dataset:
    """Reads COCO, LVIS or MDETR JSON, a folder that holds `<split>.json`, or a Flickr30k Entities folder.

    `images` is the folder of the images: by default `images/` beside the file, or else the file's folder.
    `split` picks a folder's file or list, or a file's images by their `split` field.
    `literal` ignores what CVAT and Roboflow mean by COCO's fields, to resume a run that 0.1.0 began.
    One ValueError names every bad annotation. No image is decoded: `check_images` does that.
    """
    path = Path(path).expanduser()
    finder = NamedImages(path if path.is_dir() else path.parent, images)
    if not path.is_dir():
        dataset = read_coco(path, finder, split, literal)
    elif (path / "Sentences").is_dir():
        dataset = read_flickr(path, finder, split)
    elif split is not None and (path / f"{split}.json").is_file():
        dataset = read_coco(path / f"{split}.json", finder, None, literal)
    else:
        dataset = read_coco(_only_file(path, split), finder, split, literal)
    if not dataset.samples:
        raise ValueError(f"{dataset.source} lists no images")
    return dataset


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


def _only_file(folder: Path, split: str | None) -> Path:
    files = sorted(folder.glob("[!.]*.json"))
    if not files:
        raise ValueError(f"{folder} holds no JSON file, nor the Sentences folder of Flickr30k Entities")
    if len(files) > 1:
        missing = "" if split is None else f"no {split}.json, but "
        names = ", ".join(file.name for file in files)
        raise ValueError(f"{folder} holds {missing}{names}; give one of them, or its name as the split")
    return files[0]
