"""Runs a stage's commands within its deadline, and writes down each line as it comes."""

import datetime
import json
import os
import re
import signal
import subprocess
import threading
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field

from . import ROOT

SKIPPED = 77  # the exit status of work that cannot be done here, as in Automake


@dataclass(frozen=True)
class Job:
    """Each JSON object that the command prints on a line becomes a record."""

    name: str
    command: Sequence[str]
    environment: Mapping[str, str] = field(default_factory=dict)
    share: float = 0.5  # of the time that is left at its start, so that a hang spares the jobs after it
    skipped: str | None = None  # why it cannot run


class Runner:
    def __init__(self, stage, folder, seconds, environment, labels):
        """`labels` go into every record."""
        folder.mkdir(parents=True, exist_ok=True)
        self.journal, self.log = folder / f"{stage}.jsonl", folder / f"{stage}.log"
        self.deadline, self.environment, self.records = time.monotonic() + seconds, environment, []
        self._labels = {"run": datetime.datetime.now().isoformat(timespec="seconds"), **labels}
        self._lock, self._running = threading.RLock(), set()

    def run(self, jobs, together=False):
        """Returns whether none failed. Jobs that are timed must not run together."""
        cores = len(os.sched_getaffinity(0))
        workers = max(1, min(cores, len(jobs))) if together else 1
        with ThreadPoolExecutor(workers) as pool:
            try:
                outcomes = list(pool.map(lambda job: self._finish(job, cores // workers), jobs))
            except BaseException:  # an interrupt does not reach the children, which lead their own sessions
                with self._lock:
                    self.deadline = 0
                    for process in self._running:
                        _kill(process)
                raise
        return set(outcomes) <= {"passed", "skipped"}

    def _finish(self, job, threads):
        began = time.monotonic()
        if job.skipped:
            outcome, note = "skipped", job.skipped
        else:
            outcome, note = self._execute(job, threads)
        seconds = round(time.monotonic() - began, 1)
        self._record(job, {"outcome": outcome, "seconds": seconds, "note": note})
        self._write(self.log, f"[{job.name}] {outcome} after {seconds} s")
        print(f"{job.name}: {outcome}", flush=True)
        return outcome

    def _execute(self, job, threads):
        with self._lock:
            if (left := self.deadline - time.monotonic()) <= 0:
                return "LATE", "not started"
            self._write(self.log, f"[{job.name}] $ {' '.join(job.command)}")
            settings = {"OMP_NUM_THREADS": str(threads), "PYTHONUNBUFFERED": "1"}
            try:
                process = subprocess.Popen(
                    job.command,
                    cwd=ROOT,
                    env={**os.environ, **settings, **self.environment, **job.environment},
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.STDOUT,
                    errors="replace",
                    start_new_session=True,
                )
            except OSError as error:
                return "FAILED", str(error)
            self._running.add(process)
        said, status = [], None
        reader = threading.Thread(target=self._read, args=(job, process.stdout, said), daemon=True)
        reader.start()
        with suppress(subprocess.TimeoutExpired):
            status = process.wait(left * job.share)
        with self._lock:
            self._running.remove(process)
            _kill(process)
        process.wait()
        reader.join(2)  # a descendant in another session may still hold the pipe
        if status in (0, SKIPPED, None):
            return {0: "passed", SKIPPED: "skipped", None: "LATE"}[status], "".join(said[-1:])
        return "FAILED", signal.strsignal(-status) if status < 0 else _cause(said)

    def _read(self, job, output, said):
        with output:
            for line in output:
                self._write(self.log, f"[{job.name}] {line.rstrip()}")
                with suppress(ValueError):
                    if isinstance(figures := json.loads(line), dict):
                        self._record(job, {"figures": figures})
                        continue
                if text := " ".join(line.split()).strip("= "):
                    said.append(text)

    def _record(self, job, content):
        with self._lock:
            self.records.append({**self._labels, "job": job.name, **content})
            self._write(self.journal, json.dumps(self.records[-1], ensure_ascii=False))

    def _write(self, path, line):
        with self._lock, path.open("a", encoding="utf-8") as file:
            print(line, file=file)


def _cause(said):
    """What doctor or pytest names, or else the exception, whose last line may be only advice."""
    raised = [line for line in said if re.match(r"[\w.]*Error:", line)]
    return "; ".join([line for line in said if "FAILED" in line] or (raised or said)[-1:])


def _kill(process):
    """With its descendants, which would keep the GPU."""
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
