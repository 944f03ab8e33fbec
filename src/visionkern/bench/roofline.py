"""Draws a run under the machine's peak rates."""

import io
from typing import Any

from ..extras import needs_extra
from .machine import Machine
from .measure import Timing
from .saved import Run

SUFFIXES = ".png", ".svg", ".pdf"
_COLOURS = {"float32": "#2563eb", "bfloat16": "#d97706", "float16": "#059669"}
_MOST_LISTED, _KEY_POINTS = 90, 380  # the key's rows, and their font sizes in all


def new_figure() -> Any:
    with needs_extra("plot", "a roofline"):
        from matplotlib.figure import Figure  # without pyplot, it needs no display
    return Figure(figsize=(13, 8), layout="constrained")


def drawn(run: Run, suffix: str) -> bytes:
    """An op with no GEMM has no FLOPs to count, so those are drawn under the bandwidth alone."""
    rows, machine, figure = [row for row in run.timings if row.bytes > 0], run.machine, new_figure()
    if not rows:
        raise ValueError("no timing has the FLOPs and bytes that a roofline needs")
    names = list(dict.fromkeys(f"{row.op} {row.shape}" for row in rows))
    groups = [group for bound in (True, False) if (group := [x for x in rows if (x.flops > 0) == bound])]
    plots, key = figure.subfigures(1, 2, width_ratios=(3, 2))
    for axes, group in zip(plots.subplots(len(groups), squeeze=False)[:, 0], groups, strict=True):
        _panel(axes, group, names, machine)
    listed = [f"{number:>2} {name}" for number, name in enumerate(names[:_MOST_LISTED], 1)]
    listed += ["   and so on, in the table's order"] * (len(names) > _MOST_LISTED)
    size = min(10, _KEY_POINTS / len(listed))
    key.text(0.02, 0.98, "\n".join(listed), va="top", family="monospace", size=size, parse_math=False)
    where = f"{machine.processor}, {machine.threads} threads, " if machine.device == "cpu" else ""
    figure.suptitle(f"{where}{machine.backend}. Filled: visionkern. Hollow: the fastest peer")
    figure.savefig(file := io.BytesIO(), format=suffix[1:].lower(), dpi=120)
    return file.getvalue()


def _panel(axes: Any, rows: list[Timing], names: list[str], machine: Machine) -> None:
    computes = rows[0].flops > 0
    places = [row.flops / row.bytes if computes else row.bytes / 1e6 for row in rows]
    for row, x in zip(rows, places, strict=True):
        ours, peer = ((row.flops or row.bytes) / ms / 1e6 for ms in (row.ours_ms, row.peer_ms))
        colour, number = _COLOURS[row.dtype], names.index(f"{row.op} {row.shape}") + 1
        axes.plot(
            [x, x], [peer, ours], "o-", color=colour, markerfacecolor="white", linewidth=0.6, markersize=5
        )
        axes.plot(x, ours, "o", color=colour)
        axes.annotate(str(number), (x, ours), xytext=(5, 2), textcoords="offset points", size=8)
    low, high = min(places) / 2, max(places) * 2
    for dtype in dict.fromkeys(row.dtype for row in rows):
        if computes and (peak := machine.gflops.get(dtype)):
            ridge = peak / machine.gb_per_s
            xs = min(low, ridge / 2), ridge, max(high, ridge * 2)
            roof = [min(peak, x * machine.gb_per_s) for x in xs]
            axes.plot(xs, roof, color=_COLOURS[dtype], label=f"{dtype}: {peak:.0f} GFLOP/s")
        else:
            axes.plot([], "o", color=_COLOURS[dtype], label=dtype)
    memory = f"memory: {machine.gb_per_s:.0f} GB/s"
    if computes:
        axes.set(xlabel="arithmetic intensity, FLOPs a byte", ylabel="GFLOP/s")
    else:
        axes.plot([low, high], [machine.gb_per_s] * 2, color="#555")
        axes.set(xlabel="MB read and written, by ops with no GEMM", ylabel="GB/s")
    axes.set(xscale="log", yscale="log")
    axes.grid(alpha=0.25, which="both")
    axes.legend(title=memory, fontsize=9)
