"""Captures CUDA graphs, and leaves torch's allocator, generator and cuBLAS as it found them."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

import torch

from ..guard import finishing
from .modes import in_inference_mode

T = TypeVar("T")

_LEAST_FREE = 0.25  # of a card. A capture cannot use the blocks that torch has cached, nor free them


class Pool:
    """The memory of CUDA graphs that never run at the same time. It lasts as long as its first graph."""

    _first: torch.cuda.CUDAGraph | None = None

    def capture(self, play: Callable[[], T], device: torch.device) -> tuple[torch.cuda.CUDAGraph, T]:
        """On the current stream."""
        free, whole = torch.cuda.mem_get_info(device)
        if free < _LEAST_FREE * whole:
            torch.cuda.empty_cache()
        handle = torch.cuda.graph_pool_handle() if self._first is None else self._first.pool()
        try:
            graph, outputs = _capture(play, handle)
        except RuntimeError:
            self._first = None
            _mend(handle, device)
            raise
        self._first = self._first or graph
        return graph, outputs


def _capture(play: Callable[[], T], handle: Any) -> tuple[torch.cuda.CUDAGraph, T]:
    graph = torch.cuda.CUDAGraph()

    def begin_and_play() -> T:
        # cuBLAS's workspace must lie in the pool: torch frees any other when some graph is destroyed.
        torch._C._cuda_clearCublasWorkspaces()
        # The generator's state would become an inference tensor, which the user's captures cannot update.
        in_inference_mode(partial(graph.capture_begin, handle, capture_error_mode="thread_local"), False)
        return play()

    def end() -> None:
        if torch.cuda.is_current_stream_capturing():
            finishing(graph.capture_end, torch._C._cuda_clearCublasWorkspaces)

    return graph, finishing(begin_and_play, end)


def _mend(handle: Any, device: torch.device) -> None:
    """After a failed capture, torch up to 2.11 still allocates to its pool, and refuses random numbers."""
    stop = getattr(torch._C, "_cuda_endAllocateToPool", None)
    with suppress(RuntimeError):
        (stop or torch._C._cuda_endAllocateCurrentStreamToPool)(device.index, handle)  # type: ignore[attr-defined]
    with suppress(RuntimeError):
        _capture(partial(torch.zeros, 1, device=device), None)
