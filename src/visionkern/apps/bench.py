"""Time each kernel beside PyTorch and its roofline bound on this machine."""

import argparse
import json
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from itertools import product

from ..bench.measure import DTYPES, Machine, Timing, measure_machine, time_case
from ..data.errors import first_line
from ..models.load import read_device
from ..ops import backend
from ..ops.cases import Timed, timed_cases
from .report import report

_ROW = "{:<26} {:<19} {:<8} {:>8} {:>9} {:>7} {:>9}  {}"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("ops", nargs="*", metavar="OP", help="only the ops whose names hold one of these")
    parser.add_argument("--device", help="default: cuda where there is one, and otherwise cpu")
    parser.add_argument(
        "--dtype", choices=DTYPES, action="append", help="default: float32 (float16 on a GPU) and bfloat16"
    )
    parser.add_argument("--quick", action="store_true", help="one case of each attention op, in one dtype")
    parser.add_argument(
        "--compiled", action="store_true", help="take torch.compile as the peer where it is faster"
    )
    parser.add_argument(
        "--seconds", type=float, default=0.5, help="spent on each side of a case (default: 0.5)"
    )
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--json", action="store_true", help="print the machine and the timings as JSON")
    form.add_argument("--jsonl", action="store_true", help="print each as a line of JSON, once it is known")


def main(args: argparse.Namespace) -> int:
    device = read_device(args.device)
    cases = [case for case in timed_cases(device) if case.quick or not args.quick]
    cases = [case for case in cases if args.compiled or not case.must_compile]
    for part in args.ops:
        if not any(part in case.op for case in cases):
            raise ValueError(
                f"no op is named {part!r}; there are {', '.join(dict.fromkeys(c.op for c in cases))}"
            )
    if not 0 < args.seconds <= 3600:
        raise ValueError(f"--seconds must be above 0 and at most 3600, not {args.seconds}")
    backend.strict = True  # a fallback would be timed as the kernel
    try:
        backend.processor_for(device)
    except RuntimeError as error:
        raise ValueError(f"{error}; --device cpu always works") from None
    usual = ["float32" if device.type == "cpu" else "float16", "bfloat16"]
    dtypes = args.dtype or (usual[:1] if args.quick else usual)
    machine = measure_machine(device, list(dict.fromkeys([*usual, *dtypes])))
    chosen = [case for case in cases if not args.ops or any(part in case.op for part in args.ops)]
    timings, done = _timings(chosen, dtypes, machine, args), []
    if not args.json:
        print(json.dumps(asdict(machine)) if args.jsonl else _heading(machine), flush=True)
    try:
        for timing in timings:
            done.append(asdict(timing))
            if not args.json:
                print(json.dumps(done[-1]) if args.jsonl else _row(timing), flush=True)
    finally:  # an interrupt does not lose the cases before it
        if args.json:
            print(json.dumps({"machine": asdict(machine), "timings": done}, indent=2))
    return int(len(done) < len(chosen) * len(dtypes))


def _timings(
    cases: Sequence[Timed], dtypes: Sequence[str], machine: Machine, args: argparse.Namespace
) -> Iterator[Timing]:
    """A case that fails, as one too large for the device does, is reported and left out."""
    for case, dtype in product(cases, dtypes):
        try:
            yield time_case(case, dtype, machine, compiled=args.compiled, seconds=args.seconds)
        except RuntimeError as error:
            report(f"{case.name} FAILED in {dtype}: {first_line(error)}")


def _heading(machine: Machine) -> str:
    rates = ", ".join(f"{rate:.0f} GFLOP/s in {dtype}" for dtype, rate in machine.gflops.items())
    build = (
        f"{machine.backend} kernels, {machine.threads} threads"
        if machine.device == "cpu"
        else machine.backend
    )
    columns = _ROW.format("op", "shape", "dtype", "ours ms", "peer ms", "ratio", "% of peak", "peer")
    return f"{build}, torch {machine.torch}\npeak: {rates}, {machine.gb_per_s:.0f} GB/s\n\n{columns}"


def _row(t: Timing) -> str:
    figures = f"{t.ours_ms:.3f}", f"{t.peer_ms:.3f}", f"{t.ratio:.2f}x", f"{t.ceiling_share:.0%}"
    return _ROW.format(t.op, t.shape, t.dtype, *figures, t.peer)
