"""The same records from Ray Data, with a model in each worker."""

import json
import logging
import os
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

from ..extras import needs_extra
from .worker import Job, Record, Worker

_CHUNK = 32  # pictures; a dead worker's chunk is done again
_CORES = 4  # of a worker, by default


class _Actor:
    def __init__(self, job: Job, threads: int) -> None:
        torch.set_num_threads(threads)
        self._job = job
        self._worker: Worker | None = None

    def __call__(self, row: dict[str, Any]) -> dict[str, str]:
        """The user's mistakes are passed back as text, which Ray would bury in its tracebacks."""
        try:
            self._worker = self._worker or Worker(self._job)
            records = self._worker.records(int(row["start"]), int(row["stop"]))
            return {"records": json.dumps(list(records)), "error": ""}
        except (FloatingPointError, ImportError, OSError, ValueError) as error:
            return {"records": "[]", "error": str(error).encode(errors="replace").decode() or repr(error)}


def records(job: Job, start: int, workers: int | None) -> Iterator[Record]:
    """In order. It joins the cluster that RAY_ADDRESS names or that runs here, and otherwise starts one."""
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    with needs_extra("ray", "--ray"):
        import ray.data  # noqa: F401
    return _records(job, start, workers)


def _records(job: Job, start: int, workers: int | None) -> Iterator[Record]:
    import ray.data

    ray.init(include_dashboard=False, logging_level=logging.ERROR, log_to_driver=False)
    try:
        logging.getLogger("ray.data").setLevel(logging.ERROR)
        context = ray.data.DataContext.get_current()
        context.execution_options.preserve_order = True
        context.enable_progress_bars = context.print_on_execution_start = False
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        workers, cores, gpus = _shares(nodes, job.loading.get("device"), workers)
        size = min(_CHUNK, -(-(len(job.inputs) - start) // workers))
        chunks = [{"start": first, "stop": first + size} for first in range(start, len(job.inputs), size)]
        job = replace(job, loading=job.loading | {"device": "cuda" if gpus else "cpu"})
        done = ray.data.from_items(chunks, override_num_blocks=len(chunks)).map(
            _Actor,
            fn_constructor_args=(job, cores),
            compute=ray.data.ActorPoolStrategy(size=min(workers, len(chunks))),
            num_cpus=cores,
            num_gpus=gpus,
        )
        for row in done.iter_rows():
            if row["error"]:
                raise ValueError(row["error"])
            yield from json.loads(row["records"])
    except ray.exceptions.RayError as error:
        raise OSError(f"Ray gave up; repeat the command to resume: {str(error).strip()[-500:]}") from error
    finally:
        ray.shutdown()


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
