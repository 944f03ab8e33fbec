"""What a job has finished so far: a line of its settings, and then a line of JSON for each item."""

import hashlib
import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO

_VERSION = 1


class Journal:
    """Its records are read from the file each time, so that a long job takes no more memory."""

    def __init__(self, path: Path, file: BinaryIO, settings: dict[str, Any]) -> None:
        self._path, self._file = path, file
        stored = settings = json.loads(json.dumps(settings | {"version": _VERSION}))
        self._count = end = 0
        try:
            for number, line in enumerate(self._lines()):
                content = {**json.loads(line)}
                stored = stored if number else content
                end, self._count = end + len(line), number
        except (TypeError, ValueError):
            raise ValueError(f"{path} is damaged; delete it to start again") from None
        # The commits are what the job resumes with, and no choice of its command.
        names = (name for name in settings | stored if name != "commits")
        changed = [name for name in names if stored.get(name) != settings.get(name)]
        if changed and self._count:
            raise ValueError(
                f"{path} holds an unfinished job whose {changed[0]} is {stored.get(changed[0])!r:.200}, not "
                f"{settings.get(changed[0])!r:.200}; repeat its command to resume it, or delete that file"
            )
        file.truncate(end if self._count else 0)
        if not self._count:
            self._write(settings)

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return map(json.loads, islice(self._lines(), 1, None))

    def add(self, record: dict[str, Any]) -> None:
        self._write(record)
        self._count += 1

    def _lines(self) -> Iterator[bytes]:
        with self._path.open("rb") as file:
            yield from (line for line in file if line.endswith(b"\n"))  # a kill may have cut the last short

    def _write(self, content: dict[str, Any]) -> None:
        self._file.write(json.dumps(content).encode() + b"\n")
        self._file.flush()


def commits_field(commits: dict[str, str]) -> dict[str, dict[str, str]]:
    """For a job's output and summary, which have none if no model came from the hub."""
    return {"commits": commits} if commits else {}


def commits_in(path: Path) -> dict[str, str] | None:
    """Of the hub's models that an unfinished job began with, or None if 0.1.0 began it, and recorded none."""
    with suppress(OSError, TypeError, ValueError), path.open("rb") as file:  # `Journal` names any damage
        settings = {**json.loads(file.readline())}
        if file.readline().endswith(b"\n"):
            return dict(settings["commits"]) if "commits" in settings else None
    return {}


def digest(values: Iterable[object]) -> str:
    """Stands in the settings for a list that is too long to store."""
    hashed = hashlib.sha256()
    for value in values:
        hashed.update(json.dumps(value).encode())
    return hashed.hexdigest()[:12]


@contextmanager
def journal(path: Path, settings: dict[str, Any]) -> Iterator[Journal]:
    """Resumes the job that `path` holds. The file goes when the block ends without an error."""
    from filelock import FileLock, Timeout  # slow to import

    try:
        held = FileLock(lock := path.with_name(f".{path.name}.lock")).acquire(timeout=0)
    except Timeout:
        raise ValueError(f"another job is writing {path}; stop it, or choose another --out") from None
    with held:
        with path.open("ab") as file:
            done = Journal(path, file, settings)
            try:
                yield done
            except BaseException:
                if not len(done):  # there is nothing to resume
                    path.unlink()
                    lock.unlink(missing_ok=True)
                raise
        path.unlink()
    lock.unlink(missing_ok=True)
