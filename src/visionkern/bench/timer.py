"""The one timer. Calls take turns, so that a noisy spell falls on them all."""

import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch

from . import gpu

Call = Callable[[], object]

MAX_SECONDS = 3600
_MOST_REPEATS = 10_000  # of a turn
_FEWEST_ROUNDS = 5


@dataclass(frozen=True)
class Times:
    """The times of one callable.

    Attributes:
        turns: the milliseconds of each timed call, by turn.
    """

    turns: tuple[tuple[float, ...], ...]

    @property
    def turns_ms(self) -> list[float]:
        """Each turn's median."""
        return [statistics.median(turn) for turn in self.turns]

    @property
    def ms(self) -> float:
        """The median of the turns' medians."""
        return statistics.median(self.turns_ms)

    @property
    def quartiles_ms(self) -> tuple[float, float]:
        """Half of the calls lie between these. Every turn weighs the same."""
        ranks = np.linspace(0, 1, 41)
        low, high = np.quantile([np.quantile(turn, ranks) for turn in self.turns], [0.25, 0.75])
        return float(low), float(high)

    @property
    def spread(self) -> float:
        """The interquartile range over the median."""
        low, high = self.quartiles_ms
        return (high - low) / self.ms

    def speedup_over(self, other: "Times") -> float:
        """The median of the rounds' ratios. Both must come from one `time_calls`."""
        return statistics.median(b / a for a, b in zip(self.turns_ms, other.turns_ms, strict=True))

    def __repr__(self) -> str:
        return f"{self.ms:.4g} ms, spread {self.spread:.0%}, of {sum(map(len, self.turns))} calls"


def time_calls(
    calls: Mapping[str, Call],
    *,
    seconds: float = 0.5,
    rounds: int = 10,
    repeats: int | None = None,
    warm_up: int = 1,
    rest: float = 0,
    cuda_graph: bool = False,
) -> dict[str, Times]:
    """Times callables of no arguments, on a CPU or the current GPU. In each round, each has a turn.

    A call's time lasts until the GPU has finished its work. Gradients are left as they are set.

    Args:
        calls: by name.
        seconds: about how long each is timed for in all, up to 3600. A turn has at least one call.
        rounds: how many turns each has. Calls that are too slow for `seconds` stop after five.
        repeats: the calls of a turn, in place of `seconds`.
        warm_up: the calls of each before the first round, which are not timed.
        rest: seconds before each turn, in which another library's idle threads stop spinning.
        cuda_graph: capture each call, and time its replays between events with a flushed L2 cache. That
            leaves out Python and the launches. The call must not wait for the GPU.
    """
    if not isinstance(calls, Mapping) or not calls or not all(map(callable, calls.values())):
        raise TypeError("calls must map names to callables, such as {'ours': lambda: model(x)}")
    expect_seconds(seconds)
    if rounds < 1 or (repeats is not None and repeats < 1) or min(warm_up, rest) < 0:
        raise ValueError("rounds and repeats must be at least 1, and warm_up and rest at least 0")
    if cuda_graph and not torch.cuda.is_available():
        raise ValueError("cuda_graph needs a GPU, and torch finds none")
    for call in calls.values():
        for _ in range(warm_up):
            call()
    clocks = gpu.graph_clocks(calls) if cuda_graph else {k: partial(elapsed, x) for k, x in calls.items()}
    turns: dict[str, list[tuple[float, ...]]] = {name: [] for name in calls}
    deadline = time.perf_counter() + 2 * (seconds + rest * rounds) * len(calls)
    for done in range(rounds):
        if not repeats and done >= _FEWEST_ROUNDS and time.perf_counter() > deadline:
            break
        for name, clock in clocks.items():
            time.sleep(rest)
            taken = [clock() for _ in range(repeats)] if repeats else _turn(clock, seconds / rounds)
            turns[name].append(tuple(1e3 * each for each in taken))
    return {name: Times(tuple(each)) for name, each in turns.items()}


def time_call(call: Call, **options: Any) -> Times:
    """Times one callable. It takes the options of `time_calls`."""
    if not callable(call):
        raise TypeError(f"call must be a callable, such as lambda: model(x), not {type(call).__name__}")
    return time_calls({"": call}, **options)[""]


def elapsed(call: Call) -> float:
    """The seconds of one call, with the work that it leaves to a GPU and without what was left before."""
    _wait()
    start = time.perf_counter()
    call()
    _wait()
    return max(time.perf_counter() - start, 1e-9)  # a coarse clock may not have moved


def expect_seconds(seconds: float) -> None:
    if not 0 < seconds <= MAX_SECONDS:
        raise ValueError(f"seconds must be above 0 and at most {MAX_SECONDS}, not {seconds}")


def _turn(clock: Callable[[], float], seconds: float) -> list[float]:
    """The first call warms the caches after the other calls, and counts only if it fills the turn."""
    taken, deadline = list[float](), time.perf_counter() + seconds
    while not taken or (time.perf_counter() < deadline and len(taken) <= _MOST_REPEATS):
        taken.append(clock())
    return taken[1:] or taken


def _wait() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
