"""Reads and resizes the images that come next, on threads, within a bound on their bytes."""

import _thread
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from queue import SimpleQueue
from typing import Generic

import numpy as np
from PIL import Image
from torch import Tensor

from ..data.images import MAX_PIXELS
from ..guard import Guard
from .steps import Features, Frame, Prepared

MOST_BYTES = 256 << 20  # of the pictures that one call holds; a single one may be larger

_SMALL_PIXELS = 16 << 20


def pixel_bytes(value: object, tensors: bool = True) -> int:
    """Of an image in memory, or of those in a tuple."""
    if isinstance(value, Prepared):
        return pixel_bytes(value.source, tensors)
    if isinstance(value, Image.Image):
        return value.width * value.height * 4  # Pillow pads RGB
    if isinstance(value, np.ndarray) or (tensors and isinstance(value, Tensor)):
        return value.nbytes
    if isinstance(value, tuple):
        return sum(pixel_bytes(each, tensors) for each in value)
    return len(value) if isinstance(value, bytes) else 0


class Reading(Generic[Frame, Features]):
    """One image's way to the model's size. Whichever thread comes first does the work."""

    def __init__(self, read: Callable[[int], Prepared[Frame, Features]] | None = None) -> None:
        """`read` takes the most pixels that it may decode."""
        self._read, self._guard = read, Guard()
        self.outcome: Prepared[Frame, Features] | Exception | None = None
        self.size = 0  # the bytes of the outcome, also once it is taken

    @property
    def nbytes(self) -> int:
        return 0 if self.outcome is None else self.size

    def finish(self) -> None:
        self._guard.run(partial(self._once, MAX_PIXELS))

    def attempt(self) -> None:
        """Unless another thread is at it, or the image is large."""
        self._guard.run(partial(self._once, _SMALL_PIXELS), seconds=0)

    def take(self) -> Prepared[Frame, Features] | Exception:
        """Only once. To raise an error again would replace its context, which tells a lack of memory."""
        self.finish()
        outcome, self.outcome = self.outcome, None
        assert outcome is not None
        return outcome

    def _once(self, most: int) -> None:
        if self._read:
            try:
                self.outcome = self._read(most)
            except Exception as error:
                if most < MAX_PIXELS:
                    return
                self.outcome = error
            self._read, self.size = None, pixel_bytes(self.outcome)


class Reader(Generic[Frame, Features]):
    """One thread goes through `readings` in order, as their owner does, so large ones are read in turn.

    Its `helpers` take the small ones before it comes to them. Nobody relies on any thread, which may fail to
    start and is lost in a fork. Futures would not do: an interrupt can leave one of their locks taken.
    """

    def __init__(self, helpers: int) -> None:
        self.readings: deque[Reading[Frame, Features]] = deque()
        self.room = MOST_BYTES  # for what was read and has yet to be taken
        self._calls: SimpleQueue[bool] = SimpleQueue()
        self._offers: SimpleQueue[Reading[Frame, Features] | None] = SimpleQueue()
        self._helpers, self._started = helpers, False

    def wake(self) -> None:
        if not self._started:
            self._started = True
            with suppress(RuntimeError):  # Thread.start would wait for ever for one that finds no memory
                for serve in self._serve, *[self._help] * self._helpers:
                    _thread.start_new_thread(serve, ())
        self._calls.put(True)

    def close(self) -> None:
        self.readings.clear()
        self._calls.put(False)
        self._offers.put(None)

    def _serve(self) -> None:
        while self._calls.get():
            if self._calls.empty():  # or else a later call does as well
                self._read_ahead()

    def _help(self) -> None:
        while reading := self._offers.get():
            if self.readings and sum(each.nbytes for each in list(self.readings)) < self.room:
                reading.attempt()
            del reading
        self._offers.put(None)

    def _read_ahead(self) -> None:
        readings, held, size, offered, taken = list(self.readings), 0, 0, 0, 0
        for index, reading in enumerate(readings):
            if not self.readings:
                return
            # The next are probably as large as the last. Each helper has one in hand, and one waiting.
            ahead = min(2 * self._helpers, (self.room - held) // size - 1) if size else 0
            for other in readings[
                max(offered, index + 1) : (offered := max(offered, index + 1 + int(ahead)))
            ]:
                self._offers.put(other)
            reading.finish()
            held, size = held + reading.size, reading.size or size
            while taken <= index and readings[taken].outcome is None:
                held, taken = held - readings[taken].size, taken + 1
            if held + size > self.room:
                return
