"""Turns some of a job's pictures into records, in one process."""

from collections.abc import Iterable, Iterator
from functools import partial
from itertools import islice
from pathlib import Path

from ..data import output
from ..data.dataset import Sample
from ..data.inputs import Item, has_gone
from ..data.reader import Reader
from ..data.result import Result
from ..labelling.captions import label
from ..labelling.proposals import expect_detector
from ..labelling.rescoring import Clip
from ..labelling.selection import Rules
from ..models.generative import Generative
from ..models.load import build, build_any_family, read_device
from ..models.sources import predicted
from .job import Job
from .journal import Record, still_of

# Of pictures. Each model of a vote has its turn on so many, and then a CPU frees what is cached of them,
# since a job's pictures never come again.
SHARE = 32
_PREVIEW_SIDE = 1600


class Worker:
    def __init__(self, job: Job) -> None:
        """Loads the models, and refuses a bad request."""
        self._job, self._models = job, []
        for source in job.sources():
            model = (build_any_family if job.rules else build)(source, **job.loading, frozen=True)
            self._models.append(model)
            if job.of_first_release:
                model._continue_first_release()
            if job.rules:
                expect_detector(model, source.name, job.phrase)
            else:
                model.predict_many([], job.prompt, task=job.task, **job.options)
        self._clip = Clip(job.clip, read_device(job.loading.get("device"))) if job.clip else None
        self._reader = Reader(job.dpi, partial(still_of, job.stills) if job.stills else None)

    @property
    def classes(self) -> list[str]:
        """The names that were asked for, or else all those of a model that has its own."""
        job, model = self._job, self._models[0]
        if job.prompt:
            return job.prompt if job.task in (None, "detect", "segment") else []
        return model.classes or []

    def records(self, items: Iterable[Item]) -> Iterator[tuple[Item, Record]]:
        """Whatever else is written of a picture is there before its record is given."""
        rules = self._job.rules
        found = self._voted(iter(items), rules) if rules else self._predicted(iter(items))
        for number, (item, record) in enumerate(found, 1):
            if record.get("error"):
                if has_gone(folder := Path(item.file.path).parent):
                    raise OSError(f"{folder} has gone; bring it back, and repeat the command to resume")
                record = failure(item, record["error"].removeprefix(f"{item.file.path}: "))
            yield item, record
            for model in self._models if number % SHARE == 0 else ():
                if isinstance(model, Generative) and model.device.type == "cpu":
                    model.clear_cache()

    def close(self) -> None:
        self._reader.close()

    def _voted(self, items: Iterator[Item], rules: Rules) -> Iterator[tuple[Item, Record]]:
        while share := list(islice(items, SHARE)):
            samples = [Sample(0, Path(x.file.path), (0, 0), (), x.file.caption) for x in share]
            yield from zip(
                share, label(samples, self._models, self._clip, rules, self._job.options), strict=True
            )

    def _predicted(self, items: Iterator[Item]) -> Iterator[tuple[Item, Record]]:
        job = self._job

        def record_of(found: tuple[Item, Result]) -> tuple[Item, Record]:
            item, result = found
            if job.previews and not result.error:
                self._preview(result, item, job.previews)
            return item, result.to_dict() | ({"time": result.time} if item.file.unit == "frame" else {})

        predict = partial(self._models[0].predict_many, prompt=job.prompt, task=job.task, on_error="record")
        return map(record_of, predicted(partial(predict, **job.options), self._reader.pictures(items)))

    def _preview(self, result: Result, item: Item, folder: Path) -> None:
        drawn = result.plot()
        drawn.thumbnail((_PREVIEW_SIDE, _PREVIEW_SIDE))
        content, first = output.encoded(drawn, ".jpg", quality=85), folder / f"{item.stem}.preview.jpg"
        if not (first.is_file() and first.read_bytes() == content):  # as it is after a kill
            output.write_file(
                content, output.numbered(folder, item.stem, ".preview.jpg"), self._job.overwrite
            )


def failure(item: Item, error: str) -> Record:
    record = Result(error=error).to_dict() | item.place
    return record | ({"time": None} if item.file.unit == "frame" else {})
