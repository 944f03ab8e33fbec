"""What the readers share: their limit, their interfaces, and how a file is opened."""

import io
import os
import select
import stat
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import IO, ClassVar, NamedTuple

import numpy as np
from PIL import Image

MAX_PIXELS = 178_000_000  # just under where Pillow refuses a file
_WRITER_SECONDS = 2
_DECODER_BYTES = 12  # for each pixel, beside the picture itself


class ImageTooLarge(ValueError):
    """An image has more pixels than the limit."""


class Header(NamedTuple):
    """A picture that is not decoded yet."""

    size: tuple[int, int]  # as it is shown
    decode: Callable[[], Image.Image]  # once; upright, in RGB


class Pages(ABC):
    """An open file. Its libraries raise every kind of error."""

    unit: ClassVar[str] = "page"
    time: float | None = None  # in seconds, of the frame last read

    @abstractmethod
    def count(self) -> int: ...

    @abstractmethod
    def read(self, index: int) -> Image.Image:
        """Upright, in RGB."""

    @abstractmethod
    def close(self) -> None: ...


def expect_size(width: int, height: int, max_pixels: int = MAX_PIXELS) -> None:
    if not 1 <= width * height <= max_pixels:
        error = ImageTooLarge if width * height > 0 else ValueError
        raise error(f"its size is {width} x {height}, but an image needs 1 to {max_pixels:,} pixels")


@contextmanager
def decoding(width: int, height: int) -> Iterator[None]:
    """Decoders call a failed allocation a broken stream. So a failure is MemoryError if memory is short."""
    try:
        yield
    except Exception as error:
        if "truncated" not in str(error).lower():
            np.empty(min(width * height, MAX_PIXELS) * _DECODER_BYTES, np.uint8)  # never touched
        raise


def open_file(path: str | os.PathLike[str]) -> IO[bytes]:
    """A file that can seek. A pipe is read to its end, and is empty if nobody comes to write."""
    mode = os.stat(path).st_mode
    if stat.S_ISREG(mode) or stat.S_ISDIR(mode):
        return open(path, "rb")
    if not stat.S_ISFIFO(mode):
        raise ValueError("it is a device or a socket, not a file")
    with open(path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK)) as pipe:
        (waiting := select.poll()).register(pipe, select.POLLIN)
        waiting.poll(1000 * _WRITER_SECONDS)
        os.set_blocking(pipe.fileno(), True)
        return io.BytesIO(pipe.read())
