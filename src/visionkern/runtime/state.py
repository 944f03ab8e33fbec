"""Tells when what was computed from a module has gone stale."""

import operator
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import is_dataclass
from itertools import chain
from typing import Any

import torch
from torch import Tensor, UntypedStorage, nn
from torch.nn.modules import module as every_module

from ..ops import backend
from ..ops.checksum import bound_checksum
from . import gate
from .modes import in_inference_mode
from .replay import Program


class Checksum:
    """Of every byte in some storages, since a write through `.data` leaves no other trace."""

    def __init__(self, storages: Iterable[UntypedStorage]) -> None:
        by_device = defaultdict[torch.device, dict[int, UntypedStorage]](dict)
        for storage in storages:
            by_device[storage.device][storage._cdata] = storage
        self._parts = [_summing(list(own.values()), device) for device, own in by_device.items()]
        self._values = self._current()

    def has_changed(self) -> bool:
        """Since it was made, or last asked."""
        before, self._values = self._values, self._current()
        return before != self._values

    def _current(self) -> list[list[int]]:
        for program, _ in self._parts:
            in_inference_mode(program)
        return [sums.tolist() for _, sums in self._parts]


def _summing(storages: list[UntypedStorage], device: torch.device) -> tuple[Program, Tensor]:
    sums = torch.zeros(len(storages), dtype=torch.int64, device=device)
    data = (torch.empty(0, dtype=torch.uint8, device=device).set_(storage) for storage in storages)
    return Program(list(map(bound_checksum, data, sums.split(1))), device), sums


class ModuleState:
    """A module tree as it is now: its classes, hooks and settings, and where its weights are.

    The tree is walked once, so `matches` is quick. A copy or a pickle of it is None.
    """

    def __init__(self, root: nn.Module) -> None:
        self.modules = list(root.modules())
        self.frozen = False  # its owner will change nothing, so no checksum is needed
        builtin = [module for module in self.modules if gate.is_builtin(module)]
        self.plain = len(builtin) == len(self.modules)  # or else its ways may change without a trace
        tables = [every_module._global_forward_hooks, every_module._global_forward_pre_hooks]
        for m in self.modules:
            tables += m._modules, m._parameters, m._buffers, m._forward_hooks, m._forward_pre_hooks  # type: ignore[arg-type]
        # A foreign or hooked layer may set attributes in its own forward pass, as pruning does.
        self._live: list[Collection[Any]] = [*map(dict.values, tables), *chain(*map(_settings, builtin))]
        self._sized = [*self._live, *map(vars, self.modules)]
        self._members = list(chain(*self._live))
        self.tensors = [x for x in self._members if type(x) in (Tensor, nn.Parameter) and _has_memory(x)]
        self._classes = {type(module) for module in self.modules}
        self._marks = self._current_marks()
        self.replayable = self.plain and all(
            backend.processor_for(x) for x in {x.device for x in self.tensors}
        )

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(None), ()

    def matches(self, root: nn.Module) -> bool:
        return (
            root is self.modules[0]
            and self._current_marks() == self._marks
            and all(map(operator.is_, chain(*self._live), self._members))
        )

    def checksum(self) -> Checksum:
        return Checksum(x.untyped_storage() for x in self.tensors)

    def _current_marks(self) -> list[Any]:
        layouts = (Tensor.data_ptr, Tensor.size, Tensor.stride, operator.attrgetter("dtype"))
        return [
            backend.current(),
            list(map(len, self._sized)),
            list(map(type, self.modules)),
            [cls.forward for cls in self._classes],
            *(list(map(layout, self.tensors)) for layout in layouts),
        ]


def _settings(module: nn.Module) -> Iterator[Collection[Any]]:
    yield vars(module).values()
    for value in vars(module).values():
        if type(value) is list:
            yield value
        elif is_dataclass(value):
            yield vars(value).values()


def _has_memory(x: Tensor) -> bool:
    return x.layout == torch.strided and not x.is_meta
