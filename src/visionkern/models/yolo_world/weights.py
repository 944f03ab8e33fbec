"""Builds the module from a released file or from our own folder, and writes that folder."""

from dataclasses import asdict
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from ...data import saving
from ...data.checkpoint import Checkpoint
from ...data.errors import CheckpointError
from .. import weights
from ..config import from_keys
from . import MODEL_TYPE
from .config import YoloWorldConfig
from .modules import YoloWorld
from .released import read_released
from .vocabulary import Vocabulary

# Beside the module's weights in model.safetensors.
_VOCABULARY, _TOWER = "vocabulary", "text_tower."


class Loaded(NamedTuple):
    module: YoloWorld
    vocabulary: Vocabulary | None
    tower: dict[str, Tensor] | None  # the text encoder's weights, if the checkpoint has its own
    text_encoder: str | None  # its folder or hub id, if that is not the default


def _built(config: YoloWorldConfig, fixed_texts: int | None) -> YoloWorld:
    module = YoloWorld(config)
    if fixed_texts is not None:
        module.fix(torch.empty(fixed_texts, config.text_dim))
    return module


def _assigned(
    config: YoloWorldConfig, tensors: dict[str, Tensor], source: str, device: torch.device, dtype: torch.dtype
) -> YoloWorld:
    with weights.without_storage():
        module = _built(config, len(tensors["texts"]) if "texts" in tensors else None)
    wanted = module.state_dict()
    ours = {name: torch.tensor(0, device=device) for name in wanted if name.endswith("num_batches_tracked")}
    for name, x in tensors.items():
        ours[name] = weights.placed(x, device, dtype) if x.is_floating_point() else x.to(device, copy=True)
    if problem := weights.mismatch(ours, module):
        raise CheckpointError(f"{source}: the weights are not those of a YOLO-World: {problem}")
    module.load_state_dict(ours, assign=True)
    return module.eval()


def load_released(source: Path, device: torch.device, dtype: torch.dtype) -> Loaded:
    found = read_released(source)
    stored = None
    if found.names is not None and found.text_embeddings is not None:
        stored = Vocabulary(tuple(found.names), found.text_embeddings)
        if len(found.names) > 1 and not found.names[-1].strip():  # the authors' way to add a background
            stored = Vocabulary(stored.names[:-1], stored.embeddings.roll(1, 0))
    module = _assigned(found.config, found.tensors, str(source), device, dtype)
    return Loaded(module, stored, found.text_tower, None)


def load_saved(checkpoint: Checkpoint, device: torch.device, dtype: torch.dtype) -> Loaded:
    config, tensors = from_keys(YoloWorldConfig, checkpoint.config), dict(checkpoint.tensors())
    in_tower = [name for name in tensors if name.startswith(_TOWER)]
    tower = {name.removeprefix(_TOWER): tensors.pop(name).clone() for name in in_tower}
    stored, names, encoder = None, checkpoint.config.get("names"), checkpoint.config.get("text_encoder")
    if _VOCABULARY in tensors or "texts" in tensors:
        rows = tensors.pop(_VOCABULARY).to(torch.float32, copy=True)
        if not (isinstance(names, list) and all(isinstance(name, str) for name in names)):
            raise ValueError(f"names must be a list of strings, not {names!r:.80}")
        if rows.shape != (len(names) + bool(checkpoint.config.get("background")), config.text_dim):
            raise ValueError(f"its {len(names)} names do not fit their embeddings of {list(rows.shape)}")
        if len(tensors.get("texts", rows)) != len(rows):
            raise ValueError(f"its {len(names)} names are not those that were folded into its weights")
        stored = Vocabulary(tuple(names), rows)
    if not isinstance(encoder, str | None):
        raise ValueError(f"text_encoder must be a folder or a hub id, not {encoder!r:.80}")
    module = _assigned(config, tensors, checkpoint.source, device, dtype)
    return Loaded(module, stored, tower or None, encoder)


def save(folder: Path, loaded: Loaded) -> None:
    module, stored, tower, encoder = loaded
    fixed_texts = None if module.texts is None else len(module.texts)
    tensors = weights.savable(module, lambda: _built(module.config, fixed_texts))
    config = {"model_type": MODEL_TYPE, **asdict(module.config), "text_encoder": encoder}
    if stored is not None:
        tensors[_VOCABULARY] = stored.embeddings
        config |= {"names": stored.names, "background": stored.background}
    saving.write(folder, tensors | {_TOWER + name: x for name, x in (tower or {}).items()}, config, {})
