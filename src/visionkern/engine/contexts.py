"""The contexts in a pool. Requests share them, and one with a key stays until its pages are wanted."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

from ..runtime.cache import LRU
from .features import FeatureCache, Features, to_host
from .pages import CacheLayout, PagePool, pages_for
from .request import Context, Decoder, Inputs
from .step import Prefill

PACKED_TOKENS = 4096  # of one pass, which bounds its activations; one sequence alone may be longer

T = TypeVar("T")


@dataclass(eq=False)
class Resident:
    key: Hashable | None
    tokens: int
    pages: list[int]
    features: Features = ()
    users: int = 0


class Contexts:
    def __init__(self, layout: CacheLayout, pages: int) -> None:
        self.pool, self._page_bytes = PagePool(layout, pages), layout.page_bytes
        self.kept = LRU[Hashable, Resident]()  # the prefix cache, which the pool bounds
        self._empty: list[tuple[Resident, Context]] = []

    def room(self, beside: Context | None = None) -> int:
        """The pages that are free or could be made so, once `beside` is in the pool."""
        idle = sum(len(each.pages) for each in self.kept.values() if not each.users)
        found = self.kept.peek(beside.key) if beside else None
        wanted = 0 if beside is None or (found and found.users) else pages_for(beside.tokens)
        return self.pool.free_pages + idle - wanted

    def take(self, count: int, cache: FeatureCache) -> list[int]:
        """Pages, for which idle contexts make way."""
        while count > self.pool.free_pages:
            self._evict(next(each for each in self.kept.values() if not each.users), cache)
        return self.pool.take(count)

    def _evict(self, old: Resident, cache: FeatureCache) -> None:
        size = len(old.pages) * self._page_bytes
        cache.spill(old.key, size, lambda: (*self.pool.to_host(old.pages), *to_host(old.features)))
        self.kept.pop(old.key)
        self.pool.release(old.pages)

    def hold(self, context: Context, cache: FeatureCache) -> Resident:
        """A context that is new to the pool is empty until `fill`."""
        resident = self.kept.peek(context.key)
        if resident is None:
            stored = context.stored or cache.take_spilled(context.key)
            resident = Resident(context.key, context.tokens, self.take(pages_for(context.tokens), cache))
            if stored:
                self.pool.restore(resident.pages, stored[:2])
                resident.features = tuple(x.to(self.pool.memory[0]) for x in stored[2:])
            else:
                self._empty.append((resident, context))
            if context.key is not None:
                self.kept.put(context.key, resident)
        resident.users += 1
        return resident

    def fill(self, decoder: Decoder) -> None:
        empty, self._empty = self._empty, []
        for pack in packs(empty, lambda pair: pair[0].tokens):
            prefill = Prefill(self.pool, [(resident.pages, resident.tokens) for resident, _ in pack])
            found = decoder.prefill([context.inputs for _, context in pack], prefill)
            for (resident, _), features in zip(pack, found, strict=True):
                resident.features = features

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


def prefill_apart(decoder: Decoder[Inputs], context: Context[Inputs]) -> Features:
    """A context's KV cache and features in memory of their own, for `Context.stored`."""
    pool = PagePool(decoder.cache_layout(), pages_for(context.tokens))
    (features,) = decoder.prefill([context.inputs], Prefill(pool, [(pool.take(pool.pages), context.tokens)]))
    return *pool.memory, *features


def packs(items: Sequence[T], tokens: Callable[[T], int]) -> Iterator[list[T]]:
    """Runs of items that make one pass."""
    pack: list[T] = []
    for item in items:
        if pack and sum(map(tokens, pack)) + tokens(item) > PACKED_TOKENS:
            yield pack
            pack = []
        pack.append(item)
    if pack:
        yield pack
