"""Records the kernel calls of a function, to make them again without Python's checks and allocations.

Tensors stay where they were, and only their contents change. A GPU captures the replay as a CUDA graph.
"""

from collections.abc import Callable, Iterable
from contextvars import ContextVar, copy_context
from functools import partial
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor, nn

Outputs = TypeVar("Outputs", bound=tuple[Tensor, ...])
Given = TypeVar("Given", bound=Tensor | None)

_recording: ContextVar["Tape[Any] | None"] = ContextVar("recording", default=None)


class Tape(Generic[Outputs]):
    """Runs a function once. `inputs` are the tensors, besides parameters, that it may read."""

    def __init__(self, function: Callable[[], Outputs], inputs: Iterable[Tensor]) -> None:
        self._calls: list[Callable[[], object]] = []
        self._known = {_storage(tensor): tensor for tensor in inputs}  # holding them keeps addresses unique
        self.complete = True  # False once a tensor came from anything that was not recorded
        context = copy_context()  # which ends with the call, however that does
        context.run(_recording.set, self)
        self.outputs = context.run(function)
        self.complete &= all(_storage(x) in self._known for x in self.outputs)

    def add(self, call: Callable[[], object], read: Iterable[Tensor], made: Iterable[Tensor]) -> None:
        self.complete &= all(isinstance(x, nn.Parameter) or _storage(x) in self._known for x in read)
        self.trust(made)
        self._calls.append(call)

    def trust(self, tensors: Iterable[Tensor]) -> None:
        self._known.update((_storage(x), x) for x in tensors)

    def play(self) -> None:
        for call in self._calls:
            call()


def recording() -> Tape[Any] | None:
    return None if torch.compiler.is_compiling() else _recording.get()


def repeatable(function: Callable[..., Tensor], *args: Any) -> Tensor:
    """Calls a torch op, which a tape repeats with `out=`. It must need no other memory then."""
    out = function(*args)
    if tape := recording():
        tape.add(partial(function, *args, out=out), [x for x in args if isinstance(x, Tensor)], [out])
    return out


def repeat(method: Callable[..., Tensor], *args: Any) -> None:
    """Calls an in-place torch op, which a tape repeats."""
    method(*args)
    if tape := recording():
        tape.add(partial(method, *args), [x for x in args if isinstance(x, Tensor)], [])


def constant(x: Given) -> Given:
    """Tells a tape that x follows from the weights alone, or is a buffer that the step fills."""
    if x is not None and (tape := recording()):
        tape.trust([x])
    return x


def _storage(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
