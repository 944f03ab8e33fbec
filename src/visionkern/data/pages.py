"""Files that hold several pictures: PDFs, TIFFs and videos."""

import stat
from pathlib import Path

from ..extras import needs_extra
from .decoding.base import Pages
from .decoding.stills import Stills

__all__ = ["CAMERAS", "VIDEO_SUFFIXES", "Pages", "has_pages", "open_pages"]

CAMERAS = Path("camera:")  # CAMERAS / "0" is the first; the path of a file is absolute by now
VIDEO_SUFFIXES = (
    *(".3gp", ".avi", ".flv", ".m2ts", ".m4v", ".mkv", ".mov", ".mp4", ".mpeg", ".mpg", ".mts", ".mxf"),
    *(".ogv", ".ts", ".webm", ".wmv"),
)


def has_pages(path: Path) -> bool:
    return path.suffix.lower() in (".pdf", ".tif", ".tiff", *VIDEO_SUFFIXES)


def open_pages(path: Path, dpi: float) -> Pages:
    if path.parent == CAMERAS:
        with needs_extra("video", "a camera"):
            from .decoding.video import Camera
        return Camera(path)
    if not stat.S_ISREG(path.stat().st_mode):
        raise ValueError("it is not a regular file")
    if path.suffix.lower() == ".pdf":
        with needs_extra("pdf", str(path)):
            from .decoding.pdf import Pdf
        return Pdf(path, dpi)
    if path.suffix.lower() in VIDEO_SUFFIXES:
        with needs_extra("video", str(path)):
            from .decoding.video import Video
        return Video(path)
    return Stills(path)
