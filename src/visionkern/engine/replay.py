"""Repeats a step from its tape, which on a GPU becomes a CUDA graph."""

import threading
from collections.abc import Callable, Sequence
from typing import Generic

import torch
from torch import Tensor

from ..ops.tape import Outputs, Tape

_CAPTURING = threading.Lock()  # torch allows one capture at a time


class Replay(Generic[Outputs]):
    """Stands in for a function that makes the same calls each time, and reads only `inputs` and weights.

    One that does anything a tape cannot record, such as calling a hooked layer, is simply called.
    """

    def __init__(self, function: Callable[[], Outputs], inputs: Sequence[Tensor]) -> None:
        self._function, self._inputs = function, inputs
        self._tape: Tape[Outputs] | None = None
        self._play: Callable[[], None] | None = None

    def __call__(self) -> Outputs:
        if self._tape is None:
            self._tape = Tape(self._function, self._inputs)
        elif not self._tape.complete:
            return self._function()
        else:
            if self._play is None:
                first = self._inputs[0]
                self._play = capture(self._tape.play, first.device) if first.is_cuda else self._tape.play
            self._play()
        return self._tape.outputs


def capture(play: Callable[[], None], device: torch.device) -> Callable[[], None]:
    """A graph of launches that allocate nothing. Capturing does not run them."""
    graph = torch.cuda.CUDAGraph()
    # torch.cuda.graph would also synchronise and empty the allocator's cache.
    with _CAPTURING, torch.cuda.device(device), torch.cuda.stream(torch.cuda.Stream(device)):
        graph.capture_begin(capture_error_mode="thread_local")
        try:
            play()
        finally:
            graph.capture_end()
    return graph.replay
