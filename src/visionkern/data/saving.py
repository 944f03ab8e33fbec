"""Writes checkpoints. One replaces an earlier one of ours, and nothing else."""

import json
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import Any

from safetensors.torch import save_file
from torch import Tensor

from . import output
from .checkpoint import (
    ADAPTER_CONFIG,
    ADAPTER_FILES,
    FORMAT_VERSION,
    QUANTIZED_FILE,
    QUANTIZED_KEY,
    QUANTIZED_VERSION,
    SETTINGS,
    VERSION_KEY,
    WEIGHT_FILES,
    Checkpoint,
    stamp,
)
from .errors import CheckpointError

_CONFIG = "config.json"
_FILES_KEY = "visionkern_files"
_THEIR_MARK = "transformers_version"  # it keeps our key when it saves a model that we once saved


@contextmanager
def saving(folder: Path, overwrite: bool, loaded: Mapping[Path, object] | None = None) -> Iterator[Path]:
    """Gives a folder to fill. Its files move into `folder` once all are whole.

    `loaded` has the `stamp` of each file that the model came from. Those that are unchanged are its own too.
    """
    # Saves take turns, as when every rank makes one. A training run keeps them out.
    with output.locked(folder, "saving", wait=True), output.staging(folder) as scratch:
        yield scratch
        # The config goes first, so that what a killed save leaves is known for ours.
        staged = {folder / _CONFIG: scratch / _CONFIG} | output.files_of(scratch, folder)
        config = json.loads((scratch / _CONFIG).read_bytes())
        write_config(scratch, config | {_FILES_KEY: sorted(x.relative_to(folder).as_posix() for x in staged)})
        own = _saved_files(folder, staged.keys(), config)
        own |= {
            x
            for x in staged
            if x.is_file() and (loaded or {}).get(folder.resolve() / x.relative_to(folder)) == stamp(x)
        }
        output.publish(staged, overwrite, own)


def write(
    folder: Path, tensors: Mapping[str, Tensor], config: Mapping[str, Any], texts: Mapping[str, str]
) -> None:
    """Fills a folder that `saving` gave."""
    for name, text in texts.items():
        (folder / name).write_text(text, "utf-8")
    write_config(folder, config)
    _write_tensors(folder / WEIGHT_FILES[0], tensors)


def add_quantized(folder: Path, kind: str, tensors: Mapping[str, Tensor]) -> None:
    write_config(folder, json.loads((folder / _CONFIG).read_bytes()) | {QUANTIZED_KEY: kind})
    _write_tensors(folder / QUANTIZED_FILE, tensors)


def write_adapter(
    folder: Path, model: Path, settings: Mapping[str, Any], tensors: Mapping[str, Tensor]
) -> None:
    """As PEFT saves one, with the settings files of the `model` that it was merged into."""
    with output.staging(folder) as scratch:
        for name in (x for x in chain(*SETTINGS) if (model / x).is_file()):
            shutil.copy(model / name, scratch / name)
        (scratch / ADAPTER_CONFIG).write_text(as_json(settings), "utf-8")
        _write_tensors(scratch / ADAPTER_FILES[0], tensors)
        output.publish(output.files_of(scratch, folder), overwrite=True)


def _write_tensors(path: Path, tensors: Mapping[str, Tensor]) -> None:
    """One without storage keeps its shape, before a last axis of 0."""
    stored = {
        name: x.new_empty((*x.shape, 0), device="cpu") if x.is_meta else x.detach().cpu().contiguous()
        for name, x in tensors.items()
    }
    save_file(stored, path, {"format": "pt"})
    shutil.copymode(path.with_name(_CONFIG), path)  # safetensors makes its file private


def write_config(folder: Path, config: Mapping[str, Any]) -> None:
    ours = {name: value for name, value in config.items() if name != _THEIR_MARK}
    version = QUANTIZED_VERSION if QUANTIZED_KEY in config else FORMAT_VERSION
    (folder / _CONFIG).write_text(as_json(ours | {VERSION_KEY: version}), "utf-8")


def as_json(content: Mapping[str, Any]) -> str:
    return json.dumps(content, indent=2, ensure_ascii=False) + "\n"


def _saved_files(folder: Path, coming: Iterable[Path], new: Mapping[str, Any]) -> set[Path]:
    """Those of a checkpoint that visionkern saved there. Quantised weights never replace exact ones."""
    try:
        config = Checkpoint(str(folder.absolute())).config
    except CheckpointError:
        return set()
    if VERSION_KEY not in config or _THEIR_MARK in config or QUANTIZED_KEY in new.keys() - config.keys():
        return set()
    if _FILES_KEY in config:
        return output.listed(folder, config[_FILES_KEY])
    # 0.1.0 listed none, but every family wrote these.
    common = _CONFIG, WEIGHT_FILES[0]
    return (
        set(coming)
        if config.get("model_type") == new.get("model_type")
        else {folder / name for name in common}
    )
