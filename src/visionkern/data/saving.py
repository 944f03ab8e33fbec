"""Writes checkpoints. One replaces an earlier one of ours, and nothing else."""

import json
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors.torch import save_file
from torch import Tensor

from . import output
from .checkpoint import FORMAT_VERSION, VERSION_KEY, WEIGHT_FILES, Checkpoint
from .errors import CheckpointError

_CONFIG = "config.json"
_THEIR_MARK = "transformers_version"  # it keeps our key when it saves a model that we once saved


@contextmanager
def saving(folder: Path, overwrite: bool) -> Iterator[Path]:
    """Gives a folder to fill. Its files move into `folder` once all are whole."""
    # Saves take turns, as when every rank makes one. A training run keeps them out.
    with output.locked(folder, "saving", wait=True), output.staging(folder) as scratch:
        yield scratch
        # The config goes first, so that what a killed save leaves is known for ours.
        files = sorted(filter(Path.is_file, scratch.rglob("*")), key=lambda x: x != scratch / _CONFIG)
        staged = {folder / x.relative_to(scratch): x for x in files}
        kind = _our_kind(folder)
        if kind and kind != _our_kind(scratch) and not overwrite:  # it had no folders of parts
            output.expect_free(x for x in staged if x.parent != folder and not _our_kind(x.parent))
        output.publish(staged, overwrite or kind is not None)


def write(
    folder: Path, tensors: Mapping[str, Tensor], config: Mapping[str, Any], texts: Mapping[str, str]
) -> None:
    """Fills a folder that `saving` gave."""
    stored = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    save_file(stored, folder / WEIGHT_FILES[0], {"format": "pt"})
    for name, text in texts.items():
        (folder / name).write_text(text, "utf-8")
    write_config(folder, config)
    shutil.copymode(folder / _CONFIG, folder / WEIGHT_FILES[0])  # safetensors makes its file private


def write_config(folder: Path, config: Mapping[str, Any]) -> None:
    ours = {name: value for name, value in config.items() if name != _THEIR_MARK}
    (folder / _CONFIG).write_text(as_json(ours | {VERSION_KEY: FORMAT_VERSION}), "utf-8")


def as_json(content: Mapping[str, Any]) -> str:
    return json.dumps(content, indent=2, ensure_ascii=False) + "\n"


def _our_kind(folder: Path) -> str | None:
    """The `model_type` of a checkpoint that visionkern saved."""
    try:
        config = Checkpoint(str(folder.absolute())).config
    except CheckpointError:
        return None
    return str(config.get("model_type")) if VERSION_KEY in config and _THEIR_MARK not in config else None
