"""Keeps several images under way: a thread reads and resizes the next while the model works on others."""

import os
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, replace
from typing import Any, Protocol

from torch import Tensor

from ..data.images import source_of
from ..data.result import Result
from ..engine.loop import Engine
from ..engine.request import Answer
from ..engine.ticket import Ticket

BAD_INPUT = OSError, TypeError, ValueError  # what `on_error="record"` records


@dataclass(frozen=True)
class Work:
    """One image's requests in an engine, if it has any, and how its result follows from their answers."""

    finish: Callable[[list[Answer]], Result]
    engine: Engine | None = None
    tickets: Sequence[Ticket] = ()

    @property
    def open(self) -> int:
        return sum(not ticket.done for ticket in self.tickets)


class Stages(Protocol):
    batch_size: int

    def plan(self, image: Any, prompt: Any) -> Any: ...

    def detach(self, image: Any) -> Any:
        """A copy of an image in memory, which `prepare` takes in its place."""

    def prepare(self, image: Any) -> Any:
        """May run on another thread, and uses no torch op: those would start a second pool of threads."""

    def start(self, image: Any, prepared: Any, plan: Any) -> Work: ...

    def inference(self) -> AbstractContextManager[None]: ...


@dataclass
class _Job:
    image: Any
    plan: Any
    prepared: "Future[Any]"
    work: Work | Exception | None = None


class Pipeline:
    """A `listed` source is read further ahead. Any other may reuse its buffer or file for the next image."""

    def __init__(self, stages: Stages, pairs: Iterator[tuple[Any, Any]], listed: bool, record: bool) -> None:
        self._stages, self._pairs, self._listed, self._record = stages, pairs, listed, record
        self._jobs: deque[_Job] = deque()
        self._reader = ThreadPoolExecutor(1, "visionkern-reader")
        self._failure: Exception | None = None

    def results(self) -> Iterator[Result]:
        """Closing this cancels what is under way."""
        try:
            while self._refill():
                with self._stages.inference():
                    result = self._finish_first()
                self._jobs.popleft()
                yield result
            if self._failure is not None:
                raise self._failure
        finally:
            self._reader.shutdown(wait=False, cancel_futures=True)
            for job in self._jobs:
                if isinstance(job.work, Work) and job.work.engine:
                    job.work.engine.cancel(job.work.tickets)

    def _refill(self) -> bool:
        jobs = self._jobs
        while self._failure is None and len(jobs) < self._stages.batch_size * (2 if self._listed else 1):
            if jobs and not self._listed:
                wait([jobs[-1].prepared])
            try:
                image, prompt = next(self._pairs)
            except StopIteration:
                break
            except Exception as error:  # the caller's iterators may fail too
                self._failure = error
            else:
                jobs.append(self._queued(image, prompt))
        return bool(jobs)

    def _queued(self, image: Any, prompt: Any) -> _Job:
        job = _Job(image, None, Future())
        try:
            job.plan = self._stages.plan(image, prompt)
            if self._jobs:  # or else there is no work for the reading to overlap
                lasts = self._listed or isinstance(image, str | bytes | os.PathLike)
                if isinstance(image, Tensor) or not lasts:
                    image = self._stages.detach(image)
                with suppress(RuntimeError):  # no thread can start once the main one has ended
                    return replace(job, prepared=self._reader.submit(self._stages.prepare, image))
            job.prepared.set_result(self._stages.prepare(image))
        except Exception as error:  # raised in its turn, after the results before it
            job.prepared.set_exception(error)
        return job

    def _start(self, job: _Job) -> Work | Exception:
        if job.work is None:
            try:
                job.work = self._stages.start(job.image, job.prepared.result(), job.plan)
            except Exception as error:
                job.work = error
        return job.work

    def _finish_first(self) -> Result:
        try:
            if isinstance(work := self._start(self._jobs[0]), Exception):
                raise work
            answers = self._answers(work)
        except BAD_INPUT as error:
            if not self._record:
                raise
            return Result(source_of(self._jobs[0].image), error=str(error))
        return work.finish(answers)

    def _answers(self, work: Work) -> list[Answer]:
        if work.engine:
            work.engine.renew(work.tickets)  # the caller may have changed the module since the last result
        while work.engine and work.open:
            work.engine.step()
            # Others join after a step, which gives the reader time, yet batches never depend on its speed.
            room = self._stages.batch_size
            for job in self._jobs:
                if room > 0 and isinstance(other := self._start(job), Work):
                    room -= other.open
        return [ticket.answer() for ticket in work.tickets]
