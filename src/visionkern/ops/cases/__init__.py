"""Each op's cases, which the first-use check, `doctor`, `bench`, the GPU check and the tests all read.

A module here is named as its ops' module in `reference/`. It is found without a list, and is imported only
when cases are first asked for.
"""

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from pkgutil import iter_modules
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from ..checks import FLOATS
from ..registry import names_on
from .axes import Axes

Samples = Iterator[tuple[Any, ...]]  # each holds the arguments of one call, in the order of the op's schema


class Draw:
    """Normal values from a seeded generator of its own, so the caller's random numbers are not disturbed."""

    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype, self._generator = dtype, torch.Generator().manual_seed(0)

    def __call__(self, *shape: int) -> Tensor:
        """In the dtype that is being checked."""
        return self.float32(*shape).to(self.dtype)

    def float32(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator, dtype=torch.float32, device="cpu")


def ints(*values: Any) -> Tensor:
    return torch.tensor(values, dtype=torch.int32, device="cpu")


@cache
def installed(module: str) -> Any:
    """A peer's module, or None."""
    if not find_spec(module.partition(".")[0]):
        return None
    try:
        with _disable_current_modes(), torch.device("cpu"):  # it may make tensors as it is imported
            return import_module(module)
    except Exception as error:  # as torchvision raises, beside a torch that it was not built for
        warnings.warn(f"{module} is no peer, since it cannot be imported: {error}", stacklevel=2)
        return None


Peers = dict[str, Callable[[], Any]]


@dataclass(frozen=True)
class Work:
    """A timed case with its inputs made. Ours and every peer give the same result."""

    ours: Callable[[], Tensor]
    peers: Peers  # by name. A row takes the fastest, and torch.compile is given the first
    flops: int  # of its GEMMs. Elementwise arithmetic is small beside its memory traffic, and is not counted
    bytes: int  # each input read once and each output written once
    # The inputs of ours and of the peers, where they require gradients.
    leaves: tuple[tuple[Tensor, ...], tuple[Tensor, ...]] = (), ()
    waits: bool = False  # a side waits for the GPU, so no CUDA graph can hold it


@dataclass(frozen=True)
class Timed:
    """A row of `visionkern bench`. `axes.py` says how `shape` gives the arguments of `build`."""

    build: Callable[..., Work]
    shape: str
    quick: bool = False  # part of the short table
    gpu_only: bool = False  # sized to fill a GPU
    must_compile: bool = False  # its peer is meant for torch.compile, and is timed only with it
    may_compile: bool = True
    op: str = ""  # by default the registered op's name
    aliases: tuple[str, ...] = ()  # what users may call it

    @property
    def name(self) -> str:
        return f"{self.op} {self.shape}"

    @property
    def axes(self) -> Axes:
        return Axes(self.build)

    def at(self, shape: str) -> "Timed":
        """The same case in another shape."""
        axes = self.axes
        try:
            return replace(self, shape=axes.write(axes.read(shape, axes.read(self.shape))))
        except ValueError as error:
            raise self.refusal(shape, error) from None

    def refusal(self, shape: str, reason: object) -> ValueError:
        return ValueError(
            f"{self.op} cannot take the shape {shape!r:.100}: {reason}. "
            f"Its shape is {self.axes}; for example {self.shape}"
        )

    def make(self, dtype: torch.dtype) -> Work:
        return self.build(dtype, **self.axes.read(self.shape))


# Takes a call's arguments by their names. Gives the shape of the op's first timed case that does the same
# work, or another case, or None if there is none.
Like = Callable[..., "str | Timed | None"]


@dataclass(frozen=True)
class Cost:
    """What one call adds to the roofline bound of a whole prediction."""

    flops: float = 0
    dtype: torch.dtype = torch.float32  # whose peak the FLOPs are set against
    bytes: int | None = None  # None counts every argument and result once
    part: str = "other kernels"  # the column of the profile


@dataclass(frozen=True)
class Cases:
    sampler: Callable[[Draw], Samples]
    dtypes: tuple[torch.dtype, ...]
    timed: tuple[Timed, ...]
    cost: Callable[..., Cost]
    like: Mapping[str, Like]  # by the name of the op that was called, with its namespace

    def samples(self, dtype: torch.dtype) -> Samples:
        """On the CPU, and the same at every call."""
        return self.sampler(Draw(dtype))


_REGISTERED: dict[str, Cases] = {}


def register(
    *timed: Timed,
    dtypes: Sequence[torch.dtype] = FLOATS,
    cost: Callable[..., Cost] = lambda **_: Cost(),
    like: Like | None = None,
    like_aten: Mapping[str, Like] | None = None,
) -> Callable[[Callable[[Draw], Samples]], Callable[[Draw], Samples]]:
    """Decorates a function that has an op's name, and yields small samples that reach each CUDA variant.

    Args:
        timed: the op's rows in `visionkern bench`.
        dtypes: those that its first argument can have.
        cost: takes a call's arguments by their names. The default is for a memory-bound op.
        like: finds the timed case of a call that a model made.
        like_aten: the same, for torch's ops that do this work.
    """

    def decorate(sampler: Callable[[Draw], Samples]) -> Callable[[Draw], Samples]:
        op = sampler.__name__
        if op in _REGISTERED:
            raise ValueError(f"{op} already has cases, in {_REGISTERED[op].sampler.__module__}")
        likes = {f"aten::{name}": each for name, each in (like_aten or {}).items()}
        likes |= {f"visionkern::{op}": like} if like else {}
        named = tuple(replace(each, op=each.op or op) for each in timed)
        _REGISTERED[op] = Cases(sampler, tuple(dtypes), named, cost, likes)
        return sampler

    return decorate


@cache
def all_cases() -> dict[str, Cases]:
    """By op, in the order of the modules' names, whichever was imported first."""
    for module in iter_modules(__path__):
        import_module(f".{module.name}", __name__)
    return dict(sorted(_REGISTERED.items(), key=lambda item: item[1].sampler.__module__))


def timed_cases(device: torch.device) -> list[Timed]:
    """On a GPU, those that fill it come first, and they alone make the short table."""
    every = [
        each for name in all_cases() if name in names_on(device.type) for each in all_cases()[name].timed
    ]
    small = [each for each in every if not each.gpu_only]
    if device.type == "cpu":
        return small
    return [each for each in every if each.gpu_only] + [replace(each, quick=False) for each in small]
