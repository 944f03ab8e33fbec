"""Repeats a step from its tape, which on a GPU becomes a CUDA graph."""

from collections.abc import Callable, Sequence
from typing import Generic

import torch
from torch import Tensor

from ..ops import backend
from ..ops.processors import Gpu
from ..ops.tape import Outputs, Tape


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
            self._play = self._play or _captured(self._tape.play, self._inputs[0].device)
            self._play()
        return self._tape.outputs


def _captured(play: Callable[[], None], device: torch.device) -> Callable[[], None]:
    if isinstance(processor := backend.processor_for(device), Gpu):
        try:
            return processor.capture(play)
        except RuntimeError as error:  # as when another thread waits for the whole device meanwhile
            backend.fall_back(
                f"a step could not be captured as a CUDA graph: {error}", "Launching each kernel"
            )
    return play
