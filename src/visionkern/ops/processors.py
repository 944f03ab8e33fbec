"""Hands an op to a compiled kernel, on the CPU or a GPU."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.utils.dlpack import from_dlpack, to_dlpack

from .. import _C

_RECYCLED_BYTES, _HUGE_BYTES = 512 << 10, 4 << 20


def recycled(fresh: Tensor) -> Tensor:
    """In place of a dense tensor that has not been written yet, one over memory that has been."""
    large = fresh.is_cpu and fresh.nbytes >= _RECYCLED_BYTES
    return from_dlpack(_C.recycled_like(to_dlpack(fresh))) if large else fresh


def prefer_huge_pages(fresh: Tensor) -> None:
    """For a contiguous tensor that has not been written yet."""
    if fresh.nbytes >= _HUGE_BYTES and fresh.is_cpu:
        _C.prefer_huge_pages(to_dlpack(fresh))


def discard(spent: Tensor) -> None:
    """Hands the memory under a contiguous CPU tensor back to the system, until it is written again."""
    if spent.is_cpu:
        _C.discard(to_dlpack(spent))


class Cpu:
    device = torch.device("cpu")

    @property
    def name(self) -> str:
        return _C.instruction_set()

    def launch(self, op: str, results: Sequence[Tensor], args: Sequence[Any]) -> Callable[[], object]:
        """Runs a kernel on `args`, whose tensors are capsules, and returns a call that runs it again."""
        call = partial(getattr(_C, op), torch.get_num_threads(), *map(to_dlpack, results), *args)
        call()
        return call


class Gpu:
    """A CUDA device and the module of its kernels; or the CPU device and the emulator's module."""

    def __init__(self, kernels: ModuleType, device: torch.device) -> None:
        self.kernels, self.device = kernels, device
        self._index, self._real = device.index or 0, device.type == "cuda"
        with self._selected():
            self.name, self.target = kernels.describe(self._index)
        self.verdicts: dict[tuple[str, torch.dtype], bool] = {}  # of each op's first check

    def launch(self, op: str, results: Sequence[Tensor], args: Sequence[Any]) -> Callable[[], object]:
        """As `Cpu.launch`. Each run goes to the stream that is current then, and only the first allocates."""
        kernel, passed, workspace = getattr(self.kernels, op), [*map(to_dlpack, results), *args], None

        def call() -> int:
            with self._selected():
                stream = torch.cuda.current_stream(self._index).cuda_stream if self._real else 0
                return kernel(self._index, stream, workspace, *passed)

        if missing := call():
            workspace = to_dlpack(torch.empty(missing, dtype=torch.int32, device=self.device))
            call()
        return call

    def capture(self, play: Callable[[], None]) -> Callable[[], None]:
        """A CUDA graph of launches that allocate nothing. Capturing does not run them."""
        if not self._real:
            return play

        def record(stream: int) -> None:
            with torch.cuda.stream(torch.cuda.ExternalStream(stream, self._index)):
                play()

        def replay() -> None:
            with self._selected():
                graph.launch(torch.cuda.current_stream(self._index).cuda_stream)

        with self._selected():
            graph = self.kernels.Graph(self._index, record)
        return replay

    def is_capturing(self) -> bool:
        with self._selected():
            return self._real and torch.cuda.is_current_stream_capturing()

    def _selected(self) -> torch.cuda.device | nullcontext[None]:
        return torch.cuda.device(self._index) if self._real else nullcontext()
