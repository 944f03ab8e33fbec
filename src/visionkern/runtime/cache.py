"""The one LRU cache."""

import math
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

from ..guard import Guard

K = TypeVar("K", bound=Hashable)
V = TypeVar("V")
T = TypeVar("T")


class LRU(Generic[K, V]):
    """Holds up to `budget` bytes, for any thread. A copy or a pickle of it is empty."""

    def __init__(self, budget: float = math.inf) -> None:
        self.budget, self._bytes, self._guard = budget, 0, Guard()
        self._entries: OrderedDict[K, tuple[V, int]] = OrderedDict()  # the least recently used comes first

    def __reduce__(self) -> tuple[type, tuple[float]]:
        return LRU, (self.budget,)

    def __len__(self) -> int:
        return len(self._entries)

    @property
    def bytes(self) -> int:
        return self._locked(lambda: self._bytes)

    def values(self) -> list[V]:
        """From the least recently used to the most."""
        return self._locked(lambda: [value for value, _ in self._entries.values()])

    def peek(self, key: K) -> V | None:
        """As `get`, but it does not count as a use."""
        return self._entries.get(key, (None,))[0]

    def get(self, key: K) -> V | None:
        def use() -> V | None:
            if key in self._entries:
                self._entries.move_to_end(key)
            return self.peek(key)

        return self._locked(use)

    def pop(self, key: K) -> V | None:
        return self._locked(lambda: self._remove(key) if key in self._entries else None)

    def put(self, key: K, value: V, size: int = 0) -> list[tuple[K, V]]:
        """Returns what was evicted. An entry that could never fit is returned itself, and evicts nothing."""

        def add() -> list[tuple[K, V]]:
            self.pop(key)
            if size > self.budget:
                return [(key, value)]
            self._entries[key] = value, size
            self._bytes += size
            evicted = []
            while self._bytes > self.budget:
                oldest = next(iter(self._entries))
                evicted.append((oldest, self._remove(oldest)))
            return evicted

        return self._locked(add)

    def clear(self) -> None:
        self._locked(lambda: [self._remove(key) for key in list(self._entries)])

    def _remove(self, key: K) -> V:
        value, size = self._entries.pop(key)
        self._bytes -= size
        return value

    def _locked(self, work: Callable[[], T]) -> T:
        return self._guard.run(work, self._recount)

    def _recount(self) -> None:
        self._bytes = sum(size for _, size in self._entries.values())
