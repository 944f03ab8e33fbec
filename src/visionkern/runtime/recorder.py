"""Records the ops that a function sends through torch's dispatcher, ours and torch's alike.

A tensor is recorded as a view of a buffer, so views cost nothing in a replay. A call that no input reaches is
constant: it is left out, and its result is kept.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode

from ..guard import finishing
from ..ops import registry

Function = Callable[..., tuple[Tensor, ...]]

_ALLOCATORS = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}


@dataclass(eq=False, slots=True)
class Buffer:
    nbytes: int
    device: torch.device
    identity: StorageWeakRef  # keeps the storage's address from being used again
    storage: UntypedStorage | None  # None for one that a replay must place and compute
    external: bool  # it was there before the call, as a weight is
    dynamic: bool = False  # a replay may find other values in it
    literal: bool = False  # from `torch.tensor`, which the dispatcher sees only when it is filled
    last_write: int = -1


@dataclass(frozen=True, slots=True)
class View:
    buffer: Buffer
    dtype: torch.dtype
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


@dataclass(eq=False, slots=True)
class Call:
    op: Any
    args: Sequence[Any]  # with a view for each tensor
    kwargs: dict[str, Any]
    results: list[View | None]  # None for what is not new
    reads: list[Buffer]
    writes: list[Buffer]  # the new ones too
    opaque: bool  # Python may see its values, or its shape follows from them
    dynamic: bool


class Recording(NamedTuple):
    calls: list[Call]
    inputs: list[View]
    outputs: list[View]
    sources: list[UntypedStorage]  # what the constants came from
    device: torch.device


class _Traits(NamedTuple):
    mutated: list[tuple[int, str]]
    allocates: bool
    reshapes: bool
    random: bool
    opaque: bool


@functools.cache
def _traits(op: Any) -> _Traits:
    arguments, tags = enumerate(op._schema.arguments), op.tags
    return _Traits(
        [(i, each.name) for i, each in arguments if each.alias_info and each.alias_info.is_write],
        op.namespace == "aten" and op._opname in _ALLOCATORS,
        torch.Tag.inplace_view in tags,
        torch.Tag.nondeterministic_seeded in tags,
        torch.Tag.data_dependent_output in tags or torch.Tag.dynamic_output_shape in tags,
    )


def record(
    function: Function, inputs: Sequence[Tensor], device: torch.device, fold: bool
) -> tuple[tuple[Tensor, ...], Recording | None]:
    """Calls `function(*inputs)`. Gives its outputs, and a recording unless a replay could differ from a call.

    Other tensors that it uses are read and written where they are. Those that it only reads count as
    constants with `fold`, and always if they are not on `device`. It must not look at values by `tolist` or
    `numpy`, which no dispatcher sees.
    """
    recorder, depth = _Recorder(device, fold), torch._C._len_torch_dispatch_stack()
    views = [recorder.new(x, dynamic=True) for x in inputs]

    def recorded() -> tuple[Tensor, ...]:
        torch._C._push_on_torch_dispatch_stack(recorder)  # `with` would not survive an interrupt
        return function(*inputs)

    def stop() -> None:
        while torch._C._len_torch_dispatch_stack() > depth:
            torch._C._pop_torch_dispatch_stack(None)

    outputs = finishing(recorded, stop)
    return outputs, recorder.finish(views, [recorder.view(x) for x in outputs])


def mapped(convert: Callable[[Any], Any], kind: type, value: Any) -> Any:
    """An op's argument, with each instance of `kind` converted."""
    if isinstance(value, kind):
        return convert(value)
    return [mapped(convert, kind, x) for x in value] if isinstance(value, list | tuple) else value


def leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, list | tuple):
        for each in value:
            yield from leaves(each)
    else:
        yield value


class _Recorder(TorchDispatchMode):
    def __init__(self, device: torch.device, fold: bool) -> None:
        super().__init__()
        self._device, self._fold, self._faithful = device, fold, True
        self._buffers: dict[int, Buffer] = {}
        self._calls: list[Call] = []

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # to skip it, torch would first spend a second on importing it

    def new(self, x: Tensor, *, external: bool = False, dynamic: bool = False) -> View:
        storage = x.untyped_storage()
        kept = None if dynamic and not external else storage
        buffer = Buffer(storage.nbytes(), x.device, StorageWeakRef(storage), kept, external, dynamic)
        self._buffers[storage._cdata] = buffer
        return self.view(x)

    def view(self, x: Tensor) -> View:
        storage = x.untyped_storage()
        if (buffer := self._buffers.get(storage._cdata)) is None:
            return self.new(x, external=True, dynamic=not self._fold and x.device == self._device)
        self._faithful &= storage.nbytes() == buffer.nbytes and not x.is_complex()
        return View(buffer, x.dtype, int(x.storage_offset()), x.shape, x.stride())

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **kwargs or {})
        if op is torch.ops.aten.lift_fresh.default:
            self.new(result, external=True).buffer.literal = True
        elif not (op.is_view and _address(result) == _address(args[0])):
            self._add(op, args, kwargs or {}, result)
        return result

    def _add(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> None:
        traits, returned = _traits(op), list(leaves(result))
        if traits.reshapes:
            return
        if traits.allocates:
            self.new(result)
            return
        opaque = traits.opaque or (result is not None and not any(isinstance(x, Tensor) for x in returned))
        opaque = opaque or registry.lacks_kernel(op, args)
        args = mapped(self.view, Tensor, args)
        kwargs = {name: mapped(self.view, Tensor, value) for name, value in kwargs.items()}
        reads = _buffers_of([args, *kwargs.values()])
        given = {buffer.identity.cdata for buffer in reads}
        results = [
            self.new(x) if isinstance(x, Tensor) and _address(x) not in given else None for x in returned
        ]
        mutated = _buffers_of([args[i] if i < len(args) else kwargs.get(name) for i, name in traits.mutated])
        if not (opaque or mutated or any(results)):
            return  # it returned its argument, as dropout does in inference
        for buffer in mutated:
            self._faithful &= not buffer.literal
            buffer.last_write = len(self._calls)
        dynamic = traits.random or any(buffer.external for buffer in mutated)
        self._calls.append(
            Call(op, args, kwargs, results, reads, mutated + _buffers_of(results), opaque, dynamic)
        )
        self._spread(len(self._calls) - 1)  # now, so that the pass frees its activations as it goes

    def _spread(self, index: int) -> bool:
        """From a call's dynamic arguments to its results. Tells whether any buffer became dynamic."""
        call = self._calls[index]
        call.dynamic = call.dynamic or any(buffer.dynamic for buffer in (*call.reads, *call.writes))
        if not call.dynamic:
            return False
        overwritten = [buffer for buffer in call.reads if buffer.last_write > index]
        reached = [buffer for buffer in (*call.writes, *overwritten) if not buffer.dynamic]
        for buffer in reached:
            buffer.dynamic, buffer.storage = True, buffer.storage if buffer.external else None
        return bool(reached)

    def finish(self, inputs: list[View], outputs: list[View]) -> Recording | None:
        while any(list(map(self._spread, range(len(self._calls))))):
            pass
        calls = [call for call in self._calls if call.dynamic]
        used = [*(buffer for call in calls for buffer in call.reads), *(view.buffer for view in outputs)]
        apart = len({view.buffer.identity.cdata for view in inputs}) == len(inputs)
        if not (self._faithful and apart and all(buffer.device == self._device for buffer in used)) or any(
            call.opaque for call in calls
        ):
            return None
        if {view.buffer for view in inputs} & {buffer for call in calls for buffer in call.writes}:
            return None  # a replay would write to its own copy
        read = (buffer for call in self._calls if not call.dynamic for buffer in call.reads)
        sources = [each.storage for each in dict.fromkeys(read) if each.external and not each.literal]
        return Recording(calls, inputs, outputs, [each for each in sources if each is not None], self._device)


def _address(result: Any) -> int | None:
    x = result[0] if isinstance(result, list | tuple) and result else result
    return x.untyped_storage()._cdata if isinstance(x, Tensor) else None


def _buffers_of(value: Any) -> list[Buffer]:
    return [x.buffer for x in leaves(value) if isinstance(x, View)]
