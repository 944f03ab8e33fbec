"""The files that a job makes, and the order of steps that lets it be killed between any two."""

import json
import os
import shutil
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from . import formats
from .worker import Job, Record


@dataclass(frozen=True)
class Output:
    path: Path
    kind: str  # one of `formats.FORMATS`

    @property
    def journal(self) -> Path:
        return self._beside("progress.jsonl")

    @property
    def stills(self) -> Path | None:
        return {"coco": self._beside("images"), "yolo": self._staged / "images"}.get(self.kind)

    @property
    def _staged(self) -> Path:
        """It is there from the first record until it is renamed to `path`."""
        return self.path.with_name(f".{self.path.name}.partial")

    def _beside(self, suffix: str) -> Path:
        return self.path.with_name(f"{self.path.name}.{suffix}")

    def expect_free(self) -> None:
        path = self.path
        if path.exists() and not (self.kind == "yolo" and path.is_dir() and not any(path.iterdir())):
            raise ValueError(f"{path} exists, and may hold corrections; move it, or choose another --out")
        if path == Path.cwd() or os.path.ismount(path):
            raise ValueError(f"the output cannot take the place of {path}; give --out a folder inside it")

    def expect_new(self) -> None:
        self.expect_free()
        if self.stills and self.kind == "coco" and self.stills.exists():
            raise ValueError(f"{self.stills} holds another job's pictures; move it, or choose another --out")

    def clear(self) -> None:
        """Of a job that has no record."""
        for path in filter(None, (self._staged, self.stills)):
            shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)

    def begin(self, job: Job) -> None:
        self._staged.mkdir(exist_ok=True) if self.kind == "yolo" else self._staged.touch()
        for folder in filter(None, (job.previews, job.stills)):
            folder.mkdir(parents=True, exist_ok=True)

    def finish(self, job: Job, records: Iterable[Record], model: str) -> None:
        if self.path.exists() and not self._staged.exists():
            return  # only the journal's removal was left
        (errors := self._beside("errors.jsonl")).unlink(missing_ok=True)
        if self.kind != "jsonl" and any(record["error"] for record in records):
            with errors.open("w") as file:
                for record in (record for record in records if record["error"]):
                    print(json.dumps({name: x for name, x in record.items() if x is not None}), file=file)
        formats.write(self._staged, self.kind, job, records, model)
        self.expect_free()
        self._staged.replace(self.path)
