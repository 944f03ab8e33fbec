"""How a layer of another package gets our `forward`: it becomes an instance of a subclass of its class."""

import copy
import copyreg
import functools
import inspect
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from ..nn import glue
from ..ops import backend
from ..ops.checks import FLOATS, transforming


class Adapter(nn.Module):
    """Reads the host's own attributes at each call, and adds none: there is nothing to go stale."""

    host: ClassVar[Any]

    def __getattr__(self, name: str) -> Any:
        return super().__getattr__(name)

    def handles(self, *inputs: Any) -> bool:
        """Whether `run` would compute what the host does, as the layer is now."""
        return True

    def run(self, *inputs: Any, **options: Any) -> Any:
        raise NotImplementedError

    def forward(self, *inputs: Any, **named: Any) -> Any:
        if not named and inputs and is_eager(inputs[0]) and self.handles(*inputs):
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


def is_eager(x: Any) -> bool:
    """A trace, an export or a compiler gets the host's code, which any runtime can take."""
    return (
        not (torch.compiler.is_compiling() or torch.jit.is_tracing())  # type: ignore[attr-defined]
        and not transforming()
        and type(x) is Tensor
        and x.dtype in FLOATS
        and x.numel() > 0
        and x.device.type in ("cpu", "cuda")
        and backend.processor_for(x.device) is not None
    )


def is_named(layer: Any, *names: str) -> bool:
    """Whether it is a layer of one of these classes, of which we may skip the call."""
    kind = type(layer)
    return (
        kind.__name__ in names
        and kind.__module__.startswith(("torch.nn.", "timm.", "transformers.", "ultralytics.", __name__))
        and glue.is_plain(layer, kind)
        and not (layer._backward_hooks or layer._backward_pre_hooks)
    )


def has_hooks(*layers: nn.Module) -> bool:
    return any(layer._forward_hooks or layer._forward_pre_hooks for layer in layers)


def is_simple(conv: nn.Module) -> bool:
    """Whether it is a convolution that our kernels take."""
    return (
        isinstance(conv, nn.Conv2d)
        and (conv.groups, conv.dilation, conv.padding_mode) == (1, (1, 1), "zeros")
        and all(len(set(pair)) == 1 for pair in (conv.kernel_size, conv.stride, conv.padding))
        and int(conv.padding[0]) < conv.kernel_size[0]
    )
