"""The one thread that runs the model. Requests join the engine's batch and leave it between its steps."""

import threading
import time
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from queue import SimpleQueue
from typing import Any

from ...data.result import Result
from ...engine.ticket import Ticket
from ...models.pipeline import Work
from ...models.predictor import Call, Predictor, Prompt


@dataclass(eq=False)
class Job:
    call: Call
    prompt: Prompt
    prepared: Any  # by `call.prepare`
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
        while job := self._arrivals.get():
            jobs = deque([job])
            try:
                self._model._infer(partial(self._while_busy, jobs))
            except Exception as error:  # no request's own fault
                for each in *jobs, *self._running:
                    self._settle(each, error)

    def _while_busy(self, jobs: deque[Job]) -> None:
        while jobs or self._running:
            while jobs:
                self._start(jobs[0])
                jobs.popleft()
                self._collect()
            if engine := next((work.engine for work in self._running.values()), None):
                engine.step()
                self._collect()
            for _ in range(self._arrivals.qsize()):
                if job := self._arrivals.get():
                    jobs.append(job)
                else:
                    self._arrivals.put(None)

    def _start(self, job: Job) -> None:
        if job.done.cancelled():
            return
        try:
            job.started = time.perf_counter()
            plan = job.call.plan(None, job.prompt)
            job.planned = time.perf_counter()
            self._running[job] = Work(lambda _: Result())  # it counts as running from here
            self._running[job] = work = job.call.start(b"", job.prepared, plan)
            job.tickets, job.prepared = work.tickets, None
            if work.engine:  # or a request with many names would hold up all that follow
                work.engine.interleave(work.tickets)
            job.submitted = time.perf_counter()
        except Exception as error:
            self._settle(job, error)
        with suppress(InvalidStateError):
            job.begun.set_result(None)

    def _collect(self) -> None:
        for job, work in list(self._running.items()):
            if job.done.cancelled() or not work.open:
                job.generated = time.perf_counter()
                try:
                    result = None if job.done.cancelled() else work.finish([x.answer() for x in work.tickets])
                    self._settle(job, result)
                except Exception as error:
                    self._settle(job, error)

    def _settle(self, job: Job, outcome: Result | Exception | None) -> None:
        if (work := self._running.pop(job, None)) and work.engine:
            work.engine.cancel(work.tickets)
        job.finished = time.perf_counter()
        with suppress(InvalidStateError):
            job.begun.set_result(None)
        with suppress(InvalidStateError):  # its client has left
            if isinstance(outcome, Exception):
                job.done.set_exception(outcome)
            elif outcome is not None:
                job.done.set_result(outcome)
