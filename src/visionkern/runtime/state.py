"""Tells when what was computed from a module has gone stale."""

import operator
from collections.abc import Callable, Collection, Iterator
from dataclasses import is_dataclass
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as every_module

from ..ops import backend
from . import gate
from .checksum import Checksum
from .graph import Graphs


class ModuleState:
    """A module tree as it is now: its classes, hooks and settings, and where its weights are.

    The tree is walked once, so `matches` is quick. A copy or a pickle of it is None.
    """

    def __init__(self, root: nn.Module, frozen: bool = False) -> None:
        """`frozen` says that its owner will change nothing, so that no checksum is needed."""
        self.modules = list(root.modules())
        self.frozen = frozen
        builtin = [module for module in self.modules if gate.is_builtin(module)]
        self.plain = len(builtin) == len(self.modules)  # or else its ways may change without a trace
        tables = [every_module._global_forward_hooks, every_module._global_forward_pre_hooks]
        for m in self.modules:
            tables += m._modules, m._parameters, m._buffers, m._forward_hooks, m._forward_pre_hooks  # type: ignore[arg-type]
        # A foreign or hooked layer may set attributes in its own forward pass, as pruning does.
        self._live: list[Collection[Any]] = [x.values() for x in tables]
        self._live += chain(*map(_settings, builtin))
        self._sized = [*self._live, *map(vars, self.modules)]
        self._foreign = [x for m in set(self.modules).difference(builtin) for x in _settings(m)]
        self._verdicts: dict[object, bool] = {}
        self._settled: list[Any] | None = None
        self._members = list(chain(*self._live))
        self.tensors = [x for x in self._members if type(x) in (Tensor, nn.Parameter) and _has_memory(x)]
        classes = {base for module in self.modules for base in type(module).__mro__} - {nn.Module, object}
        self._methods = [vars(cls).values() for cls in classes]
        self._marks = self._current_marks()
        device = self.tensors[0].device if self.tensors else torch.device("cpu")
        # On a GPU, a checksum would cost as many launches as folding again does, and a wait.
        fold = frozen or not backend.on_gpu(device)
        self.graphs = Graphs(device, enabled=self.plain, fold=fold, checked=not frozen)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(None), ()

    def matches(self, root: nn.Module) -> bool:
        return (
            root is self.modules[0]
            and self._current_marks() == self._marks
            and all(map(operator.is_, chain(*self._live), self._members))
        )

    def verdict(self, question: Callable[[nn.Module], bool]) -> bool:
        """`question(root)`, which is asked once."""
        if question not in self._verdicts:
            self._verdicts[question] = question(self.modules[0])
        return self._verdicts[question]

    def settle(self) -> None:
        """After a pass. What a foreign layer sets from here on is an edit, and not its own doing."""
        self._settled = list(chain(*self._foreign))

    def was_edited(self) -> bool:
        """Whether a foreign layer's settings differ from those that `settle` saw."""
        before, now = self._settled, list(chain(*self._foreign))
        return before is not None and not (len(before) == len(now) and all(map(operator.is_, before, now)))

    def checksum(self) -> Checksum:
        return Checksum(x.untyped_storage() for x in self.tensors)

    def _current_marks(self) -> list[Any]:
        layouts = (Tensor.data_ptr, Tensor.size, Tensor.stride, operator.attrgetter("dtype"))
        return [
            backend.current(),
            list(map(len, self._sized)),
            list(map(type, self.modules)),
            torch.get_num_threads(),  # which recordings hold
            list(filter(callable, chain(*self._methods))),
            *(list(map(layout, self.tensors)) for layout in layouts),
        ]


def _settings(module: nn.Module) -> Iterator[Collection[Any]]:
    yield vars(module).values()
    for value in vars(module).values():
        if type(value) is list:
            yield value
        elif is_dataclass(value):
            yield getattr(value, "__dict__", {}).values()


def _has_memory(x: Tensor) -> bool:
    return x.layout == torch.strided and not x.is_meta
