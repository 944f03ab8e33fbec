"""Stops a job part-way, watches what it does, and writes its journal as 0.1.0 did."""

import hashlib
import json
import shutil
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

from visionkern.data.inputs import find_inputs
from visionkern.jobs.journal import Journal


def stopped_after(count):
    real = Journal.add

    def add(self, item, record):
        if len(self) == count:
            if count:
                with self.path.open("ab") as file:
                    file.write(b'{"input": ["/pho')
            raise KeyboardInterrupt
        real(self, item, record)

    return mock.patch.object(Journal, "add", add)


@contextmanager
def labelled():
    """The pictures that a model is run on."""
    real, names = Journal.add, []

    def add(self, item, record):
        names.extend([str(item)] if self.path.name.endswith(".progress.jsonl") else [])
        real(self, item, record)

    with mock.patch.object(Journal, "add", add):
        yield names


def _digest(values):
    return hashlib.sha256("".join(map(json.dumps, values)).encode()).hexdigest()[:12]


def as_first_format(out, inputs=(), captions=(), model=None):
    """`captions` are each image's name and its caption."""
    out = Path(out)
    path = out.with_name(f"{out.name}.progress.jsonl")
    header, *entries = map(json.loads, path.read_text().split("\n")[:-1])
    path.unlink()
    given, records = header["settings"], [entry["record"] for entry in entries]
    model = model or given.pop("model")
    if captions:
        names = "threshold iou_threshold image_threshold agreement_iou agree relabel image_size text_encoder"
        first = {name: given.get(name) for name in (*names.split(), "dtype")}
        first |= {"clip": given["clip"] or "none", "models": [model], "captions": _digest([captions])}
        records = [{name: x for name, x in record.items() if name != "truncated"} for record in records]
        path = out.with_suffix(".progress.jsonl")
    else:
        later = "file of captions", "digest of weights and settings", "clip"
        first, found = (
            {name: x for name, x in given.items() if name not in later},
            find_inputs(inputs, [], 1, 200),
        )
        weights = [Path(model)] if Path(model).is_file() else Path(model).glob("*.safetensors")
        first["weights"] = _digest((x.name, x.stat().st_size, x.stat().st_mtime_ns) for x in weights)
        first |= {"model": model, "list of files": _digest((x.path, x.parts) for x in found.files)}
        records = [x | {"source": item.file.source} for x, item in zip(records, found, strict=False)]
        if (stills := out.with_name(f".{out.name}.stills")).exists():
            shutil.rmtree(stills)
            (old := Path(f"{out}.images") if out.suffix else stills.with_suffix(".partial") / "images").mkdir(
                parents=True
            )
            (old / "clip.000000.jpg").write_text("a frame")
    path.write_text("".join(json.dumps(x) + "\n" for x in (first | {"version": 1}, *records)))
