"""Files that hold several pictures: PDFs, TIFFs and videos."""

import importlib
from abc import ABC, abstractmethod
from collections.abc import Iterator
from pathlib import Path
from typing import Any, ClassVar

from PIL import Image

from .images import MAX_PIXELS, load_image

VIDEO_SUFFIXES = (
    ".3gp",
    ".avi",
    ".flv",
    ".m4v",
    ".mkv",
    ".mov",
    ".mp4",
    ".mpeg",
    ".mpg",
    ".mts",
    ".webm",
    ".wmv",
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
    try:
        return importlib.import_module(package)
    except ImportError:
        raise ImportError(f"{path} needs {package}: pip install 'visionkern[{extra}]'") from None


class _Tiff(Pages):
    def __init__(self, path: Path) -> None:
        self._file = Image.open(path)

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

    def _packets(self) -> Iterator[Any]:
        # A name could be taken for a URL, and a playlist could name one.
        with self._av.open(f"file:{self._path}", options={"protocol_whitelist": "file"}) as file:
            if not file.streams.video:
                raise ValueError("it has no video stream")
            yield from file.demux(file.streams.best("video"))

    def _decoded(self) -> Iterator[Any]:
        for packet in self._packets():
            try:
                yield from packet.decode()
            except self._av.InvalidDataError:
                yield ValueError("the frame is damaged")

    def count(self) -> int:
        return sum(packet.size > 0 and not packet.is_discard for packet in self._packets())

    def read(self, index: int) -> Image.Image:
        if index < self._next:
            self._frames, self._next = self._decoded(), 0
        while self._next <= index:
            frame = next(self._frames, ValueError("the video ends before this frame"))
            self._next += 1
        if isinstance(frame, Exception):
            raise frame
        self.time = None if frame.time is None else round(frame.time, 6)
        return frame.to_image().rotate(frame.rotation, expand=True)  # phones store a portrait on its side

    def close(self) -> None:
        self._frames = iter(())
