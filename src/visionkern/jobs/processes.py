"""A job's actors on this machine: a process for each device."""

import os
import pickle
import signal
import subprocess
import sys
import threading
import traceback
import warnings
from collections.abc import Sequence
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe, wait
from queue import SimpleQueue
from typing import Any

import torch

from ..data.errors import first_line, out_of_memory
from .actor import Actor, Died
from .job import Job

_PROGRAM = f"import sys; sys.path[:] = sys.argv[2:]; from {__name__} import serve; serve(int(sys.argv[1]))"
_PATIENCE = 5  # seconds, in which a process that is told to end removes what it was writing


class Processes:
    flag = "--device"

    def __init__(self, devices: Sequence[str]) -> None:
        self._devices, self._threads = devices, max(1, torch.get_num_threads() // len(devices))
        self._children: dict[int, subprocess.Popen[bytes]] = {}
        self._pipes: dict[int, Connection] = {}
        self._busy: list[int] = []

    def plan(self, job: Job) -> list[tuple[Job, int]]:
        return [(job.on("cuda" if _card(device) else device), self._threads) for device in self._devices]

    def start(self, number: int) -> None:
        """It sees its own GPU alone, as Ray's actors do, so none of its threads can open another."""
        settings = {"OMP_NUM_THREADS": str(self._threads)} | _card(self._devices[number])
        self._pipes[number], theirs = Pipe()
        with theirs:
            self._children[number] = subprocess.Popen(
                [sys.executable, "-c", _PROGRAM, str(theirs.fileno()), *sys.path],
                env=os.environ | settings,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C reaches the job alone, which ends them
            )

    def call(self, number: int, method: str, *arguments: Any) -> None:
        self._busy.append(number)
        with suppress(ConnectionError):  # `wait` finds it dead
            self._pipes[number].send((method, arguments))

    def wait(self) -> tuple[int, Any]:
        ready = wait([self._pipes[number] for number in self._busy])
        self._busy.remove(number := next(x for x in self._busy if self._pipes[x] in ready))
        try:
            answer, trace, warned = self._pipes[number].recv()
        except (EOFError, OSError):
            self._pipes[number].close()
            return number, Died(f"its process ended with status {_reap(self._children[number])}")
        for message in warned:
            warnings.warn(message, stacklevel=1)
        if trace:
            raise answer from Exception(f"on {self._devices[number]}:\n{trace}")
        return number, answer

    def close(self) -> None:
        for child in self._children.values():
            child.terminate()
        for child in self._children.values():
            _reap(child)
        for pipe in self._pipes.values():
            pipe.close()


def _card(device: str) -> dict[str, str]:
    """The environment in which a GPU of this process is the only one, and none for another device."""
    kind, _, index = device.partition(":")
    if kind != "cuda":
        return {}
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return {"CUDA_VISIBLE_DEVICES": visible.split(",")[int(index)].strip() if visible else index}


def _reap(child: "subprocess.Popen[bytes]") -> int:
    with suppress(subprocess.TimeoutExpired):
        child.wait(_PATIENCE)
    child.kill()
    return child.wait()


def serve(descriptor: int) -> None:
    """A child's program. It ends with its job, even one that was killed."""
    pipe, calls, warned = Connection(descriptor), SimpleQueue[tuple[str, Any]](), list[str]()
    warnings.showwarning = lambda message, *_: warned.append(str(message))

    def listen() -> None:
        try:
            with suppress(EOFError, OSError):
                while True:
                    calls.put(pipe.recv())
        finally:
            threading.Timer(_PATIENCE, os._exit, [1]).start()  # a kernel may be deaf for longer
            signal.pthread_kill(main, signal.SIGTERM)

    main, actor = threading.get_ident(), Actor()
    try:
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        threading.Thread(target=listen, daemon=True).start()
        while True:
            method, arguments = calls.get()
            try:
                answer, trace = getattr(actor, method)(*arguments), ""
            except Exception as error:
                answer, trace = _portable(out_of_memory(error) or error), traceback.format_exc()
            pipe.send((answer, trace, [warned.pop(0) for _ in range(len(warned))]))
    finally:
        os._exit(1)


def _portable(error: BaseException) -> BaseException:
    """Another package's error may not survive pickling. Its kind decides how the command reports it."""
    with suppress(Exception):
        return pickle.loads(pickle.dumps(error))
    kind = next((x for x in (ImportError, OSError, ValueError) if isinstance(error, x)), RuntimeError)
    return kind(first_line(error))
