"""The pictures in folders, lists and files, numbered in an order that the same arguments always give."""

import errno
import glob
import os
import re
import stat
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, NoReturn

from . import fields
from .dataset import Sample
from .errors import out_of_memory
from .folders import ImageFolder
from .images import IMAGE_SUFFIXES
from .pages import VIDEO_SUFFIXES, has_pages, open_pages

CREDIT = "Model-labelled by visionkern; no person checked these labels."

DPI = 200  # at which a PDF is drawn

SUFFIXES = *IMAGE_SUFFIXES, ".pdf", *VIDEO_SUFFIXES
_LISTS = ".txt", ".lst"
_STEM_BYTES = 180
_MOST_NAMED = 20  # of the files that are skipped for one reason


class File(NamedTuple):
    source: str  # as the user would write it
    path: str  # absolute
    stamp: tuple[int, int] = (0, 0)  # its size and time of change
    error: str | None = None
    caption: str | None = None
    stem: str = ""  # names what is made of it; no other file has it, and it has no dot
    unit: str | None = None  # "page" or "frame", if it holds several
    parts: int = 1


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

    @property
    def place(self) -> dict[str, int]:
        return {self.file.unit: self.number} if self.file.unit else {}

    def __str__(self) -> str:
        return self.file.source + (f", {self.file.unit} {self.number}" if self.file.unit else "")


@dataclass(frozen=True)
class Inputs:
    """Only names are held in memory."""

    files: list[File]
    root: Path  # the folder that holds them all
    every: int = 1  # of a video's frames
    skipped: dict[str, list[str]] = field(default_factory=dict)  # what folders held beside them, by reason

    def __len__(self) -> int:
        return sum(len(self._parts(file)) for file in self.files)

    def __iter__(self) -> Iterator[Item]:
        return (Item(file, part) for file in self.files for part in self._parts(file))

    def notes(self) -> Iterator[str]:
        """A line for each reason to skip."""
        for reason, names in self.skipped.items():
            more = f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
            yield f"skipped ({reason}): {', '.join(names[:_MOST_NAMED])}{more}"

    def _parts(self, file: File) -> range:
        return range(0, file.parts, self.every if file.unit == "frame" else 1)


def find_inputs(given: Sequence[str], own: Iterable[Path], every: int, dpi: float) -> Inputs:
    """From folders, globs, lists and files, less our `own` outputs. Previews are DIR/*.preview.jpg."""
    given, found, walk = [*map(os.path.expanduser, given)], dict[str, str](), _Walk(own)
    for each in given:
        for source in _expand(each, walk):
            found.setdefault(_absolute(source), source)
    folders = [_absolute(x) for x in given if os.path.isdir(x)]
    folders += {os.path.dirname(path) for path in found if os.path.exists(path)}
    root, taken = Path(os.path.commonpath(folders)), set[str]()
    files = [
        _with_pages(examine(source), dpi)._replace(stem=_stem(os.path.relpath(path, root), taken))
        for path, source in found.items()
    ]
    skipped: dict[str, list[str]] = {}
    for path, (source, reason) in walk.skipped.items():
        if path not in found:
            skipped.setdefault(reason, []).append(source)
    return Inputs(files, root, every, skipped)


def captioned_inputs(samples: Iterable[Sample], root: Path) -> Inputs:
    return Inputs([examine(str(x.path))._replace(caption=x.caption) for x in samples], root)


def examine(source: str) -> File:
    file = File(source, _absolute(source))
    try:
        status = os.stat(source)
    except (OSError, ValueError) as error:
        return file._replace(error=cause(error))
    if not stat.S_ISREG(status.st_mode):  # a pipe would be waited on for ever
        return file._replace(error="not a regular file")
    return file._replace(stamp=(status.st_size, status.st_mtime_ns))


def has_gone(folder: Path) -> bool:
    """As when a drive drops, which may leave its mount point."""
    with suppress(OSError):
        return not any(folder.iterdir())
    return not folder.is_dir()


def was_deleted(file: File) -> bool:
    """And is not merely out of reach."""
    return file.error == os.strerror(errno.ENOENT) and not has_gone(Path(file.path).parent)


def _is_our_dataset(folder: str | Path) -> bool:
    return _starts(os.path.join(folder, "data.yaml"), f"# {CREDIT}")


def cause(error: Exception) -> str:
    """For a picture's record. What is not the picture's fault ends the job instead."""
    if isinstance(error, ImportError) or out_of_memory(error):
        raise error
    return getattr(error, "strerror", None) or str(error) or type(error).__name__


def _absolute(source: str) -> str:
    """Links keep their names, but `..` leaves the folder that a link leads to."""
    parts = Path(source).parts
    last = max((place + 1 for place, part in enumerate(parts) if part == ".."), default=0)
    return os.path.abspath(Path(os.path.realpath(Path(*parts[:last])), *parts[last:]) if last else source)


def _with_pages(file: File, dpi: float) -> File:
    if file.error or not has_pages(path := Path(file.source)):
        return file
    try:
        with closing(open_pages(path, dpi)) as pages:
            unit, count = pages.unit, pages.count()
    except Exception as error:
        return file._replace(error=cause(error))
    if count == 1 and path.suffix.lower() in (".tif", ".tiff"):
        return file
    return file._replace(unit=unit, parts=count) if count else file._replace(error=f"it has no {unit}s")


class _Walk:
    """Links are followed once. What systems leave in folders is passed over, and the rest is counted."""

    def __init__(self, own: Iterable[Path]) -> None:
        self.own = set(map(os.path.realpath, own))
        self.skipped: dict[str, tuple[str, str]] = {}  # by absolute path: its name, and why

    def files(self, folder: str, seen: set[str]) -> Iterator[str]:
        if (real := os.path.realpath(folder)) in seen or real in self.own:
            return
        seen.add(real)
        for name in sorted(os.listdir(folder)):
            yield from self._entry(folder, real, name, seen)

    def matched(self, path: str) -> Iterator[str]:
        """What a glob found counts as it would in its folder."""
        folder, name = os.path.split(path.rstrip(os.sep))
        real = Path(os.path.realpath(folder))
        if not any(str(x) in self.own for x in (real, *real.parents)):
            yield from self._entry(folder, str(real), name, set())

    def _entry(self, folder: str, real: str, name: str, seen: set[str]) -> Iterator[str]:
        hidden = name.startswith(".") and (name.startswith("._") or not name.lower().endswith(SUFFIXES))
        litter = name in ("__MACOSX", "@eaDir", "Thumbs.db", "desktop.ini")
        own = os.path.join(real, "*.preview.jpg" if name.endswith(".preview.jpg") else name) in self.own
        if hidden or litter or own:
            return
        if reason := _reason_to_skip(path := os.path.join(folder, name)):
            self.skipped[_absolute(path)] = path, reason
        else:
            yield from self.files(path, seen) if os.path.isdir(path) else [path]


def _reason_to_skip(path: str) -> str | None:
    name, is_folder = os.path.basename(path), os.path.isdir(path)
    if name.startswith("."):
        return "hidden"
    if name.endswith((".json.images", ".preview.jpg")) or (is_folder and _is_our_dataset(path)):
        return "made by an earlier job"
    if is_folder:
        return None if os.access(path, os.R_OK | os.X_OK) else "a folder that cannot be read"
    if os.path.exists(path) and not os.path.isfile(path):
        return "not a regular file"
    # A TypeScript file has the suffix of an MPEG stream.
    if not name.lower().endswith(SUFFIXES) or (name.endswith(".ts") and not _starts(path, "G")):
        return f"{os.path.splitext(name)[1].lower() or 'no suffix'}: not an image, PDF or video"
    return None


def _expand(given: str, walk: _Walk) -> list[str]:
    if os.path.isdir(given):
        return list(walk.files(given, set())) or _nothing_in(given, walk)
    if not os.path.exists(given):
        if matches := sorted(glob.glob(given, recursive=True)):
            return [path for each in matches for path in walk.matched(each)] or _nothing_in(given, walk)
        raise FileNotFoundError(f"{given}: no such file or folder")
    return _listed(Path(given)) if given.lower().endswith(_LISTS) else [given]


def _nothing_in(given: str, walk: _Walk) -> NoReturn:
    other = "".join(f"; {name} is skipped ({why})" for name, why in [*walk.skipped.values()][-1:])
    raise ValueError(f"{given} holds no image, PDF or video{other}")


def _starts(path: str, text: str) -> bool:
    if os.path.isfile(path):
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
