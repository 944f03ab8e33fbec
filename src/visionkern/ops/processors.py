"""Hands an op to a compiled kernel, on the CPU or a GPU."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.utils.dlpack import to_dlpack

from .. import _C


class Cpu:
    kind, device = "cpu", torch.device("cpu")

    @property
    def name(self) -> str:
        return _C.instruction_set()

    def bind(self, op: str, results: Sequence[Tensor], args: Sequence[Any]) -> Callable[[], object]:
        """A call that runs a kernel on `args`, whose tensors are capsules."""
        return partial(getattr(_C, op), torch.get_num_threads(), *map(to_dlpack, results), *args)


class Gpu:
    """A CUDA device and the module of its kernels; or the CPU device and the emulator's module."""

    kind = "cuda"

    def __init__(self, kernels: ModuleType, device: torch.device) -> None:
        self.kernels, self.device = kernels, device
        self._index, self._real = device.index or 0, device.type == "cuda"
        with self._selected():
            self.name, self.target = kernels.describe(self._index)
        self.verdicts: dict[tuple[str, torch.dtype], bool] = {}  # of each op's first check

    def bind(self, op: str, results: Sequence[Tensor], args: Sequence[Any]) -> Callable[[], object]:
        """As `Cpu.bind`. Each run goes to the stream that is current then, and only the first allocates."""
        kernel, passed, workspace = getattr(self.kernels, op), [*map(to_dlpack, results), *args], None

        def call() -> None:
            nonlocal workspace
            with self._selected():
                stream = torch.cuda.current_stream(self._index).cuda_stream if self._real else 0
                if missing := kernel(self._index, stream, workspace, *passed):
                    workspace = to_dlpack(torch.empty(missing, dtype=torch.int32, device=self.device))
                    kernel(self._index, stream, workspace, *passed)

        return call

    def is_capturing(self) -> bool:
        with self._selected():
            return self._real and torch.cuda.is_current_stream_capturing()

    def _selected(self) -> torch.cuda.device | nullcontext[None]:
        return torch.cuda.device(self._index) if self._real else nullcontext()
