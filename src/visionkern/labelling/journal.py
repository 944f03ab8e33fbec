"""What a job has finished so far: a line of its settings, and then a line of JSON for each item."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

_VERSION = 1


class Journal:
    def __init__(self, path: Path, file: BinaryIO, settings: dict[str, Any]) -> None:
        self._file, settings = file, json.loads(json.dumps(settings | {"version": _VERSION}))
        file.seek(0)
        whole = file.read().rpartition(b"\n")  # a kill may have cut the last line short
        try:
            stored, *self.records = [json.loads(line) for line in whole[0].splitlines()] or [settings]
            changed = [name for name, value in settings.items() if stored.get(name) != value]
        except (AttributeError, ValueError):
            raise ValueError(f"{path} is damaged; delete it to start again") from None
        if changed and self.records:
            raise ValueError(
                f"{path} holds an unfinished job whose {changed[0]} is {stored.get(changed[0])!r:.200}, not "
                f"{settings[changed[0]]!r:.200}; repeat its command to resume it, or delete that file"
            )
        file.truncate(len(whole[0]) + 1 if self.records else 0)
        if not self.records:
            self._write(settings)

    def add(self, record: dict[str, Any]) -> None:
        self._write(record)
        self.records.append(record)

    def _write(self, content: dict[str, Any]) -> None:
        self._file.write(json.dumps(content).encode() + b"\n")
        self._file.flush()


@contextmanager
def journal(path: Path, settings: dict[str, Any]) -> Iterator[Journal]:
    """Resumes the job that `path` holds. The file goes when the block ends without an error."""
    from filelock import FileLock, Timeout  # slow to import

    try:
        held = FileLock(lock := path.with_name(f".{path.name}.lock")).acquire(timeout=0)
    except Timeout:
        raise ValueError(f"another job is writing {path}; stop it, or choose another --out") from None
    with held:
        with path.open("a+b") as file:
            yield Journal(path, file, settings)
        path.unlink()
    lock.unlink(missing_ok=True)
