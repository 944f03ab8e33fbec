"""Clean-up and locks that hold wherever Ctrl-C lands, and across a fork.

`with` and `finally` do neither: an interrupt can land inside the clean-up itself, and a forked child inherits
the locks of threads that it does not have.
"""

import os
import threading
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")


def finishing(work: Callable[[], T], undo: Callable[[], object]) -> T:
    """Calls `undo` after `work`. It may be called twice, and after any part of `work` or of itself."""
    try:
        try:
            return work()
        finally:
            undo()
    except BaseException:
        undo()
        raise


class Guard:
    """A lock over some state. If its last holder did not finish, the next one first calls `mend`."""

    def __init__(self) -> None:
        self._locks: dict[int, Any] = {}  # by process
        self._torn = False

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Guard, ()

    def is_mine(self) -> bool:
        """Whether this thread is inside `run`."""
        return bool((lock := self._locks.get(os.getpid())) and lock._is_owned())

    def run(self, work: Callable[[], T], mend: Callable[[], object] | None = None, seconds: float = -1) -> T:
        """Waits for its turn. `work` may come here again.

        Given `seconds`, it does nothing if the lock stays taken for so long, or if this thread has it.
        """
        lock = self._locks.get(process := os.getpid()) or self._locks.setdefault(process, threading.RLock())
        skipped: Any = None
        if lock._is_owned():
            return work() if seconds < 0 else skipped
        try:  # as in `finishing`, but with no frame between the caller and `work`
            try:
                if not lock.acquire(timeout=seconds):
                    return skipped
                if self._torn and mend:
                    mend()
                self._torn = True
                result = work()
                self._torn = False
                return result
            finally:
                _release(lock)
        except BaseException:
            _release(lock)
            raise


def _release(lock: Any) -> None:
    if lock._is_owned():
        lock.release()
