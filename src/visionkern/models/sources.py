"""A model over the pictures of folders, videos and PDFs."""

import os
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from PIL import Image

from ..checks import expect_number
from ..data.images import source_of
from ..data.inputs import Item, find_inputs
from ..data.pages import VIDEO_SUFFIXES
from ..data.reader import Picture, Reader
from ..data.result import Result

Predict = Callable[[Iterable[Path | Image.Image | bytes]], Iterator[Result]]


def predicted(
    predict: Predict, pictures: Iterable[Picture], record: bool = True
) -> Iterator[tuple[Item, Result]]:
    """Each result says where its picture is. Without `record`, one that was not decoded is an error."""
    taken = deque[Picture]()

    def image_of(picture: Picture) -> Path | Image.Image | bytes:
        if picture.error and not record:
            raise ValueError(f"{picture.item}: {picture.error}")
        taken.append(picture._replace(image=None))
        return picture.image or b""  # a bad one keeps its place

    def placed(result: Result) -> tuple[Item, Result]:
        item, _, result.time, error = taken.popleft()
        result.source, result.error = item.file.source, error or result.error
        if result.error:
            result.error = result.error.replace(item.file.path, item.file.source)
        vars(result).update(item.place)
        return item, result

    # Loops would keep the last picture alive while the next is decoded.
    return map(placed, predict(map(image_of, pictures)))


@contextmanager
def one_image(given: object) -> Iterator[None]:
    """If it cannot be read, and looks like what something else takes, the error says so."""
    try:
        yield
    except (OSError, TypeError, ValueError) as error:
        name = source_of(given) or ""
        paged = name.lower().endswith((".pdf", *VIDEO_SUFFIXES))
        if "://" in name:
            hint = "download it first, or give it to `visionkern run`"
        elif isinstance(given, list | tuple) or paged or "*" in name or os.path.isdir(name):
            hint = "predict takes one image, and predict_many a list, a folder, a glob, a video or a PDF"
        else:
            raise
        raise type(error)(f"{error}; {hint}") from None


def expect_reading(every: int, dpi: float) -> None:
    expect_number("every", every, 1, whole=True)
    expect_number("dpi", dpi, 1, 2400)


def results_of(predict: Predict, source: str, every: int, dpi: float, record: bool) -> Iterator[Result]:
    expect_reading(every, dpi)
    inputs = find_inputs([source], (), every, dpi)
    for note in inputs.notes():
        warnings.warn(note, stacklevel=3)

    def results() -> Iterator[Result]:
        with closing(Reader(dpi)) as reader:
            yield from map(lambda found: found[1], predicted(predict, reader.pictures(iter(inputs)), record))  # noqa: C417

    return results()
