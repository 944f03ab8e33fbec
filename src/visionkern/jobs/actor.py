"""A worker in another process, and what a job asks of those who start such processes."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import torch

from ..data.inputs import Item
from ..models.steps import Call
from .job import Job
from .journal import Record
from .worker import Worker


class Loaded(NamedTuple):
    classes: list[str]
    batch_size: int


class Died(NamedTuple):
    cause: str


class Actor:
    def load(self, job: Job, threads: int) -> Loaded:
        torch.set_num_threads(threads)
        self._worker = worker = Worker(job)
        call = Call(worker._models[0], None, {"batch_size": job.options.get("batch_size")})
        return Loaded(worker.classes, call.batch_size)

    def records(self, items: list[Item]) -> list[Record]:
        return [record for _, record in self._worker.records(items)]


class Actors(Protocol):
    """Each has a number, which its successor takes over, and has one call under way at most."""

    flag: str  # that sets how many there are

    def plan(self, job: Job) -> Sequence[tuple[Job, int]]:
        """The arguments of each actor's `load`."""

    def start(self, number: int) -> None: ...

    def call(self, number: int, method: str, *arguments: Any) -> None: ...

    def wait(self) -> tuple[int, Any]:
        """The actor of the next call to end, with its answer or `Died`. The call's error is raised."""

    def close(self) -> None: ...
