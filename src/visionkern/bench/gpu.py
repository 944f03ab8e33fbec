"""A GPU's clock: without Python's overhead, and with the inputs out of the L2 cache."""

from collections.abc import Callable, Mapping
from functools import partial

import torch


def graph_clocks(calls: Mapping[str, Callable[[], object]]) -> dict[str, Callable[[], float]]:
    """For each call, one that replays it on the current device as a CUDA graph, and gives the seconds."""
    # Reading this empties the cache of all else, and outlasts the host's launch of the graph.
    other_data = torch.zeros(1 << 27, device="cuda")
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)

    def replay(graph: torch.cuda.CUDAGraph) -> float:
        other_data.sum()
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        return max(start.elapsed_time(end) / 1e3, 1e-9)

    return {name: partial(replay, _captured(call)) for name, call in calls.items()}


def _captured(call: Callable[[], object]) -> torch.cuda.CUDAGraph:
    call()  # checks, compiles and tunes what a capture could not
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=torch.cuda.Stream()):
        call()
    graph.replay()
    return graph
