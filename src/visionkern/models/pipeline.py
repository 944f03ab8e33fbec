"""Keeps several images under way: a thread reads and resizes the next while the model works on others."""

import os
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Generic

from torch import Tensor

from ..data.errors import out_of_memory
from ..data.images import ImageLike, load_image, source_of
from ..data.result import Result
from . import reader
from .reader import Reader, Reading, pixel_bytes
from .steps import Call, Decoding, Encoded, Features, Frame, Output, Plan, Prompt, Work

BAD_INPUT = OSError, TypeError, ValueError  # what `on_error="record"` records, unless memory ran out


@dataclass
class _Job(Generic[Plan, Frame, Features, Output]):
    image: ImageLike | Encoded[Features]
    held: int  # bytes of the image, unless the caller holds it anyway
    work: Work[Plan, Frame, Features, Output] | Exception
    reading: Reading[Frame, Features] = field(default_factory=Reading)
    started: bool = False


class Pipeline(Generic[Plan, Frame, Features, Output]):
    """A `listed` source is read further ahead. Any other may reuse its buffer or file for the next image."""

    def __init__(
        self,
        call: Call[Plan, Frame, Features, Output],
        pairs: Iterator[tuple[ImageLike | Encoded[Features], Prompt]],
        listed: bool,
        record: bool,
    ) -> None:
        self._call, self._pairs, self._listed, self._record = call, pairs, listed, record
        self._jobs: deque[_Job[Plan, Frame, Features, Output]] = deque()
        self._reader = Reader[Frame, Features]()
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
            if isinstance(job.work, Work):
                job.work.cancel()

    def _next(self) -> Result:
        result = self._call.model._infer(self._finish_first)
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
        if len(jobs) >= self._call.batch_size * (2 if self._listed else 1):
            return False
        wanted = self._held() + 2 * jobs[-1].held
        if not self._listed:
            jobs[-1].reading.finish()
            wanted += self._reader.bytes + pixel_bytes(jobs[-1].reading.outcome)
        return wanted <= reader.MOST_BYTES

    def _held(self) -> int:
        return sum(job.held for job in self._jobs)

    def _queued(
        self, image: ImageLike | Encoded[Features], prompt: Prompt
    ) -> _Job[Plan, Frame, Features, Output]:
        copied = isinstance(image, Tensor) or not (
            self._listed or isinstance(image, str | bytes | os.PathLike)
        )
        held = pixel_bytes(image) if copied or not self._listed else 0
        try:
            work = Work(self._call, image, self._call.plan(image, prompt))
            # It is read at once if there is no work to overlap, or no room for a copy.
            later = self._jobs and self._held() + 2 * held <= reader.MOST_BYTES
            source = load_image(image) if later and copied and not isinstance(image, Encoded) else image
            reading = Reading(partial(self._call.prepare, source))
            if not later:
                reading.finish()
        except Exception as error:  # raised in its turn, after the results before it
            return _Job(image, held, error)
        return _Job(image, held, work, reading)

    def _start(self, job: _Job[Plan, Frame, Features, Output]) -> Decoding[object] | None:
        if isinstance(job.work, Work) and not job.started:
            job.started = True
            try:
                if isinstance(read := job.reading.take(), Exception):
                    job.work = read
                else:
                    job.work.start(read)
            except Exception as error:
                job.work = error
        return job.work.decoding if isinstance(job.work, Work) else None

    def _finish_first(self) -> Result:
        decoding = self._start(first := self._jobs[0])
        if isinstance(first.work, Exception):
            return self._recorded(first.work)
        try:
            if decoding:
                self._wait(decoding)
        except BAD_INPUT as error:
            return self._recorded(error)
        return first.work.finish()

    def _recorded(self, error: Exception) -> Result:
        if (memory := out_of_memory(error)) or not (self._record and isinstance(error, BAD_INPUT)):
            raise memory or error
        return Result(source_of(self._jobs[0].image), error=str(error))

    def _wait(self, decoding: Decoding[object]) -> None:
        """Raises the error of a request that failed."""
        decoding.renew()
        while decoding.open:
            decoding.engine.step()
            # Others join after a step, which gives the reader time, yet batches never depend on its speed.
            room = self._call.batch_size
            for job in self._jobs:
                if room > 0 and (other := self._start(job)):
                    room -= other.count_open(room)
        decoding.answers()
