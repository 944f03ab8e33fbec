"""What a run needs to go on after a kill: one file, which is replaced whole."""

import json
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout

from ..data.checkpoint import SCRATCH_PREFIX, as_json
from ..data.errors import CheckpointError, first_line

STATE_FILE, LOG_FILE, ORIGIN_FILE = "training_state.pt", "training_log.jsonl", "training_origin.json"
_VERSION = 1


@contextmanager
def writing_alone(folder: Path) -> Iterator[None]:
    """Keeps other runs out of the folder, and clears what a killed one was saving."""
    try:
        held = FileLock(folder / ".lock").acquire(timeout=0)
    except Timeout:
        raise ValueError(f"another run is writing to {folder}; stop it, or choose another folder") from None
    with held:
        for scratch in folder.glob(f"{SCRATCH_PREFIX}*"):
            shutil.rmtree(scratch)
        yield


def read_state(folder: Path, identity: dict[str, Any]) -> dict[str, Any] | None:
    """The state of the run that `identity` describes, or None for a folder in which one may start."""
    if not (path := folder / STATE_FILE).exists():
        if (folder / "config.json").exists():
            raise ValueError(f"{folder} holds a model that training would overwrite; choose another folder")
        return None
    try:
        state: dict[str, Any] = torch.load(path, map_location="cpu", weights_only=True)
        version, stored = state["version"], state["identity"]
    except Exception as error:  # the unpickler raises every kind
        raise CheckpointError(f"{path} is damaged ({first_line(error)}); choose another folder") from None
    if version != _VERSION:
        raise CheckpointError(f"{path} has format version {version}, and this visionkern reads {_VERSION}")
    for name, value in identity.items():
        if stored.get(name, value) != value:
            raise ValueError(
                f"{folder} holds a run whose {name} is {stored[name]!r}, not {value!r}; "
                "repeat its command to resume it, or choose another folder"
            )
    return state


def write_state(folder: Path, state: dict[str, Any]) -> None:
    with (partial := folder / f".{STATE_FILE}.partial").open("wb") as file:
        torch.save(state | {"version": _VERSION}, file)
        file.flush()
        os.fsync(file.fileno())
    partial.replace(folder / STATE_FILE)


def write_origin(folder: Path, origin: str, commits: Mapping[str, str]) -> None:
    (folder / ORIGIN_FILE).write_text(
        as_json({"model": origin, "commits": dict(commits)}), "utf-8", "replace"
    )


def commits_in(folder: Path) -> dict[str, str] | None:
    """Of the hub's models that a saved run began with, or None if 0.1.0 began it, and recorded none."""
    if not (folder / STATE_FILE).exists():
        return {}
    try:
        return dict(json.loads((folder / ORIGIN_FILE).read_text("utf-8-sig"))["commits"])
    except FileNotFoundError:
        return None
    except (LookupError, TypeError, ValueError):
        raise CheckpointError(
            f"{folder / ORIGIN_FILE} is damaged; restore it, or choose another folder"
        ) from None


def write_log(folder: Path, records: list[dict[str, float]], mode: str) -> None:
    with (folder / LOG_FILE).open(mode, encoding="utf-8") as file:
        file.writelines(json.dumps(record, ensure_ascii=False) + "\n" for record in records)
