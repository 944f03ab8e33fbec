"""What is kept of an image beside its KV cache."""

from collections.abc import Callable, Hashable

from torch import Tensor

from ..runtime.cache import LRU

Features = tuple[Tensor, ...]


class FeatureCache(LRU[Hashable, Features]):
    def keep(self, key: Hashable, features: Features) -> Features:
        self.put(key, features, sum(x.nbytes for x in features))
        return features

    def fetch(self, key: Hashable, compute: Callable[[], Features]) -> Features:
        return self.get(key) or self.keep(key, compute())
