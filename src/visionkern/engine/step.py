"""A pass over some tokens, as a model sees it."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from .. import ops
from ..ops.backend import on_gpu
from ..ops.falcon import merge_attention
from ..runtime.device import bucket, integers, pack, unpack
from ..runtime.graph import Graphs
from ..runtime.replay import Input
from .features import FeatureCache
from .pages import PAGE_SIZE, PagePool

T = TypeVar("T")
Sequences = Sequence[tuple[list[int], int, int]]  # each one's pages, its keys and its queries


def table_of(sequences: Sequences, queries: int, count: int, width: int) -> list[NDArray[np.int32]]:
    """The fields of a `Table` of `count` sequences. The first spare one has the rest of the queries."""
    pages, lengths = np.zeros((count, width), np.int32), np.zeros(count, np.int32)
    for index, (own, keys, _) in enumerate(sequences):
        pages[index, : len(own)], lengths[index] = own, keys
    starts = [0, *accumulate(each[2] for each in sequences)]
    return [pages, lengths, integers(starts + [queries] * (count - len(sequences)))]


def bucketed_table(sequences: Sequences, queries: int, device: torch.device) -> list[NDArray[np.int32]]:
    spare, width = int(on_gpu(device)), max(1, *(len(pages) for pages, _, _ in sequences))
    return table_of(sequences, queries, bucket(len(sequences), device, 1) + spare, bucket(width, device, 1))


class Table(NamedTuple):
    """The sequences that some queries attend to, as `paged_attention` takes them."""

    pages: Tensor
    lengths: Tensor
    starts: Tensor | None  # of each sequence's queries; None for one each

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


class PrefillCache(NamedTuple):
    """Each token sees all of its own context."""

    pool: PagePool
    slots: Tensor
    table: Table

    def layer(self, index: int) -> LayerCache:
        return LayerCache(self.pool.layers[index], self.slots, self.table, None)


@dataclass(frozen=True)
class Prefill:
    """Some contexts to be written, each given by its pages and its length."""

    pool: PagePool
    contexts: Sequence[tuple[list[int], int]]
    graphs: Graphs  # which last as long as the pool
    features: FeatureCache

    def run(
        self,
        key: Hashable,
        function: Callable[..., tuple[Tensor, ...]],
        inputs: Sequence[Input],
        keep: Callable[[Sequence[Tensor]], T],
        starts: Sequence[int],
        rows: int,
    ) -> T:
        """As `Graphs.run`, with a `PrefillCache` before the inputs. The contexts begin at `starts` of `rows`.

        The cache can be attended to if they follow each other without gaps.
        """
        slots = np.full(rows, -1, np.int32)
        for start, (pages, tokens) in zip(starts, self.contexts, strict=True):
            slots[start : start + tokens] = (integers(pages)[:, None] * PAGE_SIZE + range(PAGE_SIZE)).flat[
                :tokens
            ]
        sequences = [(pages, tokens, tokens) for pages, tokens in self.contexts]
        flat, shapes = pack([slots, *bucketed_table(sequences, rows, self.pool.device)])

        def cached(flat: Tensor, *inputs: Tensor) -> tuple[Tensor, ...]:
            slots, *table = unpack(flat, shapes)
            return function(PrefillCache(self.pool, slots, Table(*table)), *inputs)

        return self.graphs.run((key, shapes), cached, [flat, *inputs], keep)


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
