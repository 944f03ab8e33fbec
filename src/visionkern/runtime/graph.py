"""Runs a forward pass from a recording of it. `recorder.py` says which functions can be recorded."""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor

from ..guard import Guard
from ..ops import backend
from .cache import LRU
from .checksum import Checksum
from .device import memory_of, upload
from .modes import in_inference_mode
from .recorder import Function, record
from .replay import Input
from .scratch import Plan, Scratch

T = TypeVar("T")

_GRAPH_BYTES, _CARD_SHARE = 256 << 20, 16  # of the graphs that one owner keeps; on a card, a sixteenth of it
_OVERHEAD_BYTES = 1 << 20  # of one graph's Python objects


def is_watched() -> bool:
    """Whether a dispatch mode, such as a FLOP counter, expects to see every op."""
    return torch._C._len_torch_dispatch_stack() > 0


class Graph:
    """Records at its first run and replays after that. What cannot be recorded is simply called.

    Each run must be given the same function, and inputs of the same shapes. The outputs last until the next
    run that has the same `scratch`. With `fold`, what follows from the weights alone is computed once, and
    kept under a checksum of those weights.
    """

    def __init__(self, device: torch.device, scratch: Scratch | None = None, *, fold: bool = False) -> None:
        self._device, self._scratch, self._fold, self._tried = device, scratch or Scratch(), fold, False
        self._plan: Plan | None = None
        self._sources: Checksum | None = None
        self.nbytes = 0  # that it keeps alive, apart from its scratch and the weights that kernels read

    @property
    def replays(self) -> bool:
        return self._plan is not None

    def is_stale(self) -> bool:
        return self._sources is not None and self._sources.has_changed()

    def run(self, function: Function, *inputs: Input) -> tuple[Tensor, ...]:
        if (plan := self._plan) and not is_watched():
            return in_inference_mode(lambda: self._scratch.replay(plan)(inputs))
        if self._tried or is_watched():
            return function(*_on_device(inputs, self._device))
        outputs, recording = record(function, _on_device(inputs, self._device), self._device, self._fold)
        self._tried = True
        if recording:
            read = {buffer for call in recording.calls for buffer in call.reads}
            kept = {buffer for buffer in read if not (buffer.dynamic or buffer.external)}
            if backend.on_gpu(self._device):
                kept |= {view.buffer for view in (*recording.inputs, *recording.outputs)}
            self.nbytes = sum(buffer.nbytes for buffer in kept) + sum(map(len, recording.sources))
            self._sources = Checksum(recording.sources)
            self._plan = Plan(recording)
        return outputs


class Graphs:
    """Graphs that are kept across calls. They share one scratch, so one runs at a time.

    Unless `checked`, their owner vouches that no weight changes.
    """

    def __init__(
        self, device: torch.device, *, enabled: bool, fold: bool = False, checked: bool = True
    ) -> None:
        self.device, self._fold, self._checked, self._guard = device, fold, checked, Guard()
        self._enabled = enabled and backend.processor_for(device) is not None
        self._budget = memory_of(device) // _CARD_SHARE if device.type == "cuda" else _GRAPH_BYTES
        self._stream: torch.cuda.Stream | None = None
        self._reset()

    def clear(self) -> None:
        self._guard.run(self._reset)

    def run(
        self,
        key: Hashable,
        function: Function,
        inputs: Sequence[Input],
        keep: Callable[[Sequence[Tensor]], T],
    ) -> T:
        """`keep(function(*inputs))`, which must copy what it wants. `key` stands for all else it uses."""
        if not self._enabled:
            return keep(function(*_on_device(inputs, self.device)))
        layouts = tuple((x.shape, x.dtype, isinstance(x, Tensor) and x.stride()) for x in inputs)
        key = key, layouts, torch.get_num_threads()
        return self._guard.run(partial(self._run, key, function, inputs, keep), self._reset)

    def _reset(self) -> None:
        self._scratch, self._graphs = Scratch(), LRU[Hashable, Graph](self._budget)

    def _run(
        self,
        key: Hashable,
        function: Function,
        inputs: Sequence[Input],
        keep: Callable[[Sequence[Tensor]], T],
    ) -> T:
        if self.device.type == "cuda":  # threads take turns with one memory, so their work keeps its order
            before, self._stream = self._stream, torch.cuda.current_stream(self.device)
            if before not in (None, self._stream):
                self._stream.wait_stream(before)
        graph = self._graphs.get(key)
        if graph is None or (self._checked and graph.is_stale()):
            # Recording has a cost, so it waits until the same call comes again.
            self._graphs.put(key, Graph(self.device, self._scratch, fold=self._fold), _OVERHEAD_BYTES)
            return keep(function(*_on_device(inputs, self.device)))
        kept = keep(graph.run(function, *inputs))
        self._graphs.put(key, graph, min(graph.nbytes + _OVERHEAD_BYTES, self._budget))
        return kept


def clones(outputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
    return tuple(x.clone() for x in outputs)


def _on_device(inputs: Sequence[Input], device: torch.device) -> list[Tensor]:
    return [x if isinstance(x, Tensor) else upload(x, device) for x in inputs]
