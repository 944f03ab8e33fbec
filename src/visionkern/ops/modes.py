"""torch's modes for a stretch of work. Its own context managers stay on if an interrupt lands in them."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

import torch

from ..guard import finishing

T = TypeVar("T")


def with_modes(work: Callable[[], T], *, grad: bool = False, no_autocast_on: torch.device | None = None) -> T:
    """By default without gradients. Afterwards the thread's modes are as before, whatever `work` left."""
    kind = no_autocast_on.type if no_autocast_on else "cpu"
    had_grad, had_autocast = torch.is_grad_enabled(), torch.is_autocast_enabled(kind)

    def switch(grad: bool, autocast: bool) -> None:
        torch._C._set_grad_enabled(grad)
        torch.set_autocast_enabled(kind, autocast)

    def switched() -> T:
        switch(grad, had_autocast and not no_autocast_on)
        return work()

    return finishing(switched, lambda: switch(had_grad, had_autocast))


def in_inference_mode(work: Callable[[], T], mode: bool = True) -> T:
    """Without gradients, in either mode."""
    scopes: list[Any] = []  # unlike torch.inference_mode, this class may be left twice

    def entered() -> T:
        scopes.append(torch._C._InferenceMode(mode))
        scopes[0].__enter__()
        torch._C._set_grad_enabled(False)
        return work()

    return finishing(entered, lambda: scopes and scopes[0].__exit__(None, None, None))


def defaulting_to_cpu() -> AbstractContextManager[object]:
    """Undoes `torch.set_default_device`. Doing so slows every torch call, so it is not done idly."""
    return nullcontext() if torch.empty(0).is_cpu else torch.device("cpu")
