"""Files that hold several pictures: PDFs, TIFFs and videos."""

import importlib
import math
import struct
import warnings
from abc import ABC, abstractmethod
from collections.abc import Iterator
from itertools import dropwhile
from pathlib import Path
from typing import Any, ClassVar

from PIL import Image

from ..extras import needs_extra
from .images import MAX_PIXELS, load_image, open_image

VIDEO_SUFFIXES = (
    *(".3gp", ".avi", ".flv", ".m2ts", ".m4v", ".mkv", ".mov", ".mp4", ".mpeg", ".mpg", ".mts", ".mxf"),
    *(".ogv", ".ts", ".webm", ".wmv"),
)
_POINTS_PER_INCH = 72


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


def has_pages(path: Path) -> bool:
    return path.suffix.lower() in (".pdf", ".tif", ".tiff", *VIDEO_SUFFIXES)


def open_pages(path: Path, dpi: float) -> Pages:
    suffix = path.suffix.lower()
    return _Pdf(path, dpi) if suffix == ".pdf" else _Video(path) if suffix in VIDEO_SUFFIXES else _Tiff(path)


def _needed(package: str, extra: str, path: Path) -> Any:
    with needs_extra(extra, str(path)):
        return importlib.import_module(package)


class _Tiff(Pages):
    def __init__(self, path: Path) -> None:
        self._file = open_image(path)

    def count(self) -> int:
        return getattr(self._file, "n_frames", 1)

    def read(self, index: int) -> Image.Image:
        self._file.seek(index)
        return load_image(self._file)

    def close(self) -> None:
        self._file.close()


class _Pdf(Pages):
    def __init__(self, path: Path, dpi: float) -> None:
        self._file, self._dpi = _needed("pypdfium2", "pdf", path).PdfDocument(path), dpi
        self._file.init_forms()  # or what was filled in is not drawn

    def count(self) -> int:
        return len(self._file)

    def read(self, index: int) -> Image.Image:
        page, scale = self._file[index], self._dpi / _POINTS_PER_INCH
        try:
            if page.get_width() * page.get_height() * scale**2 > MAX_PIXELS:
                raise ValueError(f"the page has over {MAX_PIXELS:,} pixels at {self._dpi:g} dpi; lower --dpi")
            return page.render(scale).to_pil().convert("RGB")
        finally:
            page.close()

    def close(self) -> None:
        self._file.close()


class _Video(Pages):
    """Frames are found by decoding from the start, which is exact where seeking is not."""

    unit = "frame"

    def __init__(self, path: Path) -> None:
        self._av, self._path = _needed("av", "video", path), path
        self._frames, self._next = self._decoded(), 0
        self._stretch, self._length = 1.0, 0.0  # a pixel's width over its height, and the stated seconds

    def _packets(self) -> Iterator[Any]:
        # A name could be taken for a URL, and a playlist could name one.
        with self._av.open(f"file:{self._path}", options={"protocol_whitelist": "file"}) as file:
            if not file.streams.video:
                raise ValueError("it has no video stream")
            stream = file.streams.best("video")
            self._stretch = float(stream.sample_aspect_ratio or 1)
            self._length = (file.duration or 0) / self._av.time_base
            # A stream that was cut starts with frames that cannot be decoded.
            yield from dropwhile(lambda packet: not packet.is_keyframe, file.demux(stream))

    def _decoded(self) -> Iterator[Any]:
        for packet in self._packets():
            try:
                yield from packet.decode()
            except self._av.InvalidDataError:
                yield ValueError("the frame is damaged")

    def count(self) -> int:
        count, first, last = 0, math.inf, -math.inf
        for packet in (packet for packet in self._packets() if packet.size and not packet.is_discard):
            count += 1
            if packet.pts is not None:
                first = min(first, start := float(packet.pts * packet.time_base))
                last = max(last, start + float((packet.duration or 0) * packet.time_base))
        if 0 < last - first < min(0.9 * self._length, self._length - 0.5):
            held = f"its frames cover {last - first:.1f} of its {self._length:.1f} s"
            warnings.warn(f"{self._path} may be cut short: {held}", stacklevel=2)
        return count

    def read(self, index: int) -> Image.Image:
        if index < self._next:
            self._frames, self._next = self._decoded(), 0
        while self._next <= index:
            frame = next(self._frames, ValueError("the video ends before this frame"))
            self._next += 1
        if isinstance(frame, Exception):
            raise frame
        self.time = None if frame.time is None else round(frame.time, 6)
        return _as_shown(frame, self._stretch)

    def close(self) -> None:
        self._frames = iter(())


def _as_shown(frame: Any, stretch: float) -> Image.Image:
    """Phones store a portrait on its side, and DVDs have pixels that are not square."""
    image = frame.to_image()
    if stretch != 1 and 0.25 <= stretch <= 4:
        image = image.resize((round(image.width * stretch), image.height))
    if (matrix := frame.side_data.get("DISPLAYMATRIX")) is None:
        return image
    x_by_x, y_by_x, _, x_by_y, y_by_y = struct.unpack_from("5i", bytes(matrix))
    if abs(y_by_x) > abs(x_by_x):
        image, x_by_x, y_by_y = image.transpose(Image.Transpose.TRANSPOSE), x_by_y, y_by_x
    image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if x_by_x < 0 else image
    return image.transpose(Image.Transpose.FLIP_TOP_BOTTOM) if y_by_y < 0 else image
