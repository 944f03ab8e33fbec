"""Runs a forward pass from a recording of it. `recorder.py` says which functions can be recorded."""

from collections.abc import Hashable
from functools import partial

import torch
from torch import Tensor

from ..guard import Guard
from .cache import LRU
from .modes import in_inference_mode
from .recorder import Function, record
from .scratch import Plan, Scratch
from .state import Checksum, ModuleState

_GRAPH_BYTES = 256 << 20  # of the graphs that one model keeps
_OVERHEAD_BYTES = 1 << 20  # of one graph's Python objects


class Graph:
    """Records at its first run and replays after that. What cannot be recorded is simply called.

    Each run must be given the same function, and inputs of the same shapes. The outputs last until the next
    run that has the same `scratch`. With `fold`, what follows from the weights alone is computed once, and
    kept under a checksum of those weights.
    """

    def __init__(self, scratch: Scratch | None = None, *, fold: bool = False) -> None:
        self._scratch, self._fold, self._tried = scratch or Scratch(), fold, False
        self._plan: Plan | None = None
        self._sources: Checksum | None = None
        self.nbytes = 0  # that it keeps alive, apart from its scratch and the weights that kernels read

    @property
    def replays(self) -> bool:
        return self._plan is not None

    def is_stale(self) -> bool:
        return self._sources is not None and self._sources.has_changed()

    def run(self, function: Function, *inputs: Tensor) -> tuple[Tensor, ...]:
        if torch._C._len_torch_dispatch_stack():  # someone is watching the ops
            return function(*inputs)
        if plan := self._plan:
            return in_inference_mode(lambda: self._scratch.replay(plan)(inputs))
        if self._tried:
            return function(*inputs)
        outputs, recording = record(function, inputs, self._fold)
        self._tried = True
        if recording:
            read = {buffer for call in recording.calls for buffer in call.reads}
            constants = [each for each in read if not (each.dynamic or each.external)]
            self.nbytes = sum(each.nbytes for each in constants) + sum(map(len, recording.sources))
            self._sources = Checksum(recording.sources)
            self._plan = Plan(recording)
        return outputs


class Graphs:
    """A module's graphs, kept across calls. They share one scratch, so one runs at a time."""

    def __init__(self) -> None:
        self._guard = Guard()
        self._reset()

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Graphs, ()

    def clear(self) -> None:
        self._guard.run(self._reset)

    def run(self, state: ModuleState, key: Hashable, function: Function, *inputs: Tensor) -> list[Tensor]:
        """`function(*inputs)`, copied to the CPU. `key` stands for all that it uses beside the module."""
        if not state.replayable:
            return _on_host(function(*inputs))
        layouts = tuple((x.shape, x.stride(), x.dtype) for x in inputs)
        key = key, layouts, torch.get_num_threads()
        return self._guard.run(partial(self._run, state, key, function, inputs), self._reset)

    def _reset(self) -> None:
        self._state: ModuleState | None = None
        self._scratch, self._graphs = Scratch(), LRU[Hashable, Graph](_GRAPH_BYTES)

    def _run(
        self, state: ModuleState, key: Hashable, function: Function, inputs: tuple[Tensor, ...]
    ) -> list[Tensor]:
        if state is not self._state:
            self._reset()
            self._state = state
        graph = self._graphs.get(key)
        if graph is None or (not state.frozen and graph.is_stale()):
            # Recording has a cost, so it waits until the same call comes again.
            self._graphs.put(key, Graph(self._scratch, fold=True), _OVERHEAD_BYTES)
            return _on_host(function(*inputs))
        outputs = _on_host(graph.run(function, *inputs))
        self._graphs.put(key, graph, min(graph.nbytes + _OVERHEAD_BYTES, _GRAPH_BYTES))
        return outputs


def _on_host(outputs: tuple[Tensor, ...]) -> list[Tensor]:
    return [x.to("cpu", copy=True) for x in outputs]
