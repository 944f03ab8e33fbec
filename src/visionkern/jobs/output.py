"""The files that a job makes. Until they are published, it may be killed at any point and repeated."""

import json
import os
from collections.abc import Iterable
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from ..data import output
from ..data.dataset import Sample
from ..labelling.captions import as_coco
from . import formats
from .formats import Labels
from .inputs import Inputs, is_our_dataset
from .reader import Reader, still_of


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
        path, is_folder = self.path, self.path.is_dir()
        if path.exists() and is_folder != (self.kind == "yolo"):
            raise ValueError(
                f"{path} exists, and is a {'folder' if is_folder else 'file'}; choose another --out"
            )
        if not self.overwrite:
            output.expect_free(
                x for x in reversed(self.paths) if x != path or not is_folder or any(x.iterdir())
            )

    def expect_apart(self, inputs: Iterable[str]) -> None:
        """Not even --overwrite replaces what the job reads."""
        if there := tuple(os.path.join(x, "") for x in self.paths if x.exists()):
            for each in inputs:
                if any(
                    os.path.join(x(each), "").startswith(there) for x in (os.path.abspath, os.path.realpath)
                ):
                    raise ValueError(f"the output would replace the input {each}; choose another --out")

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
        written = [path for path, new in staged.items() if new.exists()]
        if self.path.is_dir():
            staged |= self._inside(staged.pop(self.path))
        made = {path: new for path, new in staged.items() if os.path.lexists(new)}
        output.publish(made, self.overwrite)
        for path in staged.keys() - made.keys() if self.overwrite else ():
            output.remove(path)  # an earlier job's, which would pass for this one's
        return written

    def _inside(self, new: Path) -> dict[Path, Path]:
        """A folder that is there stays. One that no job made loses only the files of the same names."""
        if not self.overwrite or is_our_dataset(self.path):
            return {self.path / name: new / name for name in formats.YOLO_PARTS}
        return {
            self.path / x.relative_to(new): x for x in sorted(new.rglob("*"), reverse=True) if not x.is_dir()
        }

    def _write_votes(self, labels: Labels, paths: dict[str, Path]) -> None:
        samples = [Sample(0, Path(x.path), (0, 0), (), x.caption) for x in labels.inputs.files]
        records = [record for _, record in labels]
        for part, path in paths.items():
            content = as_coco(samples, records, part, labels.inputs.root, labels.models)
            content["info"] |= labels.commits
            if content["images"]:
                path.write_text(json.dumps(content), "utf-8")


def _gather_stills(labels: Labels, folder: Path) -> None:
    """One that is missing, as after a kill in this very step, is drawn again."""
    if (stills := labels.job.stills) is None:
        return
    folder.mkdir(parents=True)
    with closing(Reader(labels.job.dpi, stills)) as reader:
        for item in (item for _, item, _ in labels.good() if item.file.unit):
            if not still_of(item, stills).exists() and (error := reader.read(item).error):
                raise OSError(f"{item}: {error}; repeat the command to resume")
            still_of(item, stills).rename(folder / f"{item.stem}.jpg")
