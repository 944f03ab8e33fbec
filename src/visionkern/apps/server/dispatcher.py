"""The one thread that runs the model. Requests join the engine's batch and leave it between its steps."""

import threading
import time
from collections import deque
from collections.abc import Iterable, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from queue import SimpleQueue
from typing import Generic

import torch

from ...data.result import Result
from ...engine.ticket import Ticket
from ...models.predictor import Predictor
from ...models.steps import Call, Features, Frame, Output, Plan, Prepared, Prompt, Work, start


@dataclass(eq=False)
class Job(Generic[Plan, Frame, Features, Output]):
    call: Call[Plan, Frame, Features, Output]
    prompt: Prompt
    prepared: Prepared[Frame, Features] | None
    begun: "Future[None]" = field(default_factory=Future)  # once `prepared` has been let go
    done: "Future[Result]" = field(default_factory=Future)
    tickets: Sequence[Ticket] = ()
    # When the model turned to it, had read its prompt, queued its queries, generated them, and was done.
    started: float = 0
    planned: float = 0
    submitted: float = 0
    generated: float = 0
    finished: float = 0

    def drop(self) -> None:
        """Its image is freed at once, and the rest at the engine's next step."""
        self.done.cancel()
        self.prepared = None


class Dispatcher:
    def __init__(self, model: Predictor) -> None:
        self._model = model
        self._arrivals: SimpleQueue[Job | None] = SimpleQueue()
        self._running: dict[Job, Work] = {}
        self._thread = threading.Thread(target=self._serve, name="visionkern-model", daemon=True)
        self._thread.start()

    @property
    def running(self) -> int:
        return len(self._running)

    def submit(self, job: Job) -> None:
        self._arrivals.put(job)

    def close(self) -> None:
        """Waits for what was submitted."""
        self._arrivals.put(None)
        self._thread.join()

    def _serve(self) -> None:
        if self._model.device.type == "cuda":  # a new thread would open the first card too
            torch.cuda.set_device(self._model.device)
        while job := self._arrivals.get():
            jobs = deque([job])
            try:
                self._model._infer(partial(self._while_busy, jobs))
            except Exception as error:  # no request's own fault
                for each in *jobs, *self._running:
                    self._settle(each, error)

    def _while_busy(self, jobs: deque[Job]) -> None:
        while jobs or self._running:
            self._start(jobs)
            jobs.clear()
            self._collect()
            if decoding := next((work.decoding for work in self._running.values()), None):
                decoding.engine.step()
                self._collect()
            for _ in range(self._arrivals.qsize()):
                if job := self._arrivals.get():
                    jobs.append(job)
                else:
                    self._arrivals.put(None)

    def _start(self, jobs: Iterable[Job]) -> None:
        """All that arrived during the last pass, so that a detector's batches grow with the load."""
        ready: dict[Job, tuple[Work, Prepared]] = {}
        for job in jobs:
            if job.done.cancelled() or (prepared := job.prepared) is None:
                continue
            try:
                job.started = time.perf_counter()
                self._running[job] = work = Work(job.call, b"", job.call.plan(None, job.prompt))
                job.planned, ready[job] = time.perf_counter(), (work, prepared)
                if work.group(prepared) is None:
                    self._submit({job: ready.pop(job)})
                    self._collect(job)
            except Exception as error:
                self._settle(job, error)
        self._submit(ready)

    def _submit(self, ready: dict[Job, tuple[Work, Prepared]]) -> None:
        # Unless they take turns, a request with many names holds up all others.
        failures = start(ready.values(), interleave=True)
        for job, (work, _) in ready.items():
            job.tickets, job.prepared = work.decoding.tickets if work.decoding else (), None
            job.submitted = time.perf_counter()
            if work in failures:
                self._settle(job, failures[work])
            with suppress(InvalidStateError):
                job.begun.set_result(None)

    def _collect(self, *jobs: Job) -> None:
        """By default, of all."""
        for job in jobs or list(self._running):
            if (work := self._running.get(job)) is None:
                continue
            if job.done.cancelled() or not (work.decoding and work.decoding.open):
                job.generated = time.perf_counter()
                try:
                    self._settle(job, None if job.done.cancelled() else work.finish())
                except Exception as error:
                    self._settle(job, error)

    def _settle(self, job: Job, outcome: Result | Exception | None) -> None:
        if work := self._running.pop(job, None):
            work.cancel()
        job.finished = time.perf_counter()
        with suppress(InvalidStateError):  # its client has left
            if isinstance(outcome, Exception):
                job.done.set_exception(outcome)
            elif outcome is not None:
                job.done.set_result(outcome)
        with suppress(InvalidStateError):  # last, or a stream would start for a request that has failed
            job.begun.set_result(None)
