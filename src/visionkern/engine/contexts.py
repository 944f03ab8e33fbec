"""The contexts in a pool. Requests share them, and one with a key stays until its pages are wanted."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from ..ops.backend import on_gpu
from ..runtime import gate
from ..runtime.cache import LRU
from ..runtime.graph import Graphs
from .features import FeatureCache, Features
from .pages import PagePool, pages_for
from .request import Context, Decoder, Inputs
from .step import Prefill

PACKED_TOKENS = 4096  # of one pass, which bounds its activations; one sequence alone may be longer
_GPU_PACKS = 4  # times as many

T = TypeVar("T")


@dataclass(eq=False)
class Resident:
    key: Hashable | None
    tokens: int
    pages: list[int]
    features: Features = ()
    users: int = 0


class Contexts:
    def __init__(self, decoder: Decoder[Any], pages: int) -> None:
        self.pool, self._decoder = PagePool(decoder.cache_layout(), pages), decoder
        self._graphs = graphs_for(decoder)
        self.kept = LRU[Hashable, Resident]()  # the prefix cache, which the pool bounds
        self._empty: list[tuple[Resident, Context]] = []

    def room(self, beside: Context | None = None) -> int:
        """The pages that are free or could be made so, once `beside` is in the pool."""
        idle = sum(len(each.pages) for each in self.kept.values() if not each.users)
        found = self.kept.peek(beside.key) if beside else None
        wanted = 0 if beside is None or (found and found.users) else pages_for(beside.tokens)
        return self.pool.free_pages + idle - wanted

    def take(self, count: int) -> list[int]:
        """Pages, for which idle contexts make way. A prefill is quicker than a copy to the host and back."""
        while count > self.pool.free_pages:
            old = next(each for each in self.kept.values() if not each.users)
            self.kept.pop(old.key)
            self.pool.release(old.pages)
        return self.pool.take(count)

    def hold(self, context: Context) -> Resident:
        """A context that is new to the pool is empty until `fill`."""
        resident = self.kept.peek(context.key)
        if resident is None:
            resident = Resident(context.key, context.tokens, self.take(pages_for(context.tokens)))
            if context.stored:
                self.pool.restore(resident.pages, context.stored[:2])
                resident.features = tuple(x.to(self.pool.memory[0]) for x in context.stored[2:])
            else:
                self._empty.append((resident, context))
            if context.key is not None:
                self.kept.put(context.key, resident)
        resident.users += 1
        return resident

    def fill(self, features: FeatureCache) -> None:
        empty, self._empty = self._empty, []
        for pack in packs(empty, lambda pair: pair[0].tokens, self.pool.device):
            places = [(resident.pages, resident.tokens) for resident, _ in pack]
            prefill = Prefill(self.pool, places, self._graphs, features)
            found = self._decoder.prefill([context.inputs for _, context in pack], prefill)
            for (resident, _), kept in zip(pack, found, strict=True):
                resident.features = kept

    def release(self, resident: Resident) -> None:
        resident.users -= 1
        if self.kept.peek(resident.key) is resident:
            self.kept.get(resident.key)  # which counts as its last use
        elif not resident.users:
            self.pool.release(resident.pages)

    def forget(self) -> None:
        """No later request finds any of these. Those in use go when their requests end."""
        for resident in self.kept.values():
            if not resident.users:
                self.pool.release(resident.pages)
        self.kept.clear()


def graphs_for(decoder: Decoder[Any]) -> Graphs:
    """For the passes beside a decode step. On a CPU they take far longer than their Python does."""
    device = decoder.cache_layout().device
    return Graphs(device, enabled=on_gpu(device) and gate.is_plain(decoder.module))


def prefill_apart(decoder: Decoder[Inputs], context: Context[Inputs]) -> Features:
    """A context's KV cache and features in memory of their own, for `Context.stored`."""
    contexts = Contexts(decoder, pages_for(context.tokens))
    resident = contexts.hold(context)
    contexts.fill(FeatureCache(0))
    return *contexts.pool.memory, *resident.features


def packs(items: Sequence[T], tokens: Callable[[T], int], device: torch.device) -> Iterator[list[T]]:
    """Runs of items that make one pass."""
    most = PACKED_TOKENS * (_GPU_PACKS if on_gpu(device) else 1)
    pack: list[T] = []
    for item in items:
        if pack and sum(map(tokens, pack)) + tokens(item) > most:
            yield pack
            pack = []
        pack.append(item)
    if pack:
        yield pack
