"""Which rows `visionkern bench` times: the usual ones, a user's shapes, a model's, or an earlier run's."""

import argparse
from contextlib import suppress
from itertools import product
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image

from ..bench.calls import Called, shapes_called
from ..bench.choose import among, case_named, cases_by_op
from ..bench.machine import DTYPES
from ..bench.room import expect_room
from ..bench.saved import Run
from ..models.load import build
from ..models.source import identify
from ..ops.cases import Timed, timed_cases
from .options import given, refuse, source_options
from .report import report

OF_A_MODEL = "image", "task", "prompt", "image_size", "max_new_tokens", "quantize"


class Row(NamedTuple):
    case: Timed
    dtype: str
    calls: int | None = None
    share: float | None = None

    @property
    def key(self) -> tuple[str, str, str]:
        return self.case.op, self.case.shape, self.dtype


def usual_dtypes(device: torch.device) -> list[str]:
    return ["float32" if device.type == "cpu" else "float16", "bfloat16"]


def choose_rows(
    args: argparse.Namespace, device: torch.device, old: Run | None
) -> tuple[list[Row], list[Called]]:
    """With the calls of a model that have no timed case."""
    if args.model:
        return _of_model(args, device)
    refuse(given(args, *OF_A_MODEL) | source_options(args), "needs --model")
    dtypes = list(dict.fromkeys(args.dtype or usual_dtypes(device)[: 1 if args.quick else 2]))
    if args.shape:
        return _of_shapes(args, device, dtypes), []
    if old and not (args.ops or args.quick):
        return _of_run(old, device, args.dtype or list(DTYPES)), []
    cases = [x for x in timed_cases(device) if args.compiled or not x.must_compile]
    cases = among([x for x in cases if x.quick or not args.quick], args.ops)
    for name in args.ops:
        if not among(cases, [name]):
            raise ValueError(
                f"{name} has no {'quick' if args.quick else 'usual'} case on {device}; give a --shape"
            )
    return [Row(*pair) for pair in product(cases, dtypes)], []


def _of_shapes(args: argparse.Namespace, device: torch.device, dtypes: list[str]) -> list[Row]:
    if not args.ops:
        raise ValueError("--shape needs an op, as in `visionkern bench gemm --shape 197x768x3072`")
    rows = {}
    for example, shape, dtype in product(map(case_named, args.ops), args.shape, dtypes):
        row = Row(example.at(shape), dtype)
        expect_room(row.case, DTYPES[dtype], device, example)
        rows[row.key] = row
    return list(rows.values())


def _of_run(old: Run, device: torch.device, dtypes: list[str]) -> list[Row]:
    """What cannot be timed here is left out, and the comparison names it."""
    examples, usual, rows = cases_by_op(), {case.name for case in timed_cases(device)}, {}
    for timing in old.timings:
        if timing.dtype in dtypes and (example := examples.get(timing.op)):
            with suppress(ValueError):
                row = Row(example.at(timing.shape), timing.dtype, timing.calls, timing.share)
                if row.key == timing.key:
                    if row.case.name not in usual:
                        expect_room(row.case, DTYPES[row.dtype], device, example)
                    rows[row.key] = row
    return list(rows.values())


def _of_model(args: argparse.Namespace, device: torch.device) -> tuple[list[Row], list[Called]]:
    examples = {case.op: case for case in among(list(cases_by_op().values()), args.ops)}
    if args.dtype and len(args.dtype) > 1:
        raise ValueError("a model has one dtype; give --dtype once")
    options = given(args, "quantize") | ({"dtype": args.dtype[0]} if args.dtype else {})
    model = build(identify(args.model, **source_options(args)), device=device, **options, frozen=True)
    image = args.image or Image.fromarray(np.random.default_rng(0).integers(0, 256, (480, 640, 3), np.uint8))

    def predict() -> None:
        model.clear_cache()
        model.predict(image, args.prompt, task=args.task, **given(args, "image_size", "max_new_tokens"))

    predict()  # so that no op's share holds its first use
    found = shapes_called(predict, runs=3)
    rows = [
        Row(examples[x.op].at(x.shape), x.dtype, x.calls, x.share)
        for x in found
        if x.shape and x.dtype and x.op in examples
    ]
    if not rows:
        called = ", ".join(dict.fromkeys(x.op for x in found if x.shape)) or "no op that has a timed case"
        raise ValueError(f"there is nothing to time: {args.model} calls {called}")
    report(f"timing {len(rows)} shapes, which take {sum(x.share or 0 for x in rows):.0%} of its time in ops")
    return rows, [x for x in found if not x.shape]
