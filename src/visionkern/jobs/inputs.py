"""The pictures of a job, numbered in an order that the same arguments always give."""

import os
import re
import warnings
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

from ..data import fields
from ..data.folders import ImageFolder
from ..data.pages import VIDEO_SUFFIXES, has_pages, open_pages

CREDIT = "Model-labelled by visionkern; no person checked these labels."

_SUFFIXES = (
    *(".avif", ".bmp", ".gif", ".heic", ".heif", ".jfif", ".jp2", ".jpeg", ".jpg", ".pdf", ".pgm", ".png"),
    *(".ppm", ".tif", ".tiff", ".webp", *VIDEO_SUFFIXES),
)
_LISTS = ".txt", ".lst"
_STEM_BYTES = 180


class File(NamedTuple):
    source: str  # as the user would write it
    stem: str  # names what is made of it; no other file has it, and it has no dot
    unit: str | None = None  # "page" or "frame", if it holds several
    parts: int = 1
    error: str | None = None


class Item(NamedTuple):
    file: File
    part: int  # the page or the frame, from 0

    @property
    def stem(self) -> str:
        return f"{self.file.stem}.{self.number:06d}" if self.file.unit else self.file.stem

    @property
    def number(self) -> int:
        """Pages count from 1, as they are printed, and frames from 0."""
        return self.part + (self.file.unit == "page")


class Inputs:
    """Folders, lists and files, less what lies in the `skipped` folders. Only names are held in memory."""

    def __init__(self, given: Sequence[str], skipped: Sequence[Path], every: int, dpi: float) -> None:
        self.base, self.every, self.dpi = Path.cwd(), every, dpi
        found: dict[str, str] = {}
        for each in map(os.path.expanduser, given):
            for source in _expand(each, {os.path.realpath(folder) for folder in skipped}):
                found.setdefault(os.path.abspath(source), source)
        folders = [os.path.abspath(x) for x in map(os.path.expanduser, given) if os.path.isdir(x)]
        folders += {os.path.dirname(path) for path in found if os.path.exists(path)}
        self.root = Path(os.path.commonpath(folders))
        taken: set[str] = set()
        self.files = [
            self._examine(source, _stem(os.path.relpath(path, self.root), taken))
            for path, source in found.items()
        ]
        self._starts = [0, *accumulate(len(self._parts(file)) for file in self.files)]

    def __len__(self) -> int:
        return self._starts[-1]

    def path(self, file: File) -> Path:
        return Path(os.path.abspath(self.base / file.source))

    def items(self, start: int = 0, stop: int | None = None) -> Iterator[Item]:
        for number in range(start, len(self) if stop is None else min(stop, len(self))):
            place = bisect_right(self._starts, number) - 1
            yield Item(self.files[place], self._parts(self.files[place])[number - self._starts[place]])

    def _parts(self, file: File) -> range:
        return range(0, file.parts, self.every if file.unit == "frame" else 1)

    def _examine(self, source: str, stem: str) -> File:
        if not os.path.exists(source):
            return File(source, stem, error="No such file or directory")
        if not has_pages(path := Path(source)):
            return File(source, stem)
        try:
            with closing(open_pages(path, self.dpi)) as pages:
                unit, count = pages.unit, pages.count()
        except ImportError:
            raise
        except Exception as error:
            return File(source, stem, error=cause(error))
        if count == 1 and path.suffix.lower() in (".tif", ".tiff"):
            return File(source, stem)
        return File(source, stem, unit, count) if count else File(source, stem, error=f"it has no {unit}s")


def cause(error: Exception) -> str:
    return getattr(error, "strerror", None) or str(error) or type(error).__name__


def _expand(given: str, skipped: set[str]) -> list[str]:
    if os.path.isdir(given):
        if not (found := list(_walk(given, skipped))):
            raise ValueError(f"{given} holds no image, PDF or video")
        return found
    if not os.path.exists(given):
        raise FileNotFoundError(f"{given}: no such file or folder")
    return _listed(Path(given)) if given.lower().endswith(_LISTS) else [given]


def _walk(folder: str, seen: set[str]) -> Iterator[str]:
    """Links are followed once. Hidden files are left out, and so is what earlier jobs made."""
    if (real := os.path.realpath(folder)) in seen:
        return
    seen.add(real)
    for name in sorted(os.listdir(folder)):
        if name.startswith(".") or name.endswith(("__MACOSX", "@eaDir", ".json.images", ".preview.jpg")):
            continue
        if not os.path.isdir(path := os.path.join(folder, name)):
            # A TypeScript file has the suffix of an MPEG stream.
            if name.lower().endswith(_SUFFIXES) and (not name.endswith(".ts") or _starts(path, "G")):
                yield path
        elif not os.access(path, os.R_OK | os.X_OK):
            warnings.warn(f"{path} cannot be read, and is left out", stacklevel=2)
        elif not _starts(os.path.join(path, "data.yaml"), f"# {CREDIT}"):
            yield from _walk(path, seen)


def _starts(path: str, text: str) -> bool:
    with suppress(OSError), open(path, "rb") as file:
        return file.read(len(text)) == text.encode()
    return False


def _listed(path: Path) -> list[str]:
    """A path on each line, from the list's folder or else the working one. Windows copies one in quotes."""
    lines = (line.strip().strip('"') for line in re.split(r"[\r\n]", fields.read_text(path).rstrip("\x1a")))
    finder, found = ImageFolder(path.parent, Path()), []
    for line in filter(None, lines):
        here = os.path.expanduser(line)
        if os.path.isabs(here):
            found.append(here)
        elif (file := finder.find(line)).exists() or not line.startswith("#"):
            found.append(str(file))
    if not any(map(os.path.isfile, found)):
        first = f"; the first is {found[0]!r:.200}" if found else ""
        raise ValueError(f"{path} names no file that exists; write one path on each line{first}")
    return found


def _stem(name: str, taken: set[str]) -> str:
    flat = re.sub(r"[^\w-]", "_", os.path.splitext(name)[0]).encode()[-_STEM_BYTES:].decode(errors="ignore")
    stem, number = flat, 1
    while stem.casefold() in taken:
        stem = f"{flat}-{(number := number + 1)}"
    taken.add(stem.casefold())
    return stem
