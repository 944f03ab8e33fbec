"""What a run needs to go on after a kill: one file, which is replaced whole."""

import json
from collections.abc import Mapping
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Any

import torch

from ..data import output
from ..data.checkpoint import SETTINGS, WEIGHT_FILES, stamp
from ..data.errors import CheckpointError, first_line
from ..data.saving import as_json
from .pictures import CONFUSION, CURVES, PREDICTIONS

STATE_FILE, LOG_FILE, ORIGIN_FILE = "training_state.pt", "training_log.jsonl", "training_origin.json"
BEST_FOLDER, ADAPTER_FOLDER = "best", "adapter"
_VERSION = 1


def expect_room(folder: Path) -> None:
    """Of a run that has saved nothing, so that it does not learn of a file in its way hours later."""
    log: tuple[str, ...] = LOG_FILE, ORIGIN_FILE
    with suppress(OSError, TypeError, ValueError):
        if sorted(json.loads((folder / ORIGIN_FILE).read_bytes())) == ["commits", "model"]:
            log = ()  # they are a killed run's
    output.expect_free(folder / name for name in chain(*SETTINGS, WEIGHT_FILES[:1], log))
    output.expect_free(
        folder / name for name in (BEST_FOLDER, ADAPTER_FOLDER, CURVES, CONFUSION, PREDICTIONS)
    )


def has_latest_model(folder: Path) -> bool:
    """Whether the checkpoint was saved after the state, by the run or by its user."""
    with suppress(OSError):
        return stamp(folder / WEIGHT_FILES[0])[1] > stamp(folder / STATE_FILE)[1]
    return False


def read_state(folder: Path, identity: dict[str, Any]) -> dict[str, Any] | None:
    """The state of the run that `identity` describes, or None if the folder holds no run.

    One that has ended may be given more steps.
    """
    if (state := _load(folder)) is None:
        return None
    stored = state["identity"]
    for name, value in identity.items():
        ended = state["step"] == stored.get("steps") or state.get("stopped")
        if stored.get(name) != value and not (name == "steps" and ended and value > stored[name]):
            raise ValueError(
                f"{folder} holds a run whose {name} is {stored.get(name)!r}, not {value!r}; "
                "repeat its command to resume it, or choose another folder"
            )
    return state


def identity_in(folder: Path) -> dict[str, Any] | None:
    """Of the run that the folder holds, which may have begun on another card or under other defaults."""
    state = _load(folder, mmap=True)  # so the weights are not read
    return None if state is None else dict(state["identity"])


def _load(folder: Path, mmap: bool = False) -> dict[str, Any] | None:
    if not (path := folder / STATE_FILE).exists():
        return None
    try:
        state: dict[str, Any] = torch.load(path, map_location="cpu", weights_only=True, mmap=mmap)
        version, state["identity"] = state["version"], dict(state["identity"])
    except Exception as error:  # the unpickler raises every kind
        raise CheckpointError(f"{path} is damaged ({first_line(error)}); choose another folder") from None
    if version != _VERSION:
        raise CheckpointError(f"{path} has format version {version}, and this visionkern reads {_VERSION}")
    return state


def write_state(folder: Path, state: dict[str, Any], again: bool) -> None:
    with output.staging(folder) as scratch:
        with (scratch / STATE_FILE).open("wb") as file:
            torch.save(state | {"version": _VERSION}, file)
        output.publish({folder / STATE_FILE: scratch / STATE_FILE}, overwrite=again)


def write_origin(folder: Path, origin: str, commits: Mapping[str, str]) -> None:
    text = as_json({"model": origin, "commits": dict(commits)})
    output.write_file(text.encode(errors="replace"), iter([folder / ORIGIN_FILE]), overwrite=True)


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


def begin_log(folder: Path, records: list[dict[str, float]]) -> None:
    output.write_file(b"".join(map(_line, records)), iter([folder / LOG_FILE]), overwrite=True)


def add_to_log(folder: Path, record: dict[str, float]) -> None:
    output.append(folder / LOG_FILE, _line(record))


def _line(record: dict[str, float]) -> bytes:
    return (json.dumps(record, ensure_ascii=False) + "\n").encode()
