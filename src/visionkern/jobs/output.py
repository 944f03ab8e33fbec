"""The files that a job makes. Until they are published, it may be killed at any point and repeated."""

import json
import os
import re
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from ..data import output
from ..data.dataset import Sample
from ..data.inputs import Inputs
from ..data.reader import Reader
from ..labelling.captions import as_coco
from . import formats
from .formats import Labels
from .journal import still_of

_LIST = ".visionkern-files.json"  # of a YOLO folder, to which people add their own


@dataclass(frozen=True)
class Output:
    path: Path
    kind: str  # one of `formats.FORMATS`
    of_captions: bool
    overwrite: bool

    @property
    def journal(self) -> Path:
        return self._beside("progress.jsonl")

    @property
    def scratch(self) -> Path:
        return output.scratch_of(self.path.parent, self.path.name)

    @property
    def stills(self) -> Path:
        """Pages and frames wait here, and like the journal outlast a kill."""
        return self.scratch.with_suffix(".stills")

    @property
    def images(self) -> Path:
        """Where those of a COCO file end."""
        return self._beside("images")

    @property
    def paths(self) -> list[Path]:
        """All that it may publish."""
        others = [] if self.kind == "jsonl" else [self._errors]
        if self.kind == "coco":
            others.append(self._review if self.of_captions else self.images)
        return [*others, self.path]

    @property
    def _errors(self) -> Path:
        return self._beside("errors.jsonl")

    @property
    def _review(self) -> Path:
        return self.path.with_suffix(".review.json")

    def _beside(self, suffix: str) -> Path:
        return self.path.with_name(f"{self.path.name}.{suffix}")

    def expect_free(self) -> None:
        folder = self.path if self.kind == "yolo" else self.images
        if folder in self.paths and os.path.lexists(folder):
            if not (folder.is_dir() and os.access(folder, os.W_OK)) or os.path.ismount(folder):
                raise ValueError(f"the output cannot take the place of {folder}; choose another --out")
            output.expect_free([folder] if not self.overwrite and any(folder.iterdir()) else [])
        output.expect_free((x for x in reversed(self.paths) if x != folder), self.overwrite)

    def image_root(self, inputs: Inputs) -> Path:
        """The folder that COCO's file names start from."""
        paged = {file.unit is not None for file in inputs.files if not file.error} or [False]
        return Path(os.path.commonpath([self.images if each else inputs.root for each in paged]))

    def finish(self, labels: Labels) -> list[Path]:
        """Gives what it published, which is nothing for captions that led to no box."""
        staged = {path: self.scratch / f"{number}" for number, path in enumerate(self.paths)}
        new = staged[self.path]
        if self.of_captions:
            self._write_votes(labels, {"accepted": new, "review": staged[self._review]})
        elif self.kind == "jsonl":
            formats.write_lines(new, (record for _, record in labels))
        elif self.kind == "yolo":
            _gather_stills(labels, new / "images")
            formats.write_yolo(new, labels)
            (new / _LIST).write_text(json.dumps([x.as_posix() for x in output.files_of(new, Path())]))
        else:
            _gather_stills(labels, staged[self.images])
            with new.open("w", encoding="utf-8") as file:
                formats.write_coco(file, labels, self.image_root(labels.inputs), self.images)
        if not any(x.exists() for x in staged.values()):
            return []
        if self.kind != "jsonl" and any(record.get("error") for _, record in labels):
            failed = (record for _, record in labels if record.get("error"))
            formats.write_lines(
                staged[self._errors], ({k: x for k, x in r.items() if x is not None} for r in failed)
            )
        made = {path: new for path, new in staged.items() if new.exists()}
        moves: dict[Path, Path] = {}
        for path, new in made.items():  # a folder that is there stays, with all else that it holds
            moves |= output.files_of(new, path) if new.is_dir() and path.is_dir() else {path: new}
        output.publish(moves, self.overwrite, self._earlier() if self.overwrite else set())
        return [*made]

    def _earlier(self) -> set[Path]:
        """An earlier job's files, which would pass for this one's."""
        files = {*self.paths, *(stills_in(self.images) if self.images in self.paths else ())}
        with suppress(OSError, ValueError):
            files |= output.listed(self.path, json.loads((self.path / _LIST).read_bytes()))
        return files

    def _write_votes(self, labels: Labels, paths: dict[str, Path]) -> None:
        samples = [Sample(0, Path(x.path), (0, 0), (), x.caption) for x in labels.inputs.files]
        records = [record for _, record in labels]
        for part, path in paths.items():
            content = as_coco(samples, records, part, labels.inputs.root, labels.models)
            content["info"] |= labels.commits
            if content["images"]:
                path.write_text(json.dumps(content), "utf-8")


def stills_in(folder: Path) -> list[Path]:
    return [x for x in folder.glob("*.jpg") if re.fullmatch(r"[^.]+\.\d{6,}", x.stem)]


def _gather_stills(labels: Labels, folder: Path) -> None:
    """One that is missing, as after a kill in this very step, is drawn again."""
    if (stills := labels.job.stills) is None:
        return
    folder.mkdir(parents=True)
    with closing(Reader(labels.job.dpi, partial(still_of, stills))) as reader:
        for item in (item for _, item, _ in labels.good() if item.file.unit):
            if not still_of(stills, item).exists() and (error := reader.read(item).error):
                raise OSError(f"{item}: {error}; repeat the command to resume")
            still_of(stills, item).rename(folder / f"{item.stem}.jpg")
