"""Reads and resizes the images that come next, on a thread, within a bound on their bytes."""

import _thread
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from queue import SimpleQueue
from typing import Generic

import numpy as np
from PIL import Image
from torch import Tensor

from ..guard import Guard
from .steps import Features, Frame, Prepared

MOST_BYTES = 256 << 20  # of the pictures that one call holds; a single one may be larger


def pixel_bytes(value: object) -> int:
    """Of an image in memory, or of those in a tuple."""
    if isinstance(value, Prepared):
        return pixel_bytes(value.source)
    if isinstance(value, Image.Image):
        return value.width * value.height * 4  # Pillow pads RGB
    if isinstance(value, np.ndarray | Tensor):
        return value.nbytes
    if isinstance(value, tuple):
        return sum(map(pixel_bytes, value))
    return len(value) if isinstance(value, bytes) else 0


class Reading(Generic[Frame, Features]):
    """One image's way to the model's size. Whichever thread comes first does the work."""

    def __init__(self, read: Callable[[], Prepared[Frame, Features]] | None = None) -> None:
        self._read, self._guard = read, Guard()
        self.outcome: Prepared[Frame, Features] | Exception | None = None

    def finish(self) -> None:
        self._guard.run(self._once)

    def take(self) -> Prepared[Frame, Features] | Exception:
        """Only once. To raise an error again would replace its context, which tells a lack of memory."""
        self.finish()
        outcome, self.outcome = self.outcome, None
        assert outcome is not None
        return outcome

    def _once(self) -> None:
        if self._read:
            try:
                self.outcome = self._read()
            except Exception as error:
                self.outcome = error
            self._read = None


class Reader(Generic[Frame, Features]):
    """Goes through `readings` in order, as their owner does, so no two are ever read at once.

    Nobody relies on its thread, which may fail to start and is lost in a fork. Futures would not do: an
    interrupt can leave one of their locks taken.
    """

    def __init__(self) -> None:
        self.readings: deque[Reading[Frame, Features]] = deque()
        self._calls: SimpleQueue[bool] = SimpleQueue()
        self._started = False

    @property
    def bytes(self) -> int:
        """Of what was read and has yet to be taken."""
        return sum(pixel_bytes(each.outcome) for each in list(self.readings))

    def wake(self) -> None:
        if not self._started:
            self._started = True
            with suppress(RuntimeError):  # Thread.start would wait for ever for one that finds no memory
                _thread.start_new_thread(self._serve, ())
        self._calls.put(True)

    def close(self) -> None:
        self.readings.clear()
        self._calls.put(False)

    def _serve(self) -> None:
        while self._calls.get():
            if self._calls.empty():  # or else a later call does as well
                self._read_ahead()

    def _read_ahead(self) -> None:
        held = 0
        for reading in list(self.readings):
            if not self.readings:
                return
            reading.finish()
            held += (size := pixel_bytes(reading.outcome))
            if held + size > MOST_BYTES:  # the next is probably as large
                return
