"""Makes a recording's calls again, with no checks, views or allocations in Python."""

import functools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Generic, TypeVar

import torch
from numpy.typing import NDArray
from torch import Tensor, UntypedStorage

from ..guard import Guard, finishing
from ..ops import backend, registry
from .capture import Pool
from .device import upload
from .recorder import Buffer, Call, Recording, View, leaves, mapped

T = TypeVar("T")
Input = Tensor | NDArray[Any]  # an array is on the host

_CAPTURE = Guard()  # torch allows a process one capture at a time


class Program(Generic[T]):
    """A function over fixed memory. On a CUDA device it becomes a CUDA graph at its first run."""

    def __init__(self, play: Callable[[], T], device: torch.device, pool: Pool | None = None) -> None:
        self._play, self._device, self._pool = play, device, pool or Pool()
        self._captured: tuple[torch.cuda.CUDAGraph, T] | None = None
        self._capturable = device.type == "cuda"

    def __call__(self) -> T:
        if self._captured is not None:
            self._captured[0].replay()
            return self._captured[1]
        capturable, self._capturable = self._capturable, False
        return _CAPTURE.run(self._play_and_capture) if capturable else self._play()

    def _play_and_capture(self) -> T:
        """cuBLAS and cuDNN set themselves up in the run. The capture runs nothing."""
        own, current = _capture_stream(self._device), torch.cuda.current_stream(self._device)
        own.wait_stream(current)
        with torch.cuda.stream(own):
            played = finishing(self._play, partial(current.wait_stream, own))
            try:
                self._captured = self._pool.capture(self._play, self._device)
            except torch.OutOfMemoryError:
                raise
            except RuntimeError as error:  # as when another thread waits for the whole device meanwhile
                backend.fall_back(f"a CUDA graph could not be captured: {error}", "Launching each kernel")
        for x in leaves(played):
            if isinstance(x, Tensor) and x.is_cuda:
                x.record_stream(current)
        return played


def call_all(calls: Sequence[Callable[[], object]]) -> None:
    for call in calls:
        call()


@functools.cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    """torch hands out streams from a pool, and few programs take those of high priority."""
    return torch.cuda.Stream(device, priority=-1)


class Replay:
    """Copies the inputs to where a program reads them, and runs it."""

    def __init__(self, inputs: Sequence[Tensor], program: Callable[[], tuple[Tensor, ...]]) -> None:
        self._inputs, self._program = inputs, program

    def __call__(self, inputs: Sequence[Input]) -> tuple[Tensor, ...]:
        for target, source in zip(self._inputs, inputs, strict=True):
            target.copy_(source) if isinstance(source, Tensor) else upload(source, target.device, target)
        return self._program()


def planned(recording: Recording, offsets: dict[Buffer, int], memory: UntypedStorage) -> Replay:
    """For a CPU: bare kernels, over buffers that lie at `offsets` in `memory`."""

    @functools.cache
    def tensor(view: View) -> Tensor:
        kept = view.buffer.storage
        return _over(memory, view, offsets[view.buffer]) if kept is None else _over(kept, view)

    calls, outputs = [_bound(call, tensor) for call in recording.calls], tuple(map(tensor, recording.outputs))

    def play() -> tuple[Tensor, ...]:
        call_all(calls)
        return outputs

    return Replay(list(map(tensor, recording.inputs)), play)


def captured(recording: Recording, pool: Pool) -> Replay:
    """For a GPU. Each op allocates its own results, since cuDNN's and others' would be copied to ours."""
    inputs = {view.buffer: _allocate(view.buffer) for view in recording.inputs}
    last_use = {buffer: call for call in recording.calls for buffer in (*call.reads, *call.writes)}
    for view in recording.outputs:
        last_use.pop(view.buffer, None)

    def play() -> tuple[Tensor, ...]:
        live = dict(inputs)

        def tensor(view: View) -> Tensor:
            if (buffer := view.buffer).storage is None and buffer not in live:
                live[buffer] = _allocate(buffer)
            return _over(live[buffer] if buffer.storage is None else buffer.storage, view)

        for call in recording.calls:
            live |= _issue(call, tensor)
            for buffer in (*call.reads, *call.writes):
                if last_use.get(buffer) is call:
                    live.pop(buffer, None)
        return tuple(map(tensor, recording.outputs))

    targets = [_over(inputs[view.buffer], view) for view in recording.inputs]
    return Replay(targets, Program(play, recording.device, pool))


def _issue(call: Call, tensor: Callable[[View], Tensor]) -> dict[Buffer, UntypedStorage]:
    kwargs = {name: mapped(tensor, View, value) for name, value in call.kwargs.items()}
    results, made = leaves(call.op(*mapped(tensor, View, call.args), **kwargs)), {}
    for view, x in zip(call.results, results, strict=True):
        if view is not None:
            if (x.storage_offset(), x.stride()) != (view.offset, view.strides):  # it chose another algorithm
                x = _over(_allocate(view.buffer), view).copy_(x)
            made[view.buffer] = x.untyped_storage()
    return made


def _allocate(buffer: Buffer) -> UntypedStorage:
    return torch.empty(buffer.nbytes, dtype=torch.uint8, device=buffer.device).untyped_storage()


def _over(storage: UntypedStorage, view: View, start: int = 0) -> Tensor:
    empty = torch.empty(0, dtype=view.dtype, device=view.buffer.device)
    return empty.set_(storage, start // view.dtype.itemsize + view.offset, view.shape, view.strides)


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
