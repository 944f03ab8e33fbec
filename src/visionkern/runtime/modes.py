"""torch's modes for a stretch of work. Its own context managers stay on if an interrupt lands in them."""

import os
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from contextvars import ContextVar, copy_context
from functools import partial
from typing import TypeVar

import torch
from torch import nn

from ..guard import Guard, finishing

T = TypeVar("T")

_evaluating: ContextVar[frozenset[int]] = ContextVar("evaluating", default=frozenset())  # ids of modules


def with_modes(work: Callable[[], T], *, grad: bool = False, no_autocast_on: torch.device | None = None) -> T:
    """By default without gradients. Afterwards the thread's modes are as before, whatever `work` left."""
    kind = no_autocast_on.type if no_autocast_on else "cpu"
    before = torch.is_grad_enabled(), torch.is_autocast_enabled(kind)
    try:  # as in `finishing`
        try:
            _switch(kind, grad, before[1] and not no_autocast_on)
            return work()
        finally:
            _switch(kind, *before)
    except BaseException:
        _switch(kind, *before)
        raise


def _switch(kind: str, grad: bool, autocast: bool) -> None:
    torch._C._set_grad_enabled(grad)
    torch.set_autocast_enabled(kind, autocast)


def in_inference_mode(work: Callable[[], T], mode: bool = True) -> T:
    """Without gradients, in either mode."""
    scope = torch._C._InferenceMode(mode)  # unlike torch.inference_mode, it may be left twice, or unentered
    try:
        try:
            scope.__enter__()
            torch._C._set_grad_enabled(False)
            return work()
        finally:
            scope.__exit__(None, None, None)
    except BaseException:
        scope.__exit__(None, None, None)
        raise


def defaulting_to_cpu() -> AbstractContextManager[object]:
    """Undoes `torch.set_default_device`. Doing so slows every torch call, so it is not done idly."""
    return nullcontext() if torch.empty(0).is_cpu else torch.device("cpu")


def in_eval_mode(modules: Sequence[nn.Module], work: Callable[[], T]) -> T:
    """The modules read `training` as False in `work`, and on its thread alone. No flag is changed."""
    if not (training := {id(module) for module in modules if vars(module).get("training")}):
        return work()
    call = os.getpid(), object()
    context = copy_context()  # which ends with the call, however that does
    context.run(_evaluating.set, _evaluating.get() | training)

    def masked() -> T:
        _FLAG.hold(call)
        return context.run(work)

    return finishing(masked, partial(_FLAG.release, call))


class _TrainingFlag:
    """Stands before each module's own flag, on `nn.Module`, for as long as a call needs it.

    Other threads would see a flag that was flipped, and hooks would be given the wrong module by a copy.
    """

    def __init__(self) -> None:
        self._guard = Guard()
        self._calls: frozenset[tuple[int, object]] = frozenset()  # each with its process

    def __get__(self, module: nn.Module | None, _: type | None = None) -> bool:
        if module is None or "training" not in vars(module):
            raise AttributeError("training")
        return id(module) not in _evaluating.get() and vars(module)["training"]

    def __set__(self, module: nn.Module, value: bool) -> None:
        vars(module)["training"] = value

    def __delete__(self, module: nn.Module) -> None:
        del vars(module)["training"]

    def hold(self, call: tuple[int, object]) -> None:
        self._guard.run(lambda: self._follow(self._calls | {call}))

    def release(self, call: tuple[int, object]) -> None:
        self._guard.run(lambda: self._follow(self._calls - {call}))

    def _follow(self, calls: frozenset[tuple[int, object]]) -> None:
        self._calls = frozenset(call for call in calls if call[0] == os.getpid())  # a fork leaves some behind
        if self._calls and "training" not in vars(nn.Module):
            nn.Module.training = self  # type: ignore[assignment]
        elif not self._calls and "training" in vars(nn.Module):
            del nn.Module.training


_FLAG = _TrainingFlag()
