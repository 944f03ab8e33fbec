"""A pass over some tokens, as a model sees it."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import ops
from ..ops.tape import repeat, repeatable
from .pages import PagePool, slots_of


def integers(values: Any, device: torch.device) -> Tensor:
    return torch.tensor(values, dtype=torch.int32, device=device)


class Table(NamedTuple):
    """The sequences that some queries attend to, as `paged_attention` takes them."""

    pages: Tensor
    lengths: Tensor
    starts: Tensor | None  # of each sequence's queries; None for one each

    @classmethod
    def of(cls, sequences: Sequence[tuple[list[int], int, int]], device: torch.device) -> "Table":
        """From each sequence's pages, its keys and its queries."""
        pages, lengths, queries = zip(*sequences, strict=True)
        width = max(1, *map(len, pages))
        rows = [row + [0] * (width - len(row)) for row in pages]
        return cls(*(integers(x, device) for x in (rows, lengths, [0, *accumulate(queries)])))

    def attend(
        self, q: Tensor, caches: tuple[Tensor, Tensor], causal: bool, sinks: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        prefixes = None if causal else self.lengths
        return ops.paged_attention(
            q,
            *caches,
            *self[:2],
            cu_seqlens_q=self.starts,
            prefix_lens=prefixes,
            sinks=sinks,
            return_lse=True,
        )


class Prefill:
    """Packed contexts, each given by its pages and its length. Their keys and values go to `slots`."""

    def __init__(self, pool: PagePool, contexts: Sequence[tuple[list[int], int]]) -> None:
        self._pool = pool
        self._table = Table.of([(pages, tokens, tokens) for pages, tokens in contexts], pool.device)
        self.slots = integers([slot for pages, n in contexts for slot in slots_of(pages)[:n]], pool.device)

    def caches(self, layer: int) -> tuple[Tensor, Tensor]:
        return self._pool.layers[layer]

    def attend(self, layer: int, q: Tensor, sinks: Tensor | None = None) -> Tensor:
        """Each token sees all of its context."""
        return self._table.attend(q, self.caches(layer), False, sinks)[0]


@dataclass(frozen=True)
class Step:
    """Tokens of running requests, whose keys and values go to `slots`.

    A decode step has the last token of every beam, and its tensors are views of the state.
    """

    pool: PagePool
    tokens: Tensor
    positions: Tensor
    slots: Tensor
    own: Table  # with pages of one token, a beam takes over its parent's keys by listing their slots
    contexts: Table  # neighbours with one context are one sequence, so its keys are read once
    notes: Tensor  # [places, positions + 1, notes]
    first_notes: Tensor  # int64: where each token's request starts among the notes of all
    paths: Tensor  # [places, positions]: the tokens of each request's first beam
    dials: Tensor  # [places]

    def caches(self, layer: int) -> tuple[Tensor, Tensor]:
        return self.pool.by_slot[layer]

    def attend_own(self, layer: int, q: Tensor, sinks: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Causal attention over the request's own tokens, and its log-sum-exp."""
        return self.own.attend(q, self.caches(layer), True, sinks)

    def attend_context(self, layer: int, q: Tensor) -> tuple[Tensor, Tensor]:
        return self.contexts.attend(q, self.pool.layers[layer], False)

    def read_notes(self) -> Tensor:
        """What was noted for each token by the step that predicted it."""
        rows = repeatable(torch.add, self.first_notes, self.positions)
        return repeatable(torch.index_select, self.notes.flatten(0, 1), 0, rows)

    def write_notes(self, notes: Tensor) -> None:
        """For the tokens that a decode step predicts. A request that has ended writes to its unused first."""
        rows = repeatable(torch.add, self.first_notes, self.own.lengths)
        repeat(Tensor.index_copy_, self.notes.flatten(0, 1), 0, rows, notes)
