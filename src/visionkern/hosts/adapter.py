"""How a layer of another package gets our `forward`: it becomes an instance of a subclass of its class."""

import copy
import copyreg
import functools
import inspect
from typing import Any, ClassVar

from torch import nn

from ..runtime import gate


class Adapter(nn.Module):
    """Reads the host's own attributes at each call, and adds none: there is nothing to go stale."""

    host: ClassVar[Any]

    def __getattr__(self, name: str) -> Any:
        return super().__getattr__(name)

    def handles(self, *inputs: Any) -> bool:
        """Whether `run` would compute what the host does, as the layer is now."""
        return True

    def is_current(self) -> bool:
        """Whether the host's class still has the `forward` that this one stands for."""
        return gate.has_own_forward(self.host)

    def run(self, *inputs: Any, **options: Any) -> Any:
        raise NotImplementedError

    def forward(self, *inputs: Any, **named: Any) -> Any:
        # A trace, an export or a compiler gets the host's code, which any runtime can take.
        if (
            not named
            and inputs
            and gate.allows(inputs[0], differentiable=True)
            and self.is_current()
            and self.handles(*inputs)
        ):
            return self.run(*inputs)
        return self.host.forward(self, *inputs, **named)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A pickled model is the host's again, and opens without visionkern."""
        return vars(copyreg)["_reconstructor"], (self.host, object, None), self.__getstate__()

    def __deepcopy__(self, memo: dict[int, Any]) -> "Adapter":
        twin = memo[id(self)] = object.__new__(type(self))
        twin.__setstate__(copy.deepcopy(self.__getstate__(), memo))
        return twin


def adopt(layer: nn.Module, adapter: type) -> None:
    host: Any = type(layer)
    own = vars(layer).get("forward")
    layer.__class__ = _joined(adapter, host)
    # Ultralytics' `fuse` points `forward` at another method of the layer.
    if inspect.ismethod(own) and own.__func__ is getattr(host, own.__name__, None):
        layer.forward = getattr(layer, own.__name__)


@functools.cache
def _joined(adapter: type, host: type) -> type[Adapter]:
    # The name stays, since sharding and device maps find layers by it.
    return type(host.__name__, (adapter, host), {"host": host, "__module__": __name__})
