"""Runs another package's `forward` with some of torch's functions replaced by rules.

A rule may defer its work, so that the calls after it can join in. It returns a placeholder: an empty tensor,
which becomes the result before any other torch function sees it, and before the scope ends. `opacity.py` says
which code may hold one.
"""

import threading
import weakref
from collections.abc import Callable, Iterable, Mapping
from contextvars import ContextVar
from functools import partial
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from ..guard import finishing
from .modes import in_inference_mode

T = TypeVar("T")

# A rule takes the scope and a function's arguments. It gives the result, or a reason to call the function.
Rule = Callable[..., Any]


class Work(Protocol):
    def reads(self) -> Iterable[Tensor | None]: ...

    def compute(self) -> Tensor: ...


# Told of each decision: the layer or one of its weights, the work, and why it stayed with torch, if it did.
listener: ContextVar[Callable[[Any, str, str], None] | None] = ContextVar("listener", default=None)


def note(owner: Any, work: str, reason: str = "") -> None:
    if hear := listener.get():
        hear(owner, work, reason)


class _Current(threading.local):
    scope: "Scope | None" = None
    idle = False  # no scope is to be opened


current = _Current()

_base: Any = Tensor
# A placeholder answers these itself.
_TRAITS = {Tensor.dim, *(getattr(_base, name).__get__ for name in ("ndim", "dtype", "device"))}
_SIZES = {Tensor.size, _base.shape.__get__}


class Scope(TorchFunctionMode):
    def __init__(self, rules: Mapping[Any, Rule]) -> None:
        super().__init__()
        self._rules, self._hears = rules, listener.get() is not None
        self._waiting: dict[int, tuple[weakref.ref[Tensor], Work]] = {}
        self.calls, self.work = 0, 0.0  # that it saw; that rules took over, in multiply-adds
        self.relaid = False  # some map is channels-last that the host would have had contiguous

    def run(self, work: Callable[[], T]) -> T:
        result = finishing(partial(_with_scope, self, work), self.settle_all)
        return self._as_laid_by_host(result)

    def leave_for(self, function: Callable[..., T], args: Any, kwargs: Any, *, foreign: bool) -> T:
        """Calls code that must see no placeholder. If `foreign`, it also gets the layouts that it expects."""

        def call() -> T:
            self.settle_all()
            if not (foreign and self.relaid):
                return function(*args, **kwargs)
            copies: dict[int, tuple[Tensor, Tensor]] = {}
            result = function(*_copied(args, copies), **_copied(kwargs, copies))
            for x, copy in copies.values():
                if not torch.equal(x, copy) if copy.is_inference() else copy._version:
                    x.copy_(copy)  # it wrote to its argument
            return result

        return _with_scope(None, call)

    @staticmethod
    def may_defer() -> bool:
        """Not in an autograd function's `forward`, whose output is given a history that no mode sees."""
        return torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled()

    def defer(self, work: Work, like: Tensor, placeholder: Tensor | None = None) -> Tensor:
        """An op that works in place gives the `placeholder` that it changes."""
        x = like.new_empty((0,) * like.ndim) if placeholder is None else placeholder
        key, waiting = id(x), self._waiting
        waiting[key] = weakref.ref(x, lambda _: waiting.pop(key, None)), work
        return x

    def work_of(self, x: Any) -> Any:
        """None unless x is a placeholder."""
        return entry[1] if (entry := self._waiting.get(id(x))) else None

    def settle(self, *values: Any) -> None:
        """Those that are placeholders become their results."""
        for x in values if self._waiting else ():
            if entry := self._waiting.get(id(x)):
                # The host may have switched modes since.
                same = not torch.is_grad_enabled() and x.is_inference() == torch.is_inference_mode_enabled()
                compute = entry[1].compute
                result = compute() if same else in_inference_mode(compute, x.is_inference())
                torch._C._swap_tensor_impl(x, result)
                del self._waiting[id(x)]

    def settle_all(self) -> None:
        self.settle(*(entry[0]() for entry in list(self._waiting.values())))

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        self.calls += 1
        if function in _TRAITS or current.scope is not self:
            return function(*args, **kwargs)
        reason = "no kernel of ours does it"
        if rule := self._rules.get(function):
            if type(reason := rule(self, *args, **kwargs)) is not str:
                return reason
        elif self._hears:
            weights = [x for x in (*args, *kwargs.values()) if isinstance(x, torch.nn.Parameter)]
            if weights and not isinstance(args[0], torch.nn.Parameter):
                note(weights[0], function.__name__, reason)
        if self._waiting:
            self._prepare(function, _tensors_in((*args, *kwargs.values())))
        return function(*args, **kwargs)

    def _prepare(self, function: Any, tensors: list[Tensor]) -> None:
        """The function will read these tensors, and for all we know write them."""
        self.settle(*tensors)
        if self._waiting and function not in _SIZES:
            touched = set(map(_memory, tensors))
            for held, work in list(self._waiting.values()):
                if None in touched or any(x is not None and _memory(x) in touched for x in work.reads()):
                    self.settle(held())

    def _as_laid_by_host(self, value: T) -> T:
        if not (self.relaid and any(map(is_channels_last, pytree.tree_leaves(value)))):
            return value
        return pytree.tree_map(lambda x: x.contiguous() if is_channels_last(x) else x, value)


def bare(function: Callable[..., T], /, *args: Any, **named: Any) -> T:
    """Calls code of ours that uses only its arguments, without a scope's cost for each call in it."""
    if (scope := current.scope) is None:
        return function(*args, **named)

    def call() -> T:
        scope.settle(*args, *named.values())
        return function(*args, **named)

    return _with_scope(None, call)


def idle(work: Callable[[], T]) -> T:
    """No scope opens during `work`."""

    def entered() -> T:
        current.idle = True
        return work()

    return finishing(entered, partial(setattr, current, "idle", current.idle))


def _with_scope(scope: Scope | None, work: Callable[[], T]) -> T:
    # One that lies under a mode of the host's, such as `with torch.device(...)`, stays there, idle.
    before = current.scope, _is_on_top()

    def entered() -> T:
        _enter(scope, True)
        return work()

    return finishing(entered, partial(_enter, *before))


def drop_stale() -> None:
    """After an interrupt in torch's dispatch, its clean-up may put back a scope that has ended."""
    while current.scope is None and _is_on_top():
        torch._C._pop_torch_function_stack()


def _is_on_top() -> bool:
    depth = torch._C._len_torch_function_stack()
    return depth > 0 and type(torch._C._get_function_stack_at(depth - 1)) is Scope


def _enter(scope: Scope | None, on_top: bool) -> None:
    """Makes it the one scope among torch's modes. It may be called again after any part of it."""
    if _is_on_top():
        torch._C._pop_torch_function_stack()
    current.scope = scope
    if scope is not None and on_top:
        torch._C._push_on_torch_function_stack(scope)


def _copied(value: Any, copies: dict[int, tuple[Tensor, Tensor]]) -> Any:
    """With contiguous maps. A list or a dict stays the same object, since the callee may fill it."""
    if is_channels_last(value):
        if id(value) not in copies:
            copies[id(value)] = value, value.contiguous()
        return copies[id(value)][1]
    if isinstance(value, (list, dict)):
        for key, x in list(value.items() if isinstance(value, dict) else enumerate(value)):
            if (copy := _copied(x, copies)) is not x:
                value[key] = copy
    elif isinstance(value, tuple) and any(map(is_channels_last, pytree.tree_leaves(value))):
        members, shape = pytree.tree_flatten(value, lambda x: x is not value)
        return pytree.tree_unflatten([_copied(x, copies) for x in members], shape)
    return value


def _tensors_in(values: Iterable[Any]) -> list[Tensor]:
    found = []
    for x in values:
        if isinstance(x, Tensor):
            found.append(x)
        elif isinstance(x, (list, tuple)):
            found += _tensors_in(x)
    return found


def _memory(x: Tensor) -> int | None:
    try:
        return x.untyped_storage()._cdata
    except (RuntimeError, NotImplementedError):  # it is sparse, or wraps others
        return None


def is_channels_last(x: Any) -> bool:
    """A map, or what indexing or flattening leaves of one."""
    if type(x) is not Tensor or x.layout != torch.strided or x.is_nested or x.ndim < 3:
        return False
    return 1 in x.stride()[:-1] and x.stride(-1) > 1 and not x.is_contiguous()
