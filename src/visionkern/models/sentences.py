"""Embeddings from a sentence-transformers checkpoint, through transformers."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ..data.checkpoint import Checkpoint
from ..runtime.modes import with_modes
from .borrowed import borrowing

DEFAULT_SOURCE = "sentence-transformers/all-MiniLM-L6-v2"

_BATCH = 64


def is_sentence_encoder(checkpoint: Checkpoint) -> bool:
    return checkpoint.text("modules.json") is not None


class SentenceEncoder:
    def __init__(self, checkpoint: Checkpoint, device: torch.device | str = "cpu") -> None:
        pooling = checkpoint.json("1_Pooling/config.json")
        modes = {name for name, used in pooling.items() if name.startswith("pooling_mode_") and used}
        dense = "Dense" in (checkpoint.text("modules.json") or "")
        if dense or modes not in ({"pooling_mode_mean_tokens"}, {"pooling_mode_cls_token"}):
            raise checkpoint.error(
                f"it is not a sentence-transformers model that only takes the mean or the first of its "
                f"tokens, as {DEFAULT_SOURCE} is"
            )
        self._first = "pooling_mode_cls_token" in modes
        settings = checkpoint.json("sentence_bert_config.json")
        self._longest, self._lower = settings.get("max_seq_length"), settings.get("do_lower_case")
        with borrowing(checkpoint) as transformers:
            self._tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint.location)
            self._model = transformers.AutoModel.from_pretrained(checkpoint.location, dtype=torch.float32)
        self._model.to(device)
        self.dim: int = self._model.config.hidden_size

    def __call__(self, names: Sequence[str]) -> Tensor:
        """Unit rows, float32 [names, dim], on the CPU."""
        return with_modes(lambda: self._rows(names), no_autocast_on=self._model.device)

    def _rows(self, names: Sequence[str]) -> Tensor:
        rows = []
        for start in range(0, len(names), _BATCH):
            inputs = self._tokenizer(
                [name.lower() if self._lower else name for name in names[start : start + _BATCH]],
                max_length=self._longest,
                padding=True,
                truncation=True,
                split_special_tokens=True,
                return_tensors="pt",
            ).to(self._model.device)
            states = self._model(**inputs).last_hidden_state
            rows.append(states[:, 0] if self._first else (states * inputs.attention_mask[..., None]).sum(1))
        return F.normalize(torch.cat(rows), dim=1).cpu()
