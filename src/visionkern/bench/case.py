"""What a benchmark is made of."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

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
    # The inputs of ours and of the peer, where they require gradients.
    leaves: tuple[tuple[Tensor, ...], tuple[Tensor, ...]] = (), ()


def with_backward(make: Callable[[torch.dtype], Work], products: float) -> Callable[[torch.dtype], Work]:
    """Both passes. The second takes `products` times the arithmetic of the first."""

    def trained(dtype: torch.dtype) -> Work:
        work = make(dtype)
        with torch.no_grad():
            grad = torch.randn_like(work.ours())

        def both(forward: Call, leaves: tuple[Tensor, ...]) -> Tensor:
            with torch.enable_grad():
                return torch.autograd.grad(forward(), leaves, grad)[0]

        calls = (partial(both, *pair) for pair in zip((work.ours, work.peer), work.leaves, strict=True))
        # The backward pass reads four tensors and writes three.
        return Work(next(calls), next(calls), int(work.flops * (1 + products)), work.bytes * 11 // 4)

    return trained


@dataclass(frozen=True)
class Case:
    op: str
    shape: str
    peer: str
    make: Callable[[torch.dtype], Work]
    quick: bool = False  # part of the short table
    must_compile: bool = False  # its peer is meant for torch.compile, and is timed only with it
    may_compile: bool = True

    @property
    def name(self) -> str:
        return f"{self.op} {self.shape}"
