"""A cache of what was computed from images, by bytes and least recent use."""

from collections.abc import Callable, Hashable
from functools import partial

from torch import Tensor

from ..runtime.cache import LRU
from .pages import host_memory

Features = tuple[Tensor, ...]


class FeatureCache:
    """What the device has no room for spills to the host, which has its own budget (0 for a CPU)."""

    def __init__(self, budget: int, host_budget: int) -> None:
        self._near, self._host = LRU[Hashable, Features](budget), LRU[Hashable, Features](host_budget)

    @property
    def bytes(self) -> tuple[int, int]:
        """On the device, and on the host."""
        return self._near.bytes, self._host.bytes

    def fetch(self, key: Hashable, compute: Callable[[], Features], like: Tensor) -> Features:
        """The cached features on the device of `like`, or else those that `compute` gives."""
        if found := self._near.get(key):
            return found
        spilled = self._host.pop(key)
        found = tuple(x.to(like.device, non_blocking=like.is_cuda) for x in spilled) if spilled else compute()
        for evicted, old in self._near.put(key, found, _size(found)):
            self.spill(evicted, _size(old), partial(to_host, old))
        return found

    def spill(self, key: Hashable, size: int, copy: Callable[[], Features]) -> None:
        """Keeps a copy in host memory, unless `size` bytes could never fit there."""
        if size <= self._host.budget:
            self._host.put(key, copied := copy(), _size(copied))

    def take_spilled(self, key: Hashable) -> Features | None:
        return self._host.pop(key)


def to_host(features: Features) -> Features:
    return tuple(host_memory(x.shape, x).copy_(x) for x in features)


def _size(features: Features) -> int:
    return sum(x.nbytes for x in features)
