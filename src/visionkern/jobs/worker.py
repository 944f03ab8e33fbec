"""Turns a run of a job's pictures into records, in one process."""

from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from PIL import Image

from ..data.pages import Pages, open_pages
from ..data.result import Result
from ..models.generative import Generative
from ..models.load import build
from ..models.source import identify
from .inputs import File, Inputs, Item, cause

# `Result.to_dict()`, with the `page`, or the `frame` and its `time`.
Record = dict[str, Any]

_AHEAD = 4  # pages or frames decoded before the model asks
_FORGET_EVERY = 32  # pictures; a job's never come again, so their keys and values would only fill the budget
_PREVIEW_SIDE = 1600


@dataclass(frozen=True)
class Job:
    inputs: Inputs
    model: str
    finding: dict[str, Any]  # the keywords of `identify`, with the commits
    loading: dict[str, Any]  # and of `build`
    task: str | None
    prompt: list[str] | None
    options: dict[str, Any]
    previews: Path | None
    stills: Path | None  # where pages and frames are saved, for a format that names an image file
    of_first_release: bool = False


class _Picture(NamedTuple):
    item: Item
    image: Path | Image.Image | None
    time: float | None = None
    error: str | None = None


class Worker:
    def __init__(self, job: Job) -> None:
        self._job, self._model = job, build(identify(job.model, **job.finding), **job.loading)
        if job.of_first_release:
            self._model._continue_first_release()
        self._model.predict_many([], job.prompt, task=job.task, **job.options)  # refuses a bad request now
        # One thread for good, as PDFium allows no more.
        self._decoder = ThreadPoolExecutor(1, "visionkern-decoder")
        self._open: tuple[File, Pages] | None = None

    def records(self, start: int, stop: int | None = None) -> Iterator[Record]:
        """Whatever else is written of a picture is there before its record is given."""
        job, taken = self._job, deque[_Picture]()

        def images() -> Iterator[Path | Image.Image | bytes]:
            for picture in self._pictures(job.inputs.items(start, stop)):
                taken.append(picture)
                yield picture.image or b""  # a bad one keeps its place

        results = self._model.predict_many(
            images(), job.prompt, task=job.task, on_error="record", **job.options
        )
        for number, result in enumerate(results, start + 1):
            yield self._record(taken.popleft(), result)
            if number % _FORGET_EVERY == 0 and isinstance(self._model, Generative):
                self._model.clear_cache()

    def _pictures(self, items: Iterator[Item]) -> Iterator[_Picture]:
        coming: deque[Future[_Picture]] = deque()
        for item in items:
            coming.append(self._decoder.submit(self._read, item))
            if len(coming) > _AHEAD:
                yield coming.popleft().result()
        yield from (each.result() for each in coming)

    def _read(self, item: Item) -> _Picture:
        """A plain image is left to the model's own reader."""
        file, path = item.file, self._job.inputs.path(item.file)
        if file.unit is None:
            return _Picture(item, None if file.error else path, error=file.error)
        try:
            if self._open and self._open[0] != file:
                self._open[1].close()
                self._open = None
            self._open = self._open or (file, open_pages(path, self._job.inputs.dpi))
            image = self._open[1].read(item.part)
        except (ImportError, MemoryError):
            raise
        except Exception as error:
            return _Picture(item, None, error=cause(error))
        if self._job.stills:
            image.save(self._job.stills / f"{item.stem}.jpg", quality=95)
        return _Picture(item, image, self._open[1].time)

    def _record(self, picture: _Picture, result: Result) -> Record:
        item, job = picture.item, self._job
        if result.error:
            folder = job.inputs.path(item.file).parent
            there = item.file.error or (folder.is_dir() and any(folder.iterdir()))
            if not there:  # as when a drive drops
                raise OSError(f"{folder} has gone; bring it back, and repeat the command to resume")
            result.error = picture.error or result.error.removeprefix(f"{result.source}: ")
        elif job.previews:
            drawn = result.plot()
            drawn.thumbnail((_PREVIEW_SIDE, _PREVIEW_SIDE))
            drawn.save(job.previews / f"{item.stem}.preview.jpg", quality=85)
        record = result.to_dict() | {"source": item.file.source}
        if item.file.unit:
            record[item.file.unit] = item.number
        return record | ({"time": picture.time} if item.file.unit == "frame" else {})
