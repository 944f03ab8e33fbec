"""CLIP's text half, through transformers, which is imported when one is made."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...data import hub
from ...data.checkpoint import Checkpoint
from ..weights import without_storage

_TOKENIZER_FILES = [
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "vocab.json",
    "merges.txt",
]
_BATCH_TOKENS = 1024
_HEAD_DIM = 64  # in every CLIP, and the one size that the tensors do not show


class ClipEncoder:
    def __init__(self, source: str, dim: int, tower: dict[str, Tensor] | None, device: torch.device) -> None:
        from transformers import CLIPTextConfig, CLIPTextModelWithProjection

        self._tokenizer = _tokenizer(source)
        tower, settings = _read_tower(source) if tower is None else (tower, {})
        settings = _sizes(tower) | settings
        if settings["projection_dim"] != dim:
            raise ValueError(f"its embeddings have {settings['projection_dim']} values, not {dim}")
        if (tokens := len(self._tokenizer)) != settings["vocab_size"]:
            raise ValueError(f"its tokenizer has {tokens} tokens, and the weights {settings['vocab_size']}")
        ids = {f"{name}_token_id": getattr(self._tokenizer, f"{name}_token_id") for name in ("bos", "eos")}
        with without_storage():
            self._model = CLIPTextModelWithProjection(CLIPTextConfig(**settings, **ids)).eval()
        self._model.load_state_dict({k: x.to(device, torch.float32) for k, x in tower.items()}, assign=True)
        self._device, self._limit = device, settings["max_position_embeddings"]

    def __call__(self, names: list[str]) -> Tensor:
        encoded = self._tokenizer(names, split_special_tokens=True, verbose=False)["input_ids"]
        ids = dict(zip(names, encoded, strict=True))
        names = sorted(names, key=lambda name: -len(ids[name]))
        if len(ids[names[0]]) > self._limit:
            raise ValueError(
                f"the name {names[0][:40]!r}... has {len(ids[names[0]])} tokens, and CLIP reads at most "
                f"{self._limit}; shorten it"
            )
        rows = dict(zip(names, self._rows([ids[name] for name in names]), strict=True))
        return torch.stack([rows[name] for name in ids])

    def _rows(self, longest_first: list[list[int]]) -> Iterator[Tensor]:
        start = 0
        while start < len(longest_first):
            length = len(longest_first[start])
            batch = longest_first[start : start + max(_BATCH_TOKENS // length, 1)]
            start += len(batch)
            # Attention is causal and the first end token is read, so padding with more needs no mask.
            padded = [ids + ids[-1:] * (length - len(ids)) for ids in batch]
            places = torch.arange(length, device=self._device)[None]
            found = self._model(torch.tensor(padded, device=self._device), position_ids=places)
            yield from F.normalize(found.text_embeds, dim=1).cpu()


def _tokenizer(source: str) -> Any:
    from transformers import CLIPTokenizer

    folder = hub.download(source, _TOKENIZER_FILES) if hub.is_hub_id(source) else Path(source).expanduser()
    if not folder.is_dir():
        raise ValueError("it is not a folder or a hub id")
    # Without its files, transformers would make an empty tokenizer.
    if not any((folder / name).is_file() for name in ("tokenizer.json", "merges.txt")):
        raise ValueError("it has neither tokenizer.json nor vocab.json and merges.txt")
    return CLIPTokenizer.from_pretrained(folder)


def _read_tower(source: str) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The text half of a CLIP checkpoint, and those of its settings that no shape gives."""
    checkpoint = Checkpoint(source)
    if (kind := checkpoint.config.get("model_type")) not in ("clip", "clip_text_model"):
        raise ValueError(f"its model_type is {kind!r}, not 'clip'")
    tower = {
        name: tensor.clone()
        for name, tensor in checkpoint.tensors()
        if name.startswith("text_") and not name.endswith(".position_ids")
    }
    whole, wanted = checkpoint.config, ("num_attention_heads", "hidden_act", "layer_norm_eps")
    config = whole.get("text_config_dict") or whole.get("text_config", whole)
    return tower, {name: config[name] for name in wanted if name in config}


def _sizes(tower: dict[str, Tensor]) -> dict[str, Any]:
    def rows(layer: str) -> int:
        if f"{layer}.weight" not in tower:
            raise ValueError(f"it has no weights for {layer}")
        return len(tower[f"{layer}.weight"])

    return {
        "projection_dim": rows("text_projection"),
        "vocab_size": rows("text_model.embeddings.token_embedding"),
        "max_position_embeddings": rows("text_model.embeddings.position_embedding"),
        "hidden_size": rows("text_model.final_layer_norm"),
        "intermediate_size": rows("text_model.encoder.layers.0.mlp.fc1"),
        "num_hidden_layers": sum(name.endswith(".mlp.fc1.weight") for name in tower),
        "num_attention_heads": max(rows("text_model.final_layer_norm") // _HEAD_DIM, 1),
    }
