"""What `visionkern bench` prints."""

from collections.abc import Iterable, Iterator, Sequence

from ..bench.calls import Called
from ..bench.compare import Change
from ..bench.machine import Machine
from ..bench.measure import Timing
from ..ops.cases import Timed

_MOST_UNTIMED = 8


class Table:
    """Its columns fit the rows that are to come, so that each can be printed once it is timed."""

    def __init__(self, rows: Sequence[Timed | Timing], of_model: bool) -> None:
        op = max([2, *(len(row.op) for row in rows)])
        shape = max([5, *(len(row.shape) for row in rows)])
        self._name, self._of_model = f"{{:<{op}}}  {{:<{shape}}}  {{:<8}} ", of_model

    def heading(self, machine: Machine) -> str:
        rates = ", ".join(f"{rate:.0f} GFLOP/s in {dtype}" for dtype, rate in machine.gflops.items())
        build = machine.backend
        if machine.device == "cpu":
            build = f"{machine.processor or machine.architecture}, {build} kernels, {machine.threads} threads"
        titles = "calls", "share", "ours ms", "spread", "peer ms", "spread", "ratio", "% of peak", "peer"
        columns = self._name.format("op", "shape", "dtype") + self._figures(*titles)
        return f"{build}, torch {machine.torch}\npeak: {rates}, {machine.gb_per_s:.0f} GB/s\n\n{columns}"

    def row(self, t: Timing) -> str:
        times = f"{t.ours_ms:.3f}", f"{t.spread:.0%}", f"{t.peer_ms:.3f}", f"{t.peer_spread:.0%}"
        rest = f"{t.ratio:.2f}x", f"{t.ceiling_share:.0%}", t.peer
        return self._name.format(*t.key) + self._figures(str(t.calls), f"{t.share or 0:.1%}", *times, *rest)

    def changes(self, changes: Sequence[Change]) -> Iterator[str]:
        form = self._name + "{:>9} {:>9} {:>7} {:>7} {:>7}  {}"
        yield form.format("op", "shape", "dtype", "old ms", "new ms", "change", "peer's", "limit", "verdict")
        for x in changes:
            ratios = f"{x.new.ours_ms / x.old.ours_ms - 1:+.0%}", f"{x.drift - 1:+.0%}", f"{x.limit - 1:.0%}"
            yield form.format(*x.new.key, f"{x.old.ours_ms:.3f}", f"{x.new.ours_ms:.3f}", *ratios, x.verdict)

    def _figures(self, calls: str, share: str, *cells: str) -> str:
        model = f"{calls:>6} {share:>6} " if self._of_model else ""
        return model + "{:>8} {:>6} {:>9} {:>6} {:>7} {:>9}  {}".format(*cells)


def untimed(calls: Sequence[Called]) -> str:
    named = [f"{x.op} {x.share:.1%} in {x.calls}" for x in calls[:_MOST_UNTIMED]]
    total = sum(x.share for x in calls)
    return f"\n{total:.1%} of the time is in calls that have no timed case, most of all: {', '.join(named)}"


def shapes(cases: Iterable[Timed]) -> str:
    return "\n".join(f"{x.op:<27} {x.axes}\n{'':<27} for example {x.shape}" for x in cases)
