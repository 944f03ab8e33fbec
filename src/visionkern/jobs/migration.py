"""Turns a journal of format 1, whose records follow a fixed list of pictures, into one of format 2."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import closing, suppress
from itertools import islice
from pathlib import Path
from typing import Any

from ..data import output
from ..data.checkpoint import stamp
from ..data.images import shown_size
from ..data.inputs import Inputs, Item, examine, was_deleted
from ..data.reader import Reader
from ..models.source import folder_or_id, resolved_name
from .job import Job
from .journal import Journal, Record, digest, expect_settings, read_header
from .output import Output, stills_in

_WEIGHTS = ".safetensors", ".bin", ".pt", ".pth"


def claim_journal(out: Output) -> None:
    """A job on captions kept its journal under another name."""
    old = out.path.with_suffix(".progress.jsonl")
    with suppress(OSError, ValueError):
        if out.of_captions and not out.journal.exists() and "captions" in read_header(old):
            old.rename(out.journal)
            output.remove(_lock_of(old))


def has_first_format(journal: Journal) -> bool:
    return journal.header.get("version") == 1 and any(_records(journal.path))


def migrated(old: Journal, job: Job, inputs: Inputs, settings: dict[str, Any], out: Output) -> Journal:
    """Format 1 has no identities. A record is kept if its file is no newer, and reads at the same size."""
    _expect_same_job(old, job, inputs, settings)
    new, written = Journal(out.scratch / "journal"), old.path.stat().st_mtime_ns
    new.begin(settings, job.commits or {}, True)
    with closing(Reader(job.dpi)) as reader:
        for item, record in _paired(old, inputs):
            if item.file.error and not (record.get("error") or was_deleted(item.file)):
                raise OSError(
                    f"{old.path} has labels of {item.file.path}; bring that back within reach to resume"
                )
            unchanged = not item.file.error and item.file.stamp[1] <= written and not record.get("error")
            if unchanged and ("size" not in record or _size(item, reader) == tuple(record["size"])):
                new.add(item, record)
    if not out.path.exists():  # its pages and frames are drawn again, into their new place
        for still in stills_in(out.images):
            still.unlink()
        with suppress(OSError):
            out.images.rmdir()
    output.publish({old.path: new.path}, overwrite=True) if new else old.path.unlink()
    output.remove(_lock_of(old.path))
    return Journal(old.path)


def _lock_of(journal: Path) -> Path:
    return journal.with_name(f".{journal.name}.lock")


def _expect_same_job(old: Journal, job: Job, inputs: Inputs, settings: dict[str, Any]) -> None:
    stored, now = dict(old.header), dict(settings)
    del stored["version"], now["digest of weights and settings"]
    stored.pop("list of files", None)
    stored["file of captions"] = (job.captions or "another") if "captions" in stored else None
    stored["model"] = " and ".join(map(resolved_name, stored.pop("models", None) or [stored["model"]]))
    if "captions" in stored:
        if stored.pop("captions") not in _caption_digests(inputs):
            raise ValueError(
                f"{old.path} is of other captions; resume with those, and any new ones after them"
            )
        stored |= {name: now[name] for name in ("format", "every", "dpi")}
        stored |= {name: folder_or_id(stored[name]) for name in ("clip", "text_encoder") if stored[name]}
        stored["clip"] = None if stored["clip"] == "none" else stored["clip"]
    else:
        files = [*model.iterdir()] if (model := Path(job.models[0])).is_dir() else [model]
        now["weights"] = digest(
            (x.name, *stamp(x)) for x in sorted(files) if x.is_file() and x.suffix in _WEIGHTS
        )
    expect_settings(old.path, stored, now)


def _caption_digests(inputs: Inputs) -> Iterator[str]:
    """Format 1's, of the list as it was after each caption."""
    hashed = hashlib.sha256()
    for place, file in enumerate(inputs.files):
        hashed.update(f"{', ' if place else '['}{json.dumps([Path(file.path).name, file.caption])}".encode())
        (whole := hashed.copy()).update(b"]")
        yield whole.hexdigest()[:12]


def _records(path: Path) -> Iterator[Record]:
    """Up to a damaged line, after which their places are not known."""
    with path.open("rb") as file, suppress(TypeError, ValueError):
        yield from ({**json.loads(line)} for line in islice(file, 1, None))


def _paired(old: Journal, inputs: Inputs) -> Iterator[tuple[Item, Record]]:
    listed = digest((x.path, x.parts) for x in inputs.files)
    if old.header.get("list of files", listed) == listed:
        yield from zip(inputs, _records(old.path), strict=False)
        return
    for record in _records(old.path):
        unit = next((name for name in ("page", "frame") if name in record), None)
        part = record[unit] - (unit == "page") if unit else 0
        yield Item(examine(record["source"])._replace(unit=unit), part), record


def _size(item: Item, reader: Reader) -> tuple[int, int] | None:
    if item.file.unit:
        return getattr(reader.read(item).image, "size", None)
    with suppress(OSError, ValueError):
        return shown_size(item.file.path)
    return None
