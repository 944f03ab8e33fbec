"""A pass over some tokens, as a model sees it."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import ops
from ..ops.falcon import merge_attention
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


class LayerCache(NamedTuple):
    """One layer's KV cache, as `nn.attention` uses it. A prefill has no context apart from its own tokens."""

    pages: tuple[Tensor, Tensor]
    slots: Tensor
    own: Table
    context: tuple[Table, tuple[Tensor, Tensor]] | None

    def attend_own(self, q: Tensor) -> Tensor:
        return self._own(q)[0]

    def attend_context(self, q: Tensor) -> Tensor:
        return self._context(q)[0]

    def attend(self, q: Tensor, sinks: Tensor) -> Tensor:
        own = self._own(q, sinks)
        return own[0] if self.context is None else merge_attention(*self._context(q), *own)

    def _own(self, q: Tensor, sinks: Tensor | None = None) -> tuple[Tensor, Tensor]:
        return self.own.attend(q, self.pages, self.context is not None, sinks)

    def _context(self, q: Tensor) -> tuple[Tensor, Tensor]:
        assert self.context is not None
        table, pages = self.context
        return table.attend(q, pages, False)


class Prefill:
    """Packed contexts, each given by its pages and its length. Each token sees all of its own context."""

    def __init__(self, pool: PagePool, contexts: Sequence[tuple[list[int], int]]) -> None:
        self._pool = pool
        self._table = Table.of([(pages, tokens, tokens) for pages, tokens in contexts], pool.device)
        self._slots = integers([slot for pages, n in contexts for slot in slots_of(pages)[:n]], pool.device)

    def layer(self, index: int) -> LayerCache:
        return LayerCache(self._pool.layers[index], self._slots, self._table, None)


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

    def layer(self, index: int) -> LayerCache:
        return LayerCache(
            self.pool.by_slot[index], self.slots, self.own, (self.contexts, self.pool.layers[index])
        )

    def read_notes(self) -> Tensor:
        """What was noted for each token by the step that predicted it."""
        return self.notes.flatten(0, 1).index_select(0, self.first_notes + self.positions)

    def write_notes(self, notes: Tensor) -> None:
        """For the tokens that a decode step predicts. A request that has ended writes to its unused first."""
        self.notes.flatten(0, 1).index_copy_(0, self.first_notes + self.own.lengths, notes)
