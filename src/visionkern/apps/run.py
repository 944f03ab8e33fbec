"""Run a model on images, folders, videos or PDFs, and print one line of JSON for each picture."""

import argparse
import json
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing
from functools import partial
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory

from ..data import output
from ..data.errors import out_of_memory
from ..data.inputs import DPI, Inputs, Item
from ..data.reader import Reader
from ..data.result import Result
from ..data.tracks import Tracker
from ..models.load import DEFAULT_MODEL
from ..models.sources import Predict, expect_reading, predicted
from .options import (
    add_options,
    add_overwrite,
    add_reading,
    add_request,
    given,
    load_model,
    model_help,
    predict_options,
    warn_of_commas,
)
from .report import report
from .run_inputs import ENDLESS, read_inputs
from .run_outputs import DOCUMENT, Outputs


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "inputs",
        nargs="+",
        metavar="INPUT",
        help="what `label` takes, a URL, - for stdin, or a camera's number",
    )
    add("--model", default=DEFAULT_MODEL, help=f"{model_help()} (default: %(default)s)")
    add_request(parser)
    add(
        "--out", help="a folder for annotated pictures and videos, or a name: result.jpg, seen.mp4, report.md"
    )
    add_overwrite(parser, "a file of the same name, unless it is an input, and do not number the new one")
    add("--track", action="store_true", help="follow objects from frame to frame, as track_ids")
    add_reading(parser)
    add("--region", type=float, nargs=4, metavar=("X1", "Y1", "X2", "Y2"), help="a pixel box")
    add_options(parser)


def main(args: argparse.Namespace) -> int:
    expect_reading(
        every := 1 if args.every is None else args.every, dpi := DPI if args.dpi is None else args.dpi
    )
    follow = Tracker() if args.track else lambda result: result
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(TemporaryDirectory(prefix="visionkern-")))
        outputs = stack.enter_context(Outputs(args.out, args.overwrite)) if args.out else None
        inputs = read_inputs(args.inputs, outputs.own_folders() if outputs else [], every, dpi, scratch)
        if outputs:
            outputs.expect(inputs)
        if all(file.error for file in inputs.files):  # a mistyped path is not worth a model's download
            predict: Predict = partial(map, lambda _: Result())
        else:
            predict = _loaded(args, inputs, document=bool(outputs and outputs.kind == DOCUMENT))
        for note in inputs.notes():
            report(note)
        pictures = stack.enter_context(closing(Reader(dpi))).pictures(iter(inputs))
        return _write_all(((item, follow(x)) for item, x in predicted(predict, pictures)), inputs, outputs)


def _loaded(args: argparse.Namespace, inputs: Inputs, document: bool) -> Predict:
    model = load_model(args)
    options = predict_options(args) | given(args, "region", "prompt", "task")
    if document and "ocr" in model.tasks and not args.prompt:
        options = {"task": "ocr"} | options
    if document and "layout" in model.options and not options.keys() & {"kind", "region"}:
        options = {"layout": True, "figures": True} | options
    if any(file.parts == ENDLESS for file in inputs.files):
        options = {"batch_size": 1} | options
    predict: Predict = partial(model.predict_many, **options, on_error="record")
    predict([])
    warn_of_commas(args)
    return predict


def _write_all(found: Iterator[tuple[Item, Result]], inputs: Inputs, outputs: Outputs | None) -> int:
    progress, failed = _Progress(inputs), False
    try:
        for item, result in found:
            print(json.dumps(result.to_dict()), flush=True)
            error, outcome = result.error, _summary(result)
            try:
                if outputs and (path := outputs.write(item, result)):
                    outcome += f" -> {path}"
            except (OSError, ValueError) as failure:
                if isinstance(failure, output.WriteError) or out_of_memory(failure):
                    raise
                error = f"its picture was not written: {failure}"
            progress.count(item, None if error else outcome)
            if error:
                failed = True
                report(f"error: {item}: {error.removeprefix(f'{result.source}: ')}")
                if item.file.parts == ENDLESS:
                    break
    finally:
        if (
            outputs
            and outputs.kind == DOCUMENT
            and (item_left := next(islice(inputs, progress.done, None), None))
        ):
            outputs.stopped_before(item_left)
    return int(failed)


class _Progress:
    """A line for each picture, but for only some of a video's frames."""

    def __init__(self, inputs: Inputs) -> None:
        self._total = None if any(file.parts == ENDLESS for file in inputs.files) else len(inputs)
        self.done, self._every, self._interval = 0, inputs.every, 1 if sys.stderr.isatty() else 10
        self._start = self._last = time.perf_counter()

    def count(self, item: Item, outcome: str | None) -> None:
        self.done, now = self.done + 1, time.perf_counter()
        midway = item.file.unit == "frame" and 0 < item.part < item.file.parts - self._every
        if outcome and not (midway and now - self._last < self._interval):
            self._last, each = now, (now - self._start) / self.done
            rate = f"{1 / each:.1f} a second" if each <= 1 else f"{each:.1f} s each"
            state = (
                f"{self.done}/{self._total}, {rate}, {each * (self._total - self.done):.0f} s left"
                if self._total
                else f"{self.done}, {rate}"
            )
            report(f"[{state}] {item}: {outcome}")


def _summary(result: Result) -> str:
    found = f"{len(result.text or '')} characters" if result.boxes is None else f"{len(result.boxes)} found"
    return f"{found}, cut off at --max-new-tokens or in a loop" if result.truncated else found
