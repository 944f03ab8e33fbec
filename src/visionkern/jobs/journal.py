"""What a job has finished so far: a line of JSON for its settings, and then one for each picture.

An entry belongs to its input's path, size, time of change, part and caption, and not to a place in a list.
"""

import hashlib
import json
import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..data import output
from ..data.inputs import Item, examine, was_deleted

VERSION = 2

# `Result.to_dict()`, with the `page`, or the `frame` and its `time`; or what `labelling` gives for a caption.
Record = dict[str, Any]


class Journal:
    """The file is made at the first entry. Records are read from it each time, and not held in memory."""

    def __init__(self, path: Path) -> None:
        self.path, self.header = path, read_header(path)
        self._offsets: dict[str, int] = {}  # by key
        self._failed: dict[str, int] = {}  # in earlier runs; they are tried again
        self._end = 0  # of its last whole line
        if self.header and self.header["version"] == VERSION:
            for offset, entry in self._entries():
                kept = self._failed if entry["record"].get("error") else self._offsets
                kept[_key(entry["input"])] = offset

    def __len__(self) -> int:
        return len(self._offsets)

    def __contains__(self, item: Item) -> bool:
        return key_of(item) in self._offsets

    def has_tried(self, item: Item) -> bool:
        return item in self or key_of(item) in self._failed

    def begin(self, settings: dict[str, Any], commits: dict[str, str], of_first_release: bool) -> None:
        """Refuses settings other than those of the finished work."""
        if self:
            expect_settings(self.path, self.header["settings"], settings)
            os.truncate(self.path, self._end)
        else:
            self.path.unlink(missing_ok=True)
            self.header = {"version": VERSION, "settings": settings, "commits": commits}
            self.header["of_first_release"], self._end = of_first_release, 0

    def add(self, item: Item, record: Record) -> None:
        line = _line({"input": _identity(item), "record": record})
        if self._end:
            output.append(self.path, line)
        else:
            output.write_file(_line(self.header) + line, iter([self.path]))
            self._end = len(_line(self.header))
        self._offsets[key_of(item)] = self._end
        self._end += len(line)

    def records(self, items: Iterable[Item]) -> Iterator[tuple[Item, Record]]:
        with self.path.open("rb") as file:
            for item in items:
                file.seek(self._offsets[key_of(item)])
                yield item, json.loads(file.readline())["record"] | {"source": item.file.source}

    def others(self, items: Iterable[Item]) -> list[str]:
        """The file of each finished picture that these lack, unless it was changed or deleted."""
        wanted, found = {key_of(item): item.file for item in items}, []
        if self._offsets.keys() - wanted.keys():
            read = {file.path for file in wanted.values() if not file.error}
            for _, entry in self._entries():
                path, *stamp = entry["input"][:3]
                if path not in read and not entry["record"].get("error"):
                    file = examine(path)
                    found += (
                        [path] if (not was_deleted(file) if file.error else [*file.stamp] == stamp) else []
                    )
        return found

    def _entries(self) -> Iterator[tuple[int, dict[str, Any]]]:
        """A kill may spoil the last line, and a power cut any. Only those pictures are done again."""
        with self.path.open("rb") as file:
            self._end = len(file.readline())
            for line in (line for line in file if line.endswith(b"\n")):
                offset, self._end = self._end, self._end + len(line)
                with suppress(LookupError, TypeError, ValueError):
                    entry = json.loads(line)
                    yield offset, {"input": list(entry["input"]), "record": dict(entry["record"])}


def read_header(path: Path) -> dict[str, Any]:
    """Empty if there is no journal. Any other file of that name is left alone."""
    if not path.exists() or not path.stat().st_size:
        return {}
    try:
        with path.open("rb") as file:
            header: dict[str, Any] = json.loads(file.readline())
        if header["version"] > VERSION:
            raise OSError(f"{path} has format version {header['version']}; upgrade visionkern to resume it")
        if not any(name in header for name in ("settings", "list of files", "captions")):
            raise ValueError
    except (LookupError, TypeError, ValueError):
        raise ValueError(f"{path} is not a job's journal, or is damaged; move it to start again") from None
    return header


def expect_settings(path: Path, stored: dict[str, Any], settings: dict[str, Any]) -> None:
    settings = json.loads(json.dumps(settings))
    for name in (name for name in settings | stored if stored.get(name) != settings.get(name)):
        raise ValueError(
            f"{path} holds an unfinished job whose {name} is {stored.get(name)!r:.200}, not "
            f"{settings.get(name)!r:.200}; repeat its command to resume it, or delete that file"
        )


def key_of(item: Item) -> str:
    return _key(_identity(item))


def digest(values: Iterable[object], length: int = 12) -> str:
    """Stands for a list that is too long to store."""
    hashed = hashlib.sha256()
    for value in values:
        hashed.update(json.dumps(value).encode())
    return hashed.hexdigest()[:length]


def _identity(item: Item) -> list[Any]:
    return [item.file.path, *item.file.stamp, item.part, item.file.caption]


def _key(identity: list[Any]) -> str:
    return digest([identity], 24)


def _line(content: dict[str, Any]) -> bytes:
    return json.dumps(content).encode() + b"\n"


def still_of(stills: Path, item: Item) -> Path:
    """By identity, since a stem may change when files are added."""
    return stills / f"{key_of(item)}.jpg"
