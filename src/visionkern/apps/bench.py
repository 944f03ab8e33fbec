"""Time each kernel beside its fastest peer and its roofline bound, at its usual shapes or at yours."""

import argparse
import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path

from ..bench import roofline
from ..bench.choose import among, cases_by_op
from ..bench.compare import TOLERANCE, compare, differences, unmatched
from ..bench.machine import DTYPES, Machine, measure_machine
from ..bench.measure import Timing, time_case, usable_device
from ..bench.saved import Run, read_run
from ..bench.timer import expect_seconds
from ..data import output
from ..data.errors import first_line
from ..nn.quantized import QUANTIZE
from . import bench_tables as tables
from .bench_rows import OF_A_MODEL, Row, choose_rows, usual_dtypes
from .options import add_overwrite, add_request, add_source, given, image_size, model_help, refuse
from .report import report

_RETRIES = 2  # of a row that seems slower
_BLURRED = 1.5  # a limit that is this far above the tolerance is worth a warning


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("ops", nargs="*", metavar="OP", help="only the ops whose names hold one of these")
    rows = parser.add_mutually_exclusive_group().add_argument
    rows("--list", action="store_true", help="show each op's axes and options, and time nothing")
    rows("--shape", action="append", help="your own, as 56x56x3x32,window=7; repeat it for several")
    rows("--model", metavar="M", help=f"time the shapes that it calls: {model_help()}")
    rows("--quick", action="store_true", help="one case of each attention op, in one dtype")
    rows("--load", type=_path, metavar="FILE", help="take the timings of an earlier --out, and time nothing")
    add("--device", help="default: cuda where there is one, and otherwise cpu")
    add("--dtype", choices=DTYPES, action="append", help="default: float32 (float16 on a GPU) and bfloat16")
    add("--compiled", action="store_true", help="take torch.compile as the peer where it is faster")
    add("--seconds", type=float, default=0.5, help="spent on each side of a case (default: 0.5)")
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--json", action="store_true", help="print the machine and the timings as JSON")
    form.add_argument("--jsonl", action="store_true", help="print each as a line of JSON, once it is known")
    add("--out", type=_path, metavar="FILE.json", help="save the machine and the timings")
    add("--roofline", type=_path, metavar="FILE.png", help="draw them, as .png, .svg or .pdf")
    add_overwrite(parser, "the files of --out and --roofline")
    add("--compare", type=_path, metavar="OLD.json", help="exit with 1 if a row is slower beyond the noise")
    add("--tolerance", type=float, help=f"the slowdown that --compare allows (default: {TOLERANCE})")
    model = parser.add_argument_group("of --model")
    model.add_argument("--image", help="default: 640x480 pixels of noise")
    add_request(model)
    model.add_argument("--image-size", type=image_size, metavar="WxH", help="what the model sees")
    model.add_argument("--max-new-tokens", type=int, metavar="N", help="the most tokens generated")
    model.add_argument("--quantize", choices=QUANTIZE)
    add_source(model)


def main(args: argparse.Namespace) -> int:
    if args.list:
        print(tables.shapes(among(list(cases_by_op().values()), args.ops)))
        return 0
    _check(args)
    old, rows = read_run(args.compare) if args.compare else None, list[Row]()
    if args.load:
        run = read_run(args.load)
        timings: Iterator[Timing] = iter(run.timings)
        table = tables.Table(run.timings, any(timing.calls for timing in run.timings))
    else:
        device = usable_device(args.device)
        rows, untimed = choose_rows(args, device, old)
        if old and not {row.key for row in rows} & {timing.key for timing in old.timings}:
            raise ValueError(_nothing_shared(args.compare, old))
        dtypes = list(dict.fromkeys([*usual_dtypes(device), *(row.dtype for row in rows)]))
        run = Run(measure_machine(device, dtypes), [], untimed)
        timings = _timings(rows, run.machine, args)
        table = tables.Table([row.case for row in rows], any(row.calls for row in rows))
    run = _printed(run, timings, table, args)
    _save(run, args)
    slower = old is not None and _has_regressed(old, run, rows, table, args)
    return int(slower or len(run.timings) < len(rows))


def _check(args: argparse.Namespace) -> None:
    """What would otherwise fail only after the timing."""
    expect_seconds(args.seconds)
    if not args.compare:
        refuse(given(args, "tolerance"), "needs --compare")
    if not 0 <= (args.tolerance or 0) < 10:
        raise ValueError(f"--tolerance is a fraction below 10, such as 0.1 for 10%, not {args.tolerance:g}")
    if args.load:
        refuse(given(args, "device", "dtype", *OF_A_MODEL), "does not go with --load, which times nothing")
        if args.ops:
            raise ValueError("--load takes every row of its file; name no op")
    if args.out and args.out.suffix.lower() != ".json":
        raise ValueError(f"--out must end in .json, but is {args.out}; --roofline draws a picture")
    if args.roofline:
        if args.roofline.suffix.lower() not in roofline.SUFFIXES:
            raise ValueError(f"--roofline must end in {', '.join(roofline.SUFFIXES)}, but is {args.roofline}")
        roofline.new_figure()
    outputs = list(given(args, "out", "roofline").values())
    output.expect_apart(outputs, given(args, "compare", "load", "image").values())
    output.expect_free(outputs, args.overwrite)
    for path in outputs:
        with output.locked(path.parent, path.name):  # shows that the folder can be written
            pass


def _timings(rows: Sequence[Row], machine: Machine, args: argparse.Namespace) -> Iterator[Timing]:
    """A case that fails, as one too large for the device does, is reported and left out."""
    for case, dtype, calls, share in rows:
        try:
            timing = time_case(case, dtype, machine, compiled=args.compiled, seconds=args.seconds)
        except (RuntimeError, ValueError) as error:
            report(f"{case.name} FAILED in {dtype}: {first_line(error)}")
        else:
            yield replace(timing, calls=calls, share=share)


def _printed(run: Run, timings: Iterator[Timing], table: tables.Table, args: argparse.Namespace) -> Run:
    run = replace(run, timings=[])
    if not args.json:
        print(json.dumps(asdict(run.machine)) if args.jsonl else table.heading(run.machine), flush=True)
    try:
        for timing in timings:
            run.timings.append(timing)
            if not args.json:
                print(json.dumps(asdict(timing)) if args.jsonl else table.row(timing), flush=True)
    finally:  # an interrupt does not lose the cases before it
        if args.json:
            print(run.to_json())
    if run.untimed and not (args.json or args.jsonl):
        print(tables.untimed(run.untimed))
    return run


def _save(run: Run, args: argparse.Namespace) -> None:
    for path in given(args, "out", "roofline").values() if run.timings else ():
        content = f"{run.to_json()}\n".encode() if path == args.out else roofline.drawn(run, path.suffix)
        output.make_folder(path.parent)
        report(f"wrote {output.write_file(content, iter([path]), args.overwrite)}")


def _has_regressed(
    old: Run, run: Run, rows: Sequence[Row], table: tables.Table, args: argparse.Namespace
) -> bool:
    """A row that seems slower is timed again, later and on new memory, and must be slower each time."""
    tolerance = TOLERANCE if args.tolerance is None else args.tolerance
    if not (changes := compare(old.timings, run.timings, tolerance)):
        raise ValueError(_nothing_shared(args.compare, old))
    for _ in range(_RETRIES):
        suspects = {change.new.key for change in changes if change.verdict == "slower"}
        if again := [row for row in rows if row.key in suspects]:
            report(f"timing again what seems slower: {len(again)} of {len(changes)} rows")
            latest = compare(old.timings, [*run.timings, *_timings(again, run.machine, args)], tolerance)
            changes = [b if a.new.key in suspects else a for a, b in zip(changes, latest, strict=True)]
    say: Callable[[str], None] = report if args.json or args.jsonl else partial(print, flush=True)
    for line in "", *table.changes(changes):
        say(line)
    if changed := differences(old.machine, run.machine):
        report(f"warning: the runs differ, so a change may not be the kernel's. {'; '.join(changed)}")
    for where, ours, others in (args.compare, old, run), (args.load or "this run", run, old):
        for name in unmatched(ours.timings, others.timings):
            say(f"only in {where}: {name}")
    if blurred := sum(change.limit > _BLURRED + tolerance for change in changes):
        report(
            f"warning: noise would hide a large slowdown in {blurred} of the rows; more --seconds may help"
        )
    verdicts = [change.verdict for change in changes]
    say(", ".join(f"{verdicts.count(each)} {each}" for each in ("slower", "faster", "same")))
    return "slower" in verdicts


def _nothing_shared(path: Path, old: Run) -> str:
    return f"no row of this run is in {path}, which has such rows as {' '.join(old.timings[0].key)}"


def _path(text: str) -> Path:
    return Path(text).expanduser()
