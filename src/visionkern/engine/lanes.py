"""The running requests, in a batch for each range of beams, since a batch is as wide as its widest."""

import time
from collections.abc import Sequence

from .batch import Batch, Run
from .contexts import Contexts
from .request import Decoder

_NARROW = 8  # up to so many beams share a batch; then those within a factor of two do
_FREE_ROWS = 32  # a step waits for the weights, so fewer rows cost little less
_KEPT_ROWS = 64


class Lanes:
    """The batches share one pool, and each gets about the same time."""

    def __init__(self, decoder: Decoder, contexts: Contexts, stride: int) -> None:
        self._decoder, self._contexts, self._stride = decoder, contexts, stride
        self._batches: dict[int, Batch] = {}
        self._credit: dict[Batch, int] = {}  # in rows
        self.stepping: list[Run] = []

    @property
    def runs(self) -> list[Run]:
        return [run for batch in self._batches.values() for run in batch.runs]

    def batch_for(self, run: Run) -> Batch:
        lane = (max(run.ticket.request.settings.num_beams, _NARROW) - 1).bit_length()
        if lane not in self._batches:
            self._batches[lane] = Batch(self._decoder, self._contexts, self._stride)
        return self._batches[lane]

    def join(self, runs: Sequence[Run]) -> None:
        for batch in self._batches.values():
            if own := [run for run in runs if self.batch_for(run) is batch]:
                batch.join(own)

    def drop_cancelled(self) -> None:
        """And the batches that are left empty, unless one is all there is: the next to join may fit it."""
        for run in self.runs:
            if run.ticket.cancelled:
                self.batch_for(run).leave(run)
        if len(self._batches) > 1:
            self._batches = {lane: batch for lane, batch in self._batches.items() if batch.runs}

    def rest(self) -> None:
        """With nothing running. Only a small batch stays, whose recorded step the next call may use."""
        self._batches = {
            lane: batch for lane, batch in self._batches.items() if batch.room <= _KEPT_ROWS * self._stride
        }
        self._credit = {}
        for batch in self._batches.values():
            batch.rest()

    def advance(self) -> None:
        """Steps the cheapest batch, and any other that has waited for as much work as its step is."""
        costs = {batch: max(batch.rows, _FREE_ROWS) for batch in self._batches.values() if batch.runs}
        self._credit = {batch: self._credit.get(batch, 0) + min(costs.values()) for batch in costs}
        for batch, cost in costs.items():
            if self._credit[batch] >= cost:
                self._credit[batch] -= cost
                self._step(batch)

    def _step(self, batch: Batch) -> None:
        self.stepping, start = list(batch.runs), time.perf_counter()
        batch.advance()
        seconds = time.perf_counter() - start
        for run in self.stepping:
            usage = run.ticket.usage
            usage.decode += seconds
            usage.rounds += 1
            usage.company += len(self.stepping)
        self.stepping = []
