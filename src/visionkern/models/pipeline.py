"""Keeps several images under way: a thread reads and resizes the next while the model works on others."""

import os
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol

from torch import Tensor

from ..data.errors import out_of_memory
from ..data.images import source_of
from ..data.result import Result
from ..engine.loop import Engine
from ..engine.request import Answer
from ..engine.ticket import Ticket
from . import reader
from .reader import Reader, Reading, pixel_bytes

BAD_INPUT = OSError, TypeError, ValueError  # what `on_error="record"` records, unless memory ran out


@dataclass
class Work:
    """One image's requests, for its owner to queue, and how its result follows from their answers."""

    finish: Callable[[list[Answer]], Result]
    engine: Engine | None = None
    tickets: Sequence[Ticket] = ()
    _unfinished: list[Ticket] = field(init=False, repr=False)  # as far as is known; the first comes last

    def __post_init__(self) -> None:
        self._unfinished = list(reversed(self.tickets))

    @property
    def open(self) -> bool:
        return bool(self.count_open(1))

    def count_open(self, most: int) -> int:
        """Up to `most`. A finished request is looked at once, so a step costs the same however many wait."""
        found: list[Ticket] = []
        while self._unfinished and len(found) < most:
            if not (ticket := self._unfinished.pop()).done:
                found.append(ticket)
        self._unfinished += reversed(found)
        return len(found)

    def renew(self) -> None:
        """The caller may have changed the module since the last result."""
        if self.engine:
            self.engine.renew(self.tickets)
            self.__post_init__()


class Stages(Protocol):
    batch_size: int

    def plan(self, image: Any, prompt: Any) -> Any: ...

    def detach(self, image: Any) -> Any:
        """A copy of an image in memory, which `prepare` takes in its place."""

    def prepare(self, image: Any) -> Any:
        """May run on another thread, and uses no torch op: those would start a second pool of threads."""

    def start(self, image: Any, prepared: Any, plan: Any) -> Work: ...

    def infer(self, work: Callable[[], Result]) -> Result: ...


@dataclass
class _Job:
    image: Any
    reading: Reading = field(default_factory=Reading)
    plan: Any = None
    held: int = 0  # bytes of the image, unless the caller holds it anyway
    work: Work | Exception | None = None


class Pipeline:
    """A `listed` source is read further ahead. Any other may reuse its buffer or file for the next image."""

    def __init__(self, stages: Stages, pairs: Iterator[tuple[Any, Any]], listed: bool, record: bool) -> None:
        self._stages, self._pairs, self._listed, self._record = stages, pairs, listed, record
        self._jobs: deque[_Job] = deque()
        self._reader = Reader()
        self._failure: Exception | None = None

    def results(self) -> Iterator[Result]:
        """Closing this cancels what is under way."""
        try:  # as `guard.finishing`, which cannot yield
            try:
                while self._refill():
                    yield self._next()
                if self._failure is not None:
                    raise self._failure
            finally:
                self._close()
        except BaseException:
            self._close()
            raise

    def _close(self) -> None:
        self._reader.close()
        for job in self._jobs:
            if isinstance(job.work, Work) and job.work.engine:
                job.work.engine.cancel(job.work.tickets)

    def _next(self) -> Result:
        result = self._stages.infer(self._finish_first)
        self._jobs.popleft()
        self._reader.readings.popleft()
        return result

    def _refill(self) -> bool:
        while self._failure is None and self._has_room():
            try:
                image, prompt = next(self._pairs)
            except StopIteration:
                break
            except Exception as error:  # the caller's iterators may fail too
                self._failure = error
            else:
                self._jobs.append(job := self._queued(image, prompt))
                self._reader.readings.append(job.reading)
        if len(self._jobs) > 1:
            self._reader.wake()
        return bool(self._jobs)

    def _has_room(self) -> bool:
        """For an image like the last, and its copy. The answer never depends on the reader's speed."""
        if not (jobs := self._jobs):
            return True
        if len(jobs) >= self._stages.batch_size * (2 if self._listed else 1):
            return False
        wanted = self._held() + 2 * jobs[-1].held
        if not self._listed:
            jobs[-1].reading.finish()
            wanted += self._reader.bytes + pixel_bytes(jobs[-1].reading.outcome)
        return wanted <= reader.MOST_BYTES

    def _held(self) -> int:
        return sum(job.held for job in self._jobs)

    def _queued(self, image: Any, prompt: Any) -> _Job:
        copied = isinstance(image, Tensor) or not (
            self._listed or isinstance(image, str | bytes | os.PathLike)
        )
        job = _Job(image, held=pixel_bytes(image) if copied or not self._listed else 0)
        try:
            job.plan = self._stages.plan(image, prompt)
            # It is read at once if there is no work to overlap, or no room for a copy.
            later = self._jobs and self._held() + 2 * job.held <= reader.MOST_BYTES
            source = self._stages.detach(image) if later and copied else image
            job.reading = Reading(partial(self._stages.prepare, source))
            if not later:
                job.reading.finish()
        except Exception as error:  # raised in its turn, after the results before it
            job.work = error
        return job

    def _start(self, job: _Job) -> Work | Exception:
        if job.work is None:
            try:
                read = job.reading.take()
                job.work = (
                    read if isinstance(read, Exception) else self._stages.start(job.image, read, job.plan)
                )
            except Exception as error:
                job.work = error
            if isinstance(job.work, Work) and job.work.engine:
                job.work.engine.queue(job.work.tickets)
        return job.work

    def _finish_first(self) -> Result:
        if isinstance(work := self._start(self._jobs[0]), Exception):
            return self._recorded(work)
        try:
            answers = self._answers(work)
        except BAD_INPUT as error:
            return self._recorded(error)
        return work.finish(answers)

    def _recorded(self, error: Exception) -> Result:
        if (memory := out_of_memory(error)) or not (self._record and isinstance(error, BAD_INPUT)):
            raise memory or error
        return Result(source_of(self._jobs[0].image), error=str(error))

    def _answers(self, work: Work) -> list[Answer]:
        work.renew()
        while work.engine and work.open:
            work.engine.step()
            # Others join after a step, which gives the reader time, yet batches never depend on its speed.
            room = self._stages.batch_size
            for job in self._jobs:
                if room > 0 and isinstance(other := self._start(job), Work):
                    room -= other.count_open(room)
        return [ticket.answer() for ticket in work.tickets]
