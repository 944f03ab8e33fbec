"""Makes a recording's calls again, with no checks, views or allocations in Python."""

import functools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from ..guard import Guard, finishing
from ..ops import backend, registry
from .recorder import Buffer, Call, Recording, View, leaves, mapped

_CAPTURE = Guard()  # torch allows a process one capture at a time


class Program:
    """Calls over fixed memory. On a CUDA device they become a CUDA graph at the first run."""

    def __init__(self, calls: Sequence[Callable[[], object]], device: torch.device) -> None:
        self._calls, self._device = calls, device
        self._graph: torch.cuda.CUDAGraph | None = None
        self._capturable = device.type == "cuda"

    def __call__(self) -> None:
        if self._graph is not None:
            self._graph.replay()
        elif self._capturable:
            self._capturable = False
            _CAPTURE.run(self._play_and_capture)
        else:
            self._play()

    def _play(self) -> None:
        for call in self._calls:
            call()

    def _play_and_capture(self) -> None:
        """cuBLAS and cuDNN set themselves up in the run. The capture, with its own pool, runs nothing."""
        own, current = _capture_stream(self._device), torch.cuda.current_stream(self._device)
        own.wait_stream(current)
        with torch.cuda.stream(own):
            finishing(self._play, partial(current.wait_stream, own))
            graph = torch.cuda.CUDAGraph()
            try:
                finishing(partial(self._capture, graph), partial(_end_capture, graph))
            except RuntimeError as error:  # as when another thread waits for the whole device meanwhile
                backend.fall_back(f"a CUDA graph could not be captured: {error}", "Launching each kernel")
            else:
                self._graph = graph

    def _capture(self, graph: torch.cuda.CUDAGraph) -> None:
        graph.capture_begin(capture_error_mode="thread_local")
        self._play()


def _end_capture(graph: torch.cuda.CUDAGraph) -> None:
    if torch.cuda.is_current_stream_capturing():
        graph.capture_end()


@functools.cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    """torch hands out streams from a pool, and few programs take those of high priority."""
    return torch.cuda.Stream(device, priority=-1)


class Replay:
    """A recording whose buffers lie at `offsets` in `memory`."""

    def __init__(self, recording: Recording, offsets: dict[Buffer, int], memory: UntypedStorage) -> None:
        @functools.cache
        def tensor(view: View) -> Tensor:
            buffer, empty = view.buffer, torch.empty(0, dtype=view.dtype, device=view.buffer.device)
            storage, start = (memory, offsets[buffer]) if buffer.storage is None else (buffer.storage, 0)
            return empty.set_(storage, start // view.dtype.itemsize + view.offset, view.shape, view.strides)

        self._inputs, self._outputs = (tuple(map(tensor, x)) for x in (recording.inputs, recording.outputs))
        self._program = Program([_bound(call, tensor) for call in recording.calls], recording.device)

    def __call__(self, inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
        for target, source in zip(self._inputs, inputs, strict=True):
            target.copy_(source)
        self._program()
        return self._outputs


def _bound(call: Call, tensor: Callable[[View], Tensor]) -> Callable[[], object]:
    op, args, results = call.op, mapped(tensor, View, call.args), mapped(tensor, View, call.results)
    kwargs = {name: mapped(tensor, View, value) for name, value in call.kwargs.items()}
    new = [x for x in results if x is not None]
    if kernel := registry.bound_kernel(op, args, new):
        return kernel
    if not new:
        return partial(op, *args, **kwargs)
    if len(results) == 1 and op in _COPIES:
        return partial((new[0] if new[0].shape == args[0].shape else new[0].view_as(args[0])).copy_, args[0])
    if (variant := _out_variant(op)) and len(variant[1]) == len(new) == len(results):
        return partial(variant[0], *args, **kwargs, **dict(zip(variant[1], new, strict=True)))

    def call_and_copy() -> None:
        for target, source in zip(results, leaves(op(*args, **kwargs)), strict=True):
            if target is not None:
                target.copy_(source)

    return call_and_copy


_aten = torch.ops.aten
_COPIES = {_aten.clone.default, _aten._to_copy.default, _aten.contiguous.default, _aten.reshape.default}
_COPIES |= {_aten.to.dtype, _aten.to.dtype_layout, _aten.to.other, _aten.flatten.using_ints}


@functools.cache
def _out_variant(op: Any) -> tuple[Any, list[str]] | None:
    """The overload that writes the same results to given tensors, and its names for those."""

    def inputs(overload: Any) -> list[tuple[str, str]]:
        return [(each.name, str(each.type)) for each in overload._schema.arguments if not each.is_out]

    for other in (getattr(op.overloadpacket, name) for name in op.overloadpacket.overloads()):
        outs = [each for each in other._schema.arguments if each.is_out]
        if outs and inputs(other) == inputs(op) and all(str(each.type) == "Tensor" for each in outs):
            return other, [each.name for each in outs]
    return None
