"""Keeps several images under way: threads read the next while the model works on others."""

import os
from collections import deque
from collections.abc import Generator, Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from typing import Generic

import torch
from torch import Tensor

from ..data.errors import out_of_memory
from ..data.images import DeviceImage, ImageLike, snapshot, source_of
from ..data.result import Result
from ..ops.backend import on_gpu
from . import reader
from .reader import Reader, Reading, pixel_bytes
from .steps import (
    Call,
    Decoding,
    Encoded,
    Features,
    Frame,
    Output,
    Plan,
    Prepared,
    Prompt,
    Work,
    read_picture,
    read_prompt,
    start,
)

BAD_INPUT = OSError, TypeError, ValueError  # what `on_error="record"` records, unless memory ran out

_MOST_READERS = 16


@dataclass(eq=False)
class _Job(Generic[Plan, Frame, Features, Output]):
    image: ImageLike | Encoded[Features]
    work: Work[Plan, Frame, Features, Output] | Exception
    held: int = 0  # bytes of the image, unless the caller holds it anyway
    reading: Reading[Frame, Features] = field(default_factory=Reading)
    started: bool = False


class Pipeline(Generic[Plan, Frame, Features, Output]):
    """A `listed` source is read further ahead. Any other may reuse its buffer or file for the next image.

    A detector takes a window of images at a time, and sorts it into batches. On a GPU, the next window starts
    before the results of the last are awaited.
    """

    def __init__(
        self,
        call: Call[Plan, Frame, Features, Output],
        pairs: Iterator[tuple[ImageLike | Encoded[Features], Prompt]],
        listed: bool,
        record: bool,
    ) -> None:
        self._call, self._pairs, self._listed, self._record = call, pairs, listed, record
        gpu, size = on_gpu(call.device), call.batch_size
        self._window = 2 * size if listed else max(1, size // 2)
        self._most_jobs = (3 if gpu else 1) * self._window if listed else size
        self._jobs: deque[_Job[Plan, Frame, Features, Output]] = deque()
        self._windows = deque[int]()  # the lengths of those that have started
        self._most_windows, self._held = 2 if gpu else 1, 0
        self._most_bytes = reader.MOST_BYTES * (2 if gpu else 1)  # a window, and on a GPU the next
        self._planned: tuple[list[str], Plan] | None = None
        # On a CPU, the model has every core.
        self._reader = Reader[Frame, Features](min(torch.get_num_threads(), _MOST_READERS) if gpu else 0)
        self._failure: Exception | None = None

    def results(self) -> Generator[Result, None, None]:
        """Closing this cancels what is under way."""
        try:  # as `guard.finishing`, which cannot yield
            try:
                while self._refill():
                    found = deque[Result]()
                    try:
                        self._call.model._infer(partial(self._finish_some, found))
                    except Exception as error:  # raised after the results before it
                        self._failure = error
                        self._close()
                    while found:
                        yield found.popleft()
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
        self._jobs.clear()

    def _refill(self) -> bool:
        self._planned = None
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
                self._held += job.held
        self._reader.room = self._most_bytes - self._held
        if len(self._jobs) > 1:
            self._reader.wake()
        return bool(self._jobs)

    def _has_room(self) -> bool:
        """For an image like the last, and its copy. The answer never depends on the reader's speed."""
        if not (jobs := self._jobs):
            return True
        return len(jobs) < self._most_jobs and self._held + 2 * jobs[-1].held <= reader.MOST_BYTES

    def _plan(self, image: object, prompt: Prompt) -> Plan:
        if isinstance(image, Encoded):
            return self._call.plan(image, prompt)
        if (texts := read_prompt(prompt)) != (self._planned and self._planned[0]):
            self._planned = texts, self._call.plan(None, prompt)
        assert self._planned is not None
        return self._planned[1]

    def _queued(
        self, image: ImageLike | Encoded[Features], prompt: Prompt
    ) -> _Job[Plan, Frame, Features, Output]:
        try:
            job = _Job(image, Work(self._call, image, self._plan(image, prompt)))
            source = self._kept(image)
            job.reading = Reading(partial(self._call.prepare, image if source is None else source))
            if at_once := source is None or isinstance(source, DeviceImage):  # on the caller's stream
                job.reading.finish()
            own = pixel_bytes(
                job.reading.outcome if at_once else None if source is image else source, tensors=False
            )
            job.held = max(own, 0 if self._listed else pixel_bytes(image))
        except Exception as error:  # raised in its turn, after the results before it
            return _Job(image, error, 0 if self._listed else pixel_bytes(image))
        return job

    def _kept(
        self, image: ImageLike | Encoded[Features]
    ) -> ImageLike | DeviceImage | Encoded[Features] | None:
        """What a thread can read later. None if there is no work to overlap, or no room for a copy."""
        room = (reader.MOST_BYTES - self._held) // 2
        if isinstance(image, Tensor) and on_gpu(self._call.device) and image.device == self._call.device:
            return read_picture(image, self._call.device, copy=not self._listed)
        if isinstance(image, Encoded | bytes) or (self._listed and not isinstance(image, Tensor)):
            return image
        if not self._jobs or pixel_bytes(image) > room:
            return None
        return (
            snapshot(image, room)
            if isinstance(image, str | os.PathLike)
            else read_picture(image, self._call.device)
        )

    def _start_window(self, first: int, most: int) -> tuple[int, bool]:
        """Starts jobs up to one that cannot be batched. Gives their count, and whether all could."""
        ready: list[tuple[Work, Prepared]] = []
        jobs, count, size, batched = {}, 0, 0, True
        for job in islice(self._jobs, first, first + most):
            count, started, job.started = count + 1, job.started, True
            if started or isinstance(work := job.work, Exception):
                batched = batched and bool(ready)
            elif isinstance(read := job.reading.take(), Exception):
                job.work, batched = read, batched and bool(ready)
            else:
                ready.append((work, read))
                jobs[work], size, batched = job, size + pixel_bytes(read), work.group(read) is not None
                self._reader.room = self._most_bytes - self._held - size
            if not batched or size >= reader.MOST_BYTES:
                break
        for work, error in start(ready).items():
            jobs[work].work = error
        ready.clear()
        self._reader.room = self._most_bytes - self._held
        if batched and len(self._jobs) > 1:
            self._reader.wake()
        return count, batched

    def _finish_some(self, found: deque[Result]) -> None:
        while len(self._windows) < self._most_windows and (first := sum(self._windows)) < len(self._jobs):
            count, batched = self._start_window(first, self._window)
            self._windows.append(count)
            if not batched:
                break
        for _ in range(self._windows.popleft()):
            found.append(self._finish_first())
            self._held -= self._jobs.popleft().held
            self._reader.readings.popleft()

    def _finish_first(self) -> Result:
        if isinstance(work := self._jobs[0].work, Exception):
            return self._recorded(work)
        try:
            if work.decoding:
                self._wait(work.decoding)
        except BAD_INPUT as error:
            return self._recorded(error)
        return work.finish()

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
            for index, job in enumerate(self._jobs):
                if room <= 0:
                    break
                if not job.started:
                    self._start_window(index, 1)
                if isinstance(job.work, Work) and job.work.decoding:
                    room -= job.work.decoding.count_open(room)
        decoding.answers()
