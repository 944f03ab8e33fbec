"""One decode step, as a model sees it."""

from torch import Tensor

from .. import ops
from .pages import PagePool
from .state import State


class Step:
    """The last token of every beam, and what it attends to. Its tensors are views of the state."""

    def __init__(self, pool: PagePool, state: State, starts: Tensor) -> None:
        self._pool, self._state, self._starts = pool, state, starts
        self.tokens, self.positions, self._slots, self._lengths = (
            row.view(-1) for row in state.cursor.unbind(1)
        )
        self._table = state.paths[:, 1].view(len(self.tokens), -1)

    def attend_own(self, layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """With pages of one token, a beam takes over its parent's keys by listing their slots."""
        ops.append_kv(k, v, *self._pool.by_slot[layer], self._slots)
        return ops.paged_attention(q, *self._pool.by_slot[layer], self._table, self._lengths)

    def attend_context(self, layer: int, q: Tensor) -> Tensor:
        (k, v), table, lengths = self._pool.layers[layer], self._state.context, self._state.context_lengths
        return ops.paged_attention(q, k, v, table, lengths, cu_seqlens_q=self._starts, prefix_lens=lengths)
