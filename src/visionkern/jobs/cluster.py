"""The same records from Ray, with a worker in each of its actors."""

import logging
import os
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import islice
from typing import Any, NamedTuple

import torch

from ..extras import needs_extra
from .inputs import Item
from .job import Job
from .journal import Record
from .worker import SHARE, Worker, failure

_CORES = 4  # of a worker, by default
_TRIES = 3


class _Actor:
    def __init__(self, job: Job, threads: int) -> None:
        torch.set_num_threads(threads)
        self._job = job

    def load(self) -> list[str]:
        self._worker = Worker(self._job)
        return self._worker.classes

    def records(self, items: list[Item]) -> list[Record]:
        return [record for _, record in self._worker.records(items)]


class _Call(NamedTuple):
    actor: Any
    items: list[Item]  # none while the actor loads
    deaths: int  # of the workers that had this share, or that were loading in this one's place


class Cluster:
    """Joins the cluster that RAY_ADDRESS names or that runs here, and otherwise starts one."""

    def __init__(self, job: Job, workers: int | None, pictures: int) -> None:
        os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
        with needs_extra("ray", "--ray"):
            import ray

        self._ray, self._calls, self._idle = ray, dict[Any, _Call](), list[Any]()
        self._again: deque[tuple[list[Item], int]] = deque()  # shares whose worker died, with their deaths
        self.classes: list[str] = []
        ray.init(include_dashboard=False, logging_level=logging.ERROR, log_to_driver=False)
        try:
            nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
            workers, cores, gpus = _shares(nodes, job.loading.get("device"), workers)
            self._size = max(1, min(SHARE, -(-pictures // workers)))
            self._arguments = replace(job, loading=job.loading | {"device": "cuda" if gpus else "cpu"}), cores
            self._actors = ray.remote(_Actor).options(num_cpus=cores, num_gpus=gpus)
            for _ in range(max(1, min(workers, pictures))):
                self._start(0)
            while not self._idle:
                self._collect()
        except BaseException:
            self.close()
            raise

    def records(self, items: Iterable[Item]) -> Iterator[tuple[Item, Record]]:
        """As they are finished, which is in no order."""
        items = iter(items)
        while True:
            while self._idle:
                share, deaths = self._again.popleft() if self._again else (list(islice(items, self._size)), 0)
                if not share:
                    break
                actor = self._idle.pop()
                self._calls[actor.records.remote(share)] = _Call(actor, share, deaths)
            if self._idle and not any(call.items for call in self._calls.values()):
                return
            yield from self._collect()

    def close(self) -> None:
        self._ray.shutdown()

    def _start(self, deaths: int) -> None:
        actor = self._actors.remote(*self._arguments)
        self._calls[actor.load.remote()] = _Call(actor, [], deaths)

    def _collect(self) -> list[tuple[Item, Record]]:
        """Waits for the next call to end."""
        (done,), _ = self._ray.wait(list(self._calls))
        call, errors = self._calls.pop(done), self._ray.exceptions
        try:
            answer = self._ray.get(done)
        except errors.RayTaskError as error:  # Ray would bury the user's mistake in its tracebacks
            raise error.cause from None
        except errors.RayError as error:
            self._ray.kill(call.actor)
            return self._after_death(call, str(error).strip())
        self._idle.append(call.actor)
        if not call.items:
            self.classes = answer
        return list(zip(call.items, answer, strict=False))

    def _after_death(self, call: _Call, cause: str) -> list[tuple[Item, Record]]:
        deaths = call.deaths + 1
        if not call.items and deaths == _TRIES:
            raise OSError(f"Ray's workers die as they load; try fewer --workers: {cause:.300}")
        self._start(0 if call.items else deaths)
        if deaths < _TRIES:
            self._again += [(call.items, deaths)] if call.items else []
        elif len(call.items) > 1:
            self._again += [([item], 0) for item in call.items]
        else:
            return [(call.items[0], failure(call.items[0], f"its worker died {_TRIES} times"))]
        return []


def _shares(nodes: list[dict[str, float]], device: str | None, workers: int | None) -> tuple[int, int, int]:
    """The number of workers, and the cores and GPUs of each. Ray would wait forever for what is not there."""
    if device not in (None, "cpu", "cuda"):
        raise ValueError(f"with --ray, --device is cpu or cuda, not {device!r}")
    sizes = [(int(node.get("CPU", 0)), int(node.get("GPU", 0))) for node in nodes]
    gpus = int(device == "cuda" or (device is None and any(cards for _, cards in sizes)))

    def room(cores: int) -> int:
        return sum(min(cpus // cores, cards) if gpus else cpus // cores for cpus, cards in sizes)

    workers = workers or max(1, room(1 if gpus else _CORES))
    if workers > room(1):
        raise ValueError(f"Ray has {'GPUs' if gpus else 'cores'} for {room(1)} workers, not {workers}")
    most = max(cpus for cpus, _ in sizes)
    return workers, next(cores for cores in range(most, 0, -1) if room(cores) >= workers), gpus
