"""Class names with their embeddings, from the checkpoint, the caller or the text encoder."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .text import TextEncoder

MAX_NAMES = 1 << 17
BACKGROUND = ""  # the text that padded the vocabularies in training

_CACHED = 16


@dataclass(frozen=True, eq=False)
class Vocabulary:
    names: tuple[str, ...]
    embeddings: Tensor  # float32 on the CPU: the background's row if there is one, and then a row a name

    @property
    def background(self) -> bool:
        return len(self.embeddings) > len(self.names)

    def rows(self) -> dict[str, Tensor]:
        return dict(zip((BACKGROUND,) * self.background + self.names, self.embeddings, strict=True))


class Vocabularies:
    """Gives the same object for the same request, since what a model derives from one is kept by identity."""

    def __init__(self, encoder: TextEncoder, dim: int, stored: Vocabulary | None) -> None:
        self.encoder, self.stored, self._dim = encoder, stored, dim
        self._recent: list[tuple[Any, Tensor | None, Vocabulary]] = []  # replaced whole, so needs no lock

    def get(self, names: Sequence[str], embeddings: Any, background: bool | None) -> Vocabulary:
        """Without names, it is the stored one."""
        stored = self.stored
        if not names:
            if embeddings is not None:
                raise ValueError("text_embeddings need a prompt, with a name for each of their rows")
            if stored is None:
                raise ValueError("this checkpoint stores no vocabulary; give the names to find as the prompt")
            names = stored.names
        own = embeddings is None and stored is not None and tuple(names) == stored.names
        if stored and own and background in (None, stored.background):
            return stored
        if len(names) > MAX_NAMES:
            raise ValueError(f"a vocabulary has up to {MAX_NAMES:,} names, not {len(names):,}")
        key, given = (tuple(names), bool(background)), self._read(embeddings, names)
        for asked, rows, vocabulary in self._recent:
            if asked == key and (rows is given if rows is None or given is None else rows.equal(given)):
                return vocabulary
        known = None if given is None else _unit(given)
        if stored and own:
            known = stored.embeddings[-len(names) :]  # by position, since a stored name may come twice
        vocabulary = Vocabulary(key[0], self.embed(names, known, key[1]))
        self._recent = [(key, None if given is None else given.clone(), vocabulary), *self._recent][:_CACHED]
        return vocabulary

    def _read(self, embeddings: Any, names: Sequence[str]) -> Tensor | None:
        if embeddings is None:
            return None
        try:
            rows = torch.as_tensor(embeddings).detach().to("cpu", torch.float32)
        except (RuntimeError, TypeError, ValueError):
            raise TypeError(f"text_embeddings must be a tensor or an array, not {embeddings!r:.80}") from None
        if rows.shape != (len(names), self._dim):
            raise ValueError(
                f"text_embeddings must have shape [{len(names)}, {self._dim}], a row for each of "
                f"{list(names)!r:.200}, not {list(rows.shape)}"
            )
        return rows

    def embed(self, names: Sequence[str], given: Tensor | None = None, background: bool = False) -> Tensor:
        wanted = [BACKGROUND] * background + ([] if given is not None else list(names))
        rows = self.stored.rows() if self.stored and wanted else {}
        if missing := [name for name in dict.fromkeys(wanted) if name not in rows]:
            rows |= zip(missing, self.encoder(missing), strict=True)
        parts = [torch.stack([rows[name] for name in wanted])] if wanted else []
        return torch.cat(parts if given is None else [*parts, given])


def _unit(rows: Tensor) -> Tensor:
    if not (rows.isfinite().all() and rows.any(1).all()):
        raise ValueError("each row of text_embeddings must be finite, and not all zeros")
    return F.normalize(rows.double(), dim=1, eps=0).float()
