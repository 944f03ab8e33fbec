"""Timing on a GPU: without Python's overhead, and with the inputs out of the L2 cache."""

import statistics
from collections.abc import Callable, Sequence
from functools import partial

import torch


def median_times(calls: Sequence[Callable[[], object]], seconds: float) -> list[float]:
    """Each call's median seconds on the current device, as a CUDA graph. The calls take turns."""
    graphs = [_captured(call) for call in calls]
    # Reading this empties the cache of all else, and outlasts the host's launch of the graph.
    other_data = torch.zeros(1 << 27, device="cuda")
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    times: list[list[float]] = [[] for _ in calls]
    spent = 0.0
    while spent < seconds * len(calls) and len(times[0]) < 1000:
        for graph, samples in zip(graphs, times, strict=True):
            other_data.sum()
            start.record()
            graph.replay()
            end.record()
            end.synchronize()
            samples.append(start.elapsed_time(end) / 1e3)
            spent += samples[-1]
    return [statistics.median(samples) for samples in times]


def gemm_rate(dtype: torch.dtype, side: int = 8192) -> float:
    """The GFLOP/s of a large GEMM in cuBLAS."""
    a, b = torch.randn(2, side, side, dtype=dtype, device="cuda")
    return 2 * side**3 / median_times([partial(torch.mm, a, b.T)], 0.1)[0] / 1e9


def memory_rate() -> float:
    """The GB/s of a long read or a long copy, whichever is faster."""
    data = torch.ones(2, 1 << 27, device="cuda")
    return data.nbytes / min(median_times([data.sum, partial(data[0].copy_, data[1])], 0.05)) / 1e9


def _captured(call: Callable[[], object]) -> torch.cuda.CUDAGraph:
    call()  # checks, compiles and tunes what a capture could not
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=torch.cuda.Stream()):
        call()
    graph.replay()
    return graph
