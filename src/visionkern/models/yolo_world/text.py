"""Class names as embeddings of CLIP or a sentence encoder. transformers is imported at the first name."""

import re
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...data.checkpoint import Checkpoint, CheckpointError, first_line
from ..sentences import SentenceEncoder, is_sentence_encoder
from ..weights import without_storage

DEFAULT_SOURCES = {512: "openai/clip-vit-base-patch32", 768: "openai/clip-vit-large-patch14-336"}

_ADVICE = "pass a CLIP folder to vk.load as text_encoder=, or give predict the names' text_embeddings="
_TOKENIZER_FILES = ["tokenizer*.json", "special_tokens_map.json", "vocab.json", "merges.txt"]
_CACHED_NAMES = 8192
_BATCH_TOKENS = 1024
_HEAD_DIM = 64  # in every CLIP, and the one size that the tensors do not show


class TextEncoder:
    """`source` is a folder or hub id. Given a `tower` of CLIP's weights, it supplies only the tokenizer."""

    def __init__(
        self,
        source: str | None,
        dim: int,
        tower: dict[str, Tensor] | None = None,
        device: torch.device | str = "cpu",
    ) -> None:
        self.source = DEFAULT_SOURCES.get(dim) if source is None else source
        self.dim, self.tower, self.device = dim, tower, torch.device(device)
        self._embed: Callable[[list[str]], Tensor] | None = None
        self._cache: OrderedDict[str, Tensor] = OrderedDict()
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.source, self.dim, self.tower, self.device)

    def __call__(self, names: Sequence[str]) -> Tensor:
        """Unit rows, float32 [names, dim], on the CPU."""
        if isinstance(names, str) or not all(isinstance(name, str) for name in names):
            raise TypeError(f"names must be a list of strings, not {names!r:.80}")
        if not len(names):
            return torch.empty(0, self.dim, dtype=torch.float32, device="cpu")
        with self._lock:
            if new := [name for name in dict.fromkeys(names) if name not in self._cache]:
                if broken := [name for name in new if re.search(r"[\ud800-\udfff]", name)]:
                    raise ValueError(f"the name {broken[0]!r:.60} is not valid Unicode")
                self._embed = self._embed or self._load()
                # Copies, so that one cached row does not keep its batch alive.
                self._cache.update(zip(new, map(Tensor.clone, self._embed(new)), strict=True))
            rows = torch.stack([self._cache[name] for name in names])
            for name in names:
                self._cache.move_to_end(name)
            while len(self._cache) > _CACHED_NAMES:
                self._cache.popitem(last=False)
        return rows

    def move_to(self, device: torch.device) -> None:
        with self._lock:
            if device != self.device:
                self.device, self._embed = device, None

    def _load(self) -> Callable[[list[str]], Tensor]:
        if self.source is None:
            raise CheckpointError(f"no CLIP is known to give embeddings of {self.dim} values; {_ADVICE}")
        try:
            from transformers import CLIPTextModelWithProjection  # noqa: F401
        except ImportError:
            raise ImportError("encoding names needs transformers: pip install 'visionkern[text]'") from None
        try:
            if self.tower is not None or not is_sentence_encoder(checkpoint := Checkpoint(self.source)):
                return _Clip(self.source, self.dim, self.tower, self.device)
            if (encoder := SentenceEncoder(checkpoint, self.device)).dim != self.dim:
                raise ValueError(f"its embeddings have {encoder.dim} values, not {self.dim}")
            return encoder
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # neither the hub's errors nor the tokenizers' share a base
            cause = first_line(error.__cause__ or error).removeprefix(f"{self.source}: ")
            raise CheckpointError(
                f"{self.source}: the text encoder cannot be loaded ({cause}); {_ADVICE}"
            ) from error


class _Clip:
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
        with torch.no_grad(), torch.autocast(self._device.type, enabled=False):
            rows = dict(zip(names, self._rows([ids[name] for name in names]), strict=True))
        return torch.stack([rows[name] for name in ids])

    def _rows(self, longest_first: list[list[int]]) -> Iterator[Tensor]:
        start = 0
        while start < len(longest_first):
            length = len(longest_first[start])
            batch = longest_first[start : start + max(_BATCH_TOKENS // length, 1)]
            start += len(batch)
            # Attention is causal and the first end token is read, so padding with more needs no mask.
            padded = torch.tensor(
                [ids + ids[-1:] * (length - len(ids)) for ids in batch], device=self._device
            )
            found = self._model(padded, position_ids=torch.arange(length, device=self._device)[None])
            yield from F.normalize(found.text_embeds, dim=1).cpu()


def _tokenizer(source: str) -> Any:
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import tqdm
    from transformers import CLIPTokenizer

    class Silent(tqdm):
        """These files are small, and a bar would show even when they are cached."""

        def __init__(self, *args: Any, **options: Any) -> None:
            super().__init__(*args, **options | {"disable": True})

    folder = Path(source).expanduser()
    if not folder.exists() and re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", source):
        folder = Path(snapshot_download(source, allow_patterns=_TOKENIZER_FILES, tqdm_class=Silent))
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
    config = checkpoint.config.get("text_config_dict") or checkpoint.config.get(
        "text_config", checkpoint.config
    )
    return tower, {
        k: config[k] for k in ("num_attention_heads", "hidden_act", "layer_norm_eps") if k in config
    }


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
