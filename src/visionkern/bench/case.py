"""What a benchmark is made of."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

Call = Callable[[], Tensor]


@dataclass(frozen=True)
class Work:
    """One case with its inputs made. Ours and the peer give the same result."""

    ours: Call
    peer: Call
    flops: int
    bytes: int  # each input read once and each output written once


@dataclass(frozen=True)
class Case:
    op: str
    shape: str
    peer: str
    make: Callable[[torch.dtype], Work]
    quick: bool = False  # part of the short table
    must_compile: bool = False  # its peer is meant for torch.compile, and is timed only with it

    @property
    def name(self) -> str:
        return f"{self.op} {self.shape}"
