"""How a layer of another package gets our `forward`: it becomes an instance of a subclass of its class."""

import copy
import copyreg
import functools
import inspect
import math
import types
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch import nn

from ..runtime import gate, opacity
from ..runtime.scope import current, note
from .scoping import in_new_scope


class Adapter(nn.Module):
    """Runs the host's own `forward` in a scope. It adds no attribute, so there is nothing to go stale."""

    host: ClassVar[Any]

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...

    def forward(self, *inputs: Any, **named: Any) -> Any:
        # A trace, an export or a compiler gets the host's code, which any runtime can take.
        if torch.compiler.is_compiling():
            return self.host.forward(self, *inputs, **named)
        return self.scoped(self.host.forward, *inputs, **named)

    def scoped(self, forward: Callable[..., Any], /, *inputs: Any, **named: Any) -> Any:
        if current.idle:
            return forward(self, *inputs, **named)
        scope, reason = current.scope, self.exemption(*inputs, **named)
        if reason:
            note(self, "all its own work", reason)
        if scope and reason:
            scope.work = math.inf  # scopes further in must stay free to open
            return scope.leave_for(functools.partial(forward, self), inputs, named, foreign=True)
        if scope or reason:
            return forward(self, *inputs, **named)
        return in_new_scope(self, lambda: forward(self, *inputs, **named), (*inputs, *named.values()))

    def exemption(self, /, *inputs: Any, **named: Any) -> str:
        """Why this call must run outside any scope, if it must."""
        hides = opacity.has_opaque_code(self) or any(map(_is_opaque, self._modules.values()))
        if hides or (current.scope is None and opacity.has_opaque_parts(self)):  # or else its caller looked
            return "it, a hook or a sublayer may call compiled code or count on a layout"
        return ""

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A pickled model is the host's again, and opens without visionkern."""
        return vars(copyreg)["_reconstructor"], (self.host, object, None), self.__getstate__()

    def __deepcopy__(self, memo: dict[int, Any]) -> "Adapter":
        twin = memo[id(self)] = object.__new__(type(self))
        twin.__setstate__(copy.deepcopy(self.__getstate__(), memo))
        return twin


class Replacement(Adapter):
    """For a layer whose work no rule would recognise: `run` stands in for the host's `forward`."""

    def handles(self, *inputs: Any) -> bool:
        """Whether `run` would compute what the host does, as the layer is now."""
        return True

    def is_current(self) -> bool:
        """Whether the host's class still has the `forward` that this one stands for."""
        return gate.has_own_forward(self.host)

    def run(self, *inputs: Any, **options: Any) -> Any:
        raise NotImplementedError

    def forward(self, *inputs: Any, **named: Any) -> Any:
        if torch.compiler.is_compiling():
            return self.host.forward(self, *inputs, **named)
        if named or not (
            inputs
            and gate.allows(inputs[0], differentiable=True)
            and self.is_current()
            and self.handles(*inputs)
        ):
            note(self, "whole block", "our kernels lack one of its settings, hooks or inputs")
            return self.scoped(self.host.forward, *inputs, **named)
        note(self, "whole block")
        scope = current.scope
        return scope.leave_for(self.run, inputs, {}, foreign=False) if scope else self.run(*inputs)


def _is_opaque(layer: nn.Module | None) -> bool:
    """Whether its caller must give it no placeholder. An adapter looks after its own insides."""
    if layer is None or opacity.has_opaque_parts(layer):
        return layer is not None
    return not isinstance(layer, Adapter) and (
        opacity.has_opaque_code(layer)
        or bool(layer._modules and any(map(_is_opaque, layer._modules.values())))
    )


def can_adopt(layer: nn.Module) -> bool:
    """Not if it is ours, cannot be called, or has a class that torch made or copies in its own way."""
    cls = type(layer)
    copies = hasattr(cls, "__deepcopy__") or any(
        getattr(cls, name) is not getattr(object, name) for name in ("__reduce__", "__reduce_ex__")
    )
    foreign = not (cls.__module__.startswith("visionkern.") or isinstance(layer, torch.jit.ScriptModule))
    return foreign and not copies and cls.forward is not nn.Module.forward


def adopt(layer: nn.Module, adapter: type) -> None:
    host: Any = type(layer)
    own = vars(layer).get("forward")
    layer.__class__ = _joined(adapter, host)
    # Ultralytics' `fuse` points `forward` at another method of the layer.
    if inspect.ismethod(own) and own.__func__ is getattr(host, own.__name__, None):
        layer.forward = getattr(layer, own.__name__)


@functools.cache
def _joined(adapter: Any, host: Any) -> type:
    # The name stays, since sharding and device maps find layers by it.
    members = {"host": host, "__module__": __name__, "__qualname__": host.__qualname__}
    if not issubclass(adapter, Replacement):
        # transformers also finds a model's source by its module, and its inputs by the signature.
        @functools.wraps(host.forward)
        def forward(self: Adapter, /, *inputs: Any, **named: Any) -> Any:
            if adapter is Adapter and not torch.compiler.is_compiling() and current.idle:
                return host.forward(self, *inputs, **named)  # small layers notice every frame
            return adapter.forward(self, *inputs, **named)

        members |= {"__module__": host.__module__, "__doc__": host.__doc__, "forward": forward}
        members |= {"same_as": host}
    return types.new_class(host.__name__, (adapter, host), exec_body=lambda body: body.update(members))
