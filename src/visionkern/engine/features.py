"""A cache of what was computed from images, by bytes and least recent use."""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from functools import partial

from torch import Tensor

from ..guard import Guard
from .pages import host_memory

Features = tuple[Tensor, ...]


class _Shelf(OrderedDict[Hashable, Features]):
    def __init__(self, budget: int) -> None:
        super().__init__()
        self.budget, self.bytes = budget, 0

    def take(self, key: Hashable) -> Features | None:
        found = self.pop(key, None)
        self.bytes -= _size(found or ())
        return found

    def add(self, key: Hashable, features: Features) -> list[tuple[Hashable, Features]]:
        """Returns what no longer fits. One entry that is too large displaces nothing."""
        self.take(key)
        if _size(features) > self.budget:
            return [(key, features)]
        self[key] = features
        self.bytes += _size(features)
        displaced = []
        while self.bytes > self.budget:
            displaced.append(self.popitem(last=False))
            self.bytes -= _size(displaced[-1][1])
        return displaced


class FeatureCache:
    """What the device has no room for spills to the host, which has its own budget (0 for a CPU)."""

    def __init__(self, budget: int, host_budget: int) -> None:
        self._near, self._host, self._guard = _Shelf(budget), _Shelf(host_budget), Guard()

    @property
    def bytes(self) -> tuple[int, int]:
        """On the device, and on the host."""
        return self._near.bytes, self._host.bytes

    def fetch(self, key: Hashable, compute: Callable[[], Features], like: Tensor) -> Features:
        """The cached features on the device of `like`, or else those that `compute` gives."""

        def look_up() -> Features | None:
            found = self._near.take(key) or self._host.take(key)
            # Put back at once, or another thread would compute them meanwhile.
            return found and self._keep(
                key, tuple(x.to(like.device, non_blocking=like.is_cuda) for x in found)
            )

        return self._guard.run(look_up, self._recount) or self._guard.run(
            partial(self._keep, key, compute()), self._recount
        )

    def spill(self, key: Hashable, size: int, copy: Callable[[], Features]) -> None:
        """Keeps a copy in host memory, unless `size` bytes could never fit there."""
        if size <= self._host.budget:
            self._guard.run(lambda: self._host.add(key, copy()), self._recount)

    def take_spilled(self, key: Hashable) -> Features | None:
        return self._guard.run(partial(self._host.take, key), self._recount)

    def _recount(self) -> None:
        for shelf in self._near, self._host:
            shelf.bytes = sum(map(_size, shelf.values()))

    def _keep(self, key: Hashable, features: Features) -> Features:
        for displaced, old in self._near.add(key, features):
            if _size(old) <= self._host.budget:
                self._host.add(displaced, to_host(old))
        return features


def to_host(features: Features) -> Features:
    return tuple(host_memory(x.shape, x).copy_(x) for x in features)


def _size(features: Features) -> int:
    return sum(x.nbytes for x in features)
