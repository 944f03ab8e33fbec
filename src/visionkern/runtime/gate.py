"""May a kernel stand in for these modules, on this input?

The gate lists what is allowed and refuses all else. So a setting that nobody thought of is slow, never wrong.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as every_module

from ..ops import backend
from ..ops.checks import FLOATS, autocasting
from ..reference.capture import eager

_TENSORS = Tensor, nn.Parameter


class Kind:
    """The layers that one kernel implements.

    A class must match exactly, except that one of ours also stands for our subclasses of it. A string names
    the class of a package that may not be installed. `fixed` settings must have the given values, `free` ones
    may have any that `check` accepts, and a torch layer with a setting that is in neither is refused.
    """

    def __init__(
        self,
        *classes: type | str,
        free: tuple[str, ...] = (),
        check: Callable[[Any], object] | None = None,
        any_dtype: bool = False,
        **fixed: object,
    ) -> None:
        self.classes, self.free, self.fixed, self.check = classes, free, fixed, check
        self.any_dtype = any_dtype  # or else the parameters must have the input's
        self._listed: dict[type, bool] = {}

    def covers(self, cls: Any) -> bool:
        if torch.compiler.is_compiling():
            return cls in self.classes
        cls = vars(cls).get("same_as", cls)  # an accelerated class that keeps its host's code
        if cls not in self._listed:
            self._listed[cls] = self._lists(cls)
        return self._listed[cls] and has_own_forward(cls)

    def _lists(self, cls: type) -> bool:
        if _package(cls) == "visionkern":
            return any(isinstance(base, type) and issubclass(cls, base) for base in self.classes)
        named = f"{cls.__module__}.{cls.__name__}" in self.classes and _is_importable(cls)
        known = {*self.free, *self.fixed}.issuperset(getattr(cls, "__constants__", ()))
        return (named or cls in self.classes) and known


class _Builtin(Kind):
    def _lists(self, cls: type) -> bool:
        return _package(cls) == "visionkern" or (
            cls.__module__.startswith("torch.nn.modules.") and _is_importable(cls)
        )


_BUILTIN = _Builtin()


def allows(x: Tensor, *layers: tuple[Any, Kind], differentiable: bool = False, cpu: bool = False) -> bool:
    """Whether a kernel may take x, and skip the calls of these layers.

    A `differentiable` kernel also has rules for gradients and autocast. With `cpu`, a GPU is refused.
    """
    if not eager():
        return False
    if not is_plain_tensor(x) or x.dtype not in FLOATS or not x.numel():
        return False
    if not differentiable and (torch.is_grad_enabled() or autocasting(x)):
        return False
    if x.device.type not in ("cpu", "cuda") or (cpu and backend.on_gpu(x.device)):
        return False
    for module, kind in layers:
        if not matches(module, kind, None if differentiable or kind.any_dtype else x.dtype):
            return False
    return backend.processor_for(x.device) is not None


def is_plain_tensor(x: Any) -> bool:
    return type(x) in _TENSORS and x.layout == torch.strided and not x.is_nested and _is_as_stored(x)


def _is_as_stored(x: Tensor) -> bool:
    """`z.conj().imag` is negated only when torch reads it."""
    return torch.compiler.is_compiling() or not x.is_neg()


def matches(module: Any, kind: Kind, dtype: torch.dtype | None = None) -> bool:
    """Whether calling the module would do just what a kernel of this kind does."""
    if not (isinstance(module, nn.Module) and kind.covers(type(module))) or is_hooked(module):
        return False
    for x in module._parameters.values():
        if x is not None and (
            type(x) not in _TENSORS or x.layout != torch.strided or (dtype is not None and x.dtype != dtype)
        ):
            return False
    for buffer in module._buffers.values():
        if buffer is not None and (type(buffer) not in _TENSORS or buffer.layout != torch.strided):
            return False
    for name, value in kind.fixed.items():
        if getattr(module, name, None) != value:
            return False
    return not _overrides(module, kind) and (kind.check is None or bool(kind.check(module)))


def is_hooked(module: nn.Module) -> bool:
    """Whether a hook would see a call of it."""
    if module._forward_hooks or module._forward_pre_hooks:
        return True
    if every_module._global_forward_hooks or every_module._global_forward_pre_hooks:
        return True
    return torch.is_grad_enabled() and bool(
        module._backward_hooks
        or module._backward_pre_hooks
        or every_module._global_backward_hooks
        or every_module._global_backward_pre_hooks
    )


def is_builtin(module: nn.Module) -> bool:
    """Whether a call of it runs only torch's code and ours, apart from its children's."""
    return matches(module, _BUILTIN)


def is_plain(root: nn.Module) -> bool:
    """Whether all of a tree is built in. Its outputs then follow from its settings, weights and inputs."""
    return all(map(is_builtin, root.modules()))


def equals_forward(method: Any) -> Any:
    """Marks a method that an instance may have as its `forward`, and still pass."""
    method.equals_forward = True
    return method


def _overrides(module: nn.Module, kind: Kind) -> bool:
    """Whether a function was set on the instance, as in `module.forward = ...`."""
    if torch.compiler.is_compiling():
        return "forward" in vars(module)
    return any(map(callable, vars(module).values())) and any(
        callable(value)
        and name not in kind.fixed
        and not (getattr(value, "equals_forward", False) and getattr(value, "__self__", None) is module)
        for name, value in vars(module).items()
    )


def _package(cls: type) -> str:
    return cls.__module__.partition(".")[0]


def _is_importable(cls: type) -> bool:
    """A subclass may have copied its base's name."""
    return getattr(sys.modules.get(cls.__module__), cls.__name__, None) is cls


def has_own_forward(cls: Any) -> bool:
    """Whether nobody else has patched the class's `forward`, or what that of a convolution calls."""
    return _is_own(cls, cls.forward, getattr(cls, "_conv_forward", cls.forward))


@functools.cache
def _is_own(cls: type, *methods: Any) -> bool:
    """`functools.wraps` would copy `__module__`."""
    homes = (getattr(method, "__globals__", {}).get("__name__", "") for method in methods)
    return all(home.partition(".")[0] in (_package(cls), "torch") for home in homes)
