"""A job's actors on Ray."""

import logging
import os
from typing import Any

from ..extras import needs_extra
from .actor import Actor, Died
from .job import Job

_CORES = 4  # of a worker, by default


class RayActors:
    """Joins the cluster that RAY_ADDRESS names or that runs here, and otherwise starts one."""

    flag = "--workers"

    def __init__(self, workers: int | None) -> None:
        os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
        with needs_extra("ray", "--ray"):
            import ray

        self._ray, self._workers = ray, workers
        self._actors, self._calls = dict[int, Any](), dict[Any, int]()

    def plan(self, job: Job) -> list[tuple[Job, int]]:
        self._ray.init(include_dashboard=False, logging_level=logging.ERROR, log_to_driver=False)
        nodes = [node["Resources"] for node in self._ray.nodes() if node["Alive"]]
        workers, cores, gpus = _resources(nodes, job.loading.get("device"), self._workers)
        self._class = self._ray.remote(Actor).options(num_cpus=cores, num_gpus=gpus)
        return [(job.on("cuda" if gpus else "cpu"), cores)] * workers

    def start(self, number: int) -> None:
        self._actors[number] = self._class.remote()

    def call(self, number: int, method: str, *arguments: Any) -> None:
        self._calls[getattr(self._actors[number], method).remote(*arguments)] = number

    def wait(self) -> tuple[int, Any]:
        (done,), _ = self._ray.wait(list(self._calls))
        number, errors = self._calls.pop(done), self._ray.exceptions
        try:
            return number, self._ray.get(done)
        except errors.RayTaskError as error:  # Ray would bury the user's mistake in its tracebacks
            raise error.cause from None
        except errors.RayError as error:
            self._ray.kill(self._actors[number])
            return number, Died(str(error).strip())

    def close(self) -> None:
        self._ray.shutdown()


def _resources(
    nodes: list[dict[str, float]], device: str | None, workers: int | None
) -> tuple[int, int, int]:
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
