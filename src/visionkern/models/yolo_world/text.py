"""Class names as embeddings of CLIP or a sentence encoder. transformers is imported at the first name."""

import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...data.checkpoint import Checkpoint
from ...data.errors import CheckpointError, first_line, out_of_memory
from ...extras import needs_extra
from ...guard import Guard
from ...runtime.cache import LRU
from ...runtime.modes import with_modes
from ..sentences import SentenceEncoder, is_sentence_encoder
from .clip import ClipEncoder

DEFAULT_SOURCES = {512: "openai/clip-vit-base-patch32", 768: "openai/clip-vit-large-patch14-336"}

_ADVICE = "pass a CLIP folder to vk.load as text_encoder=, or give predict the names' text_embeddings="
_CACHED_BYTES = 16 << 20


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
        self._cache = LRU[str, Tensor](_CACHED_BYTES)
        self._guard = Guard()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.source, self.dim, self.tower, self.device)

    def __call__(self, names: Sequence[str]) -> Tensor:
        """Unit rows, float32 [names, dim], on the CPU."""
        if isinstance(names, str) or not all(isinstance(name, str) for name in names):
            raise TypeError(f"names must be a list of strings, not {names!r:.80}")
        if not len(names):
            return torch.empty(0, self.dim, dtype=torch.float32, device="cpu")
        return self._guard.run(partial(with_modes, partial(self._rows, names), no_autocast_on=self.device))

    def _rows(self, names: Sequence[str]) -> Tensor:
        rows = {name: row for name in names if (row := self._cache.get(name)) is not None}
        if new := [name for name in dict.fromkeys(names) if name not in rows]:
            if broken := [name for name in new if re.search(r"[\ud800-\udfff]", name)]:
                raise ValueError(f"the name {broken[0]!r:.60} is not valid Unicode")
            self._embed = self._embed or self._load()
            for name, row in zip(new, self._embed(new), strict=True):
                rows[name] = row.clone()  # or one cached row would keep its batch alive
                self._cache.put(name, rows[name], row.nbytes)
        return torch.stack([rows[name] for name in names])

    def move_to(self, device: torch.device) -> None:
        def move() -> None:
            if device != self.device:
                self._embed, self.device = None, device

        self._guard.run(move)

    def _load(self) -> Callable[[list[str]], Tensor]:
        if self.source is None:
            raise CheckpointError(f"no CLIP is known to give embeddings of {self.dim} values; {_ADVICE}")
        with needs_extra("text", "encoding names"):
            from transformers import CLIPTextModelWithProjection  # noqa: F401
        try:
            if self.tower is not None or not is_sentence_encoder(checkpoint := Checkpoint(self.source)):
                return ClipEncoder(self.source, self.dim, self.tower, self.device)
            if (encoder := SentenceEncoder(checkpoint, self.device)).dim != self.dim:
                raise ValueError(f"its embeddings have {encoder.dim} values, not {self.dim}")
            return encoder
        except Exception as error:  # neither the hub's errors nor the tokenizers' share a base
            if memory := out_of_memory(error):
                raise memory from None
            cause = first_line(error.__cause__ or error).removeprefix(f"{self.source}: ")
            raise CheckpointError(
                f"{self.source}: the text encoder cannot be loaded ({cause}); {_ADVICE}"
            ) from error
