"""Class names with their embeddings, from the checkpoint, the caller or the text encoder."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...runtime.cache import LRU
from .text import TextEncoder

MAX_NAMES = 1 << 17
BACKGROUND = ""  # the text that padded the vocabularies in training

_CACHED_BYTES = 128 << 20


@dataclass(frozen=True, eq=False)
class Vocabulary:
    names: tuple[str, ...]
    embeddings: Tensor  # float32 on the CPU: the background's row if there is one, and then a row a name
    key: object = field(default_factory=object)  # of its graphs, which need not keep it alive

    @property
    def background(self) -> bool:
        return len(self.embeddings) > len(self.names)

    def rows(self) -> dict[str, Tensor]:
        return dict(zip((BACKGROUND,) * self.background + self.names, self.embeddings, strict=True))


class Vocabularies:
    """Gives the same object for the same request, since what a model derives from one is kept by identity."""

    def __init__(self, encoder: TextEncoder, dim: int, stored: Vocabulary | None) -> None:
        self.encoder, self.stored, self._dim = encoder, stored, dim
        self._recent = LRU[Any, tuple[Tensor | None, Vocabulary]](_CACHED_BYTES)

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
        given = self._read(embeddings, names)
        key = tuple(names), bool(background), None if given is None else given[:, 0].numpy().tobytes()
        if (recent := self._recent.get(key)) and (given is None or given.equal(recent[0])):  # type: ignore[arg-type]
            return recent[1]
        known = None if given is None else _unit(given)
        if stored and own:
            known = stored.embeddings[-len(names) :]  # by position, since a stored name may come twice
        vocabulary = Vocabulary(key[0], self.embed(names, known, key[1]))
        size = min(2 * vocabulary.embeddings.nbytes, _CACHED_BYTES)
        self._recent.put(key, (None if given is None else given.clone(), vocabulary), size)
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
