"""The memory of replays. A buffer takes the place of one that is dead, which is then still in the cache."""

from collections import defaultdict
from weakref import WeakKeyDictionary

import torch

from ..ops.backend import on_gpu
from ..ops.memory import empty
from .capture import Pool
from .recorder import Buffer, Recording
from .replay import Replay, captured, planned

_ALIGNMENT = 256
_KEPT_BYTES = 256 << 20  # more is not kept for a recording that needs under a quarter of it


class Plan:
    """Where each buffer that a recording computes lies, among `nbytes`."""

    def __init__(self, recording: Recording) -> None:
        self.recording, self.nbytes = recording, 0
        self.offsets: dict[Buffer, int] = {}
        steps = [[view.buffer for view in recording.inputs]]
        steps += [[*call.reads, *call.writes] for call in recording.calls]
        steps.append([view.buffer for view in recording.outputs])
        last_use = {buffer: step for step, used in enumerate(steps) for buffer in used}
        free: list[tuple[int, int]] = []  # sizes and offsets, the latest first
        dying = defaultdict[int, list[tuple[int, int]]](list)
        for step, used in enumerate(steps):
            for buffer in used:
                if buffer.storage is None and buffer not in self.offsets:
                    dying[last_use[buffer]].append(block := self._take(free, buffer.nbytes))
                    self.offsets[buffer] = block[1]
            free[:0] = dying.pop(step, ())

    def _take(self, free: list[tuple[int, int]], nbytes: int) -> tuple[int, int]:
        if fitting := [block for block in free if block[0] >= nbytes]:
            free.remove(block := min(fitting, key=lambda block: block[0]))
            return block
        block = nbytes + -nbytes % _ALIGNMENT, self.nbytes
        self.nbytes += block[0]
        return block


class Scratch:
    """The memory of recordings that never run at the same time."""

    def __init__(self) -> None:
        self._memory: torch.Tensor | None = None
        self._pool = Pool()
        self._replays: WeakKeyDictionary[Plan, Replay] = WeakKeyDictionary()

    @property
    def nbytes(self) -> int:
        return 0 if self._memory is None else self._memory.nbytes

    def replay(self, plan: Plan) -> Replay:
        if on_gpu(plan.recording.device):
            if plan not in self._replays:
                self._replays[plan] = captured(plan.recording, self._pool)
            return self._replays[plan]
        if self._memory is None or not plan.nbytes <= self.nbytes <= max(_KEPT_BYTES, 4 * plan.nbytes):
            self._replays.clear()
            self._memory = None  # it goes before the next comes
            self._memory = empty((plan.nbytes,), torch.uint8, plan.recording.device, lasting=True)
        if plan not in self._replays:
            self._replays[plan] = planned(plan.recording, plan.offsets, self._memory.untyped_storage())
        return self._replays[plan]
