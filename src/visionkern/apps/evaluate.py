"""Score a model, or a file of its predictions, on labelled images. Prints the figures as JSON."""

import argparse
import json
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from .. import metrics
from ..data import output
from ..data.dataset import Dataset
from ..data.fields import AnnotationError
from ..data.predictions import as_line
from ..data.result import Result
from ..data.splits import SplitError
from .options import add_options, add_overwrite, load_model, load_options, model_help, predict_options, refuse
from .report import report

_SECONDS_BETWEEN_REPORTS = 5


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("data", type=Path, metavar="DATA", help="a folder, a data.yaml or an annotation file")
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--model", help=model_help())
    source.add_argument(
        "--predictions", type=Path, metavar="FILE", help="what run, label or --save wrote, or COCO's results"
    )
    add("--metric", choices=metrics.METRICS, default="box", help="default: %(default)s")
    add("--images", type=Path, metavar="DIR", help="default: images/ beside the annotations")
    add("--split", help="such as train or test (default: val, if one must be chosen)")
    add("--class", dest="classes", action="append", metavar="NAME", help="score only this; may be repeated")
    add("--limit", type=int, metavar="N", help="score only the first samples")
    add("--save", type=Path, metavar="FILE", help="write the predictions to this file, as JSON Lines")
    add_overwrite(parser, "the file of --save")
    add("--keep-going", action="store_true", help="score a sample that fails as one with nothing found")
    add("--task", help="what the model is asked to do, in place of the metric's own task")
    add("--labelled-only", action="store_true", help="ask an LVIS image only for the classes scored on it")
    add_options(parser)


def main(args: argparse.Namespace) -> int:
    if args.limit is not None and args.limit < 1:
        raise ValueError(f"--limit must be 1 or more, not {args.limit}")
    if save := args.save and args.save.expanduser():
        output.expect_free([save], args.overwrite)
    whole = _read(args)
    output.expect_apart([save] if save else [], [whole.source, *(sample.path for sample in whole.samples)])
    dataset = metrics.prepare(replace(whole, samples=whole.samples[: args.limit]), args.metric, args.classes)
    results: Iterable[Result]
    results = _from_model(args, dataset) if args.predictions is None else _from_file(args, dataset, whole)
    results = _saved(dataset, results, save, args.overwrite) if save else results
    print(json.dumps(metrics.score(dataset, results, args.metric), indent=2))
    return 0


def _read(args: argparse.Namespace) -> Dataset:
    try:
        return metrics.read_dataset(args.data, args.images, args.split)
    except SplitError:
        with suppress(SplitError):
            if args.split is None and (dataset := metrics.read_dataset(args.data, args.images, "val")):
                report("scoring the split val")
                return dataset
        raise


def _from_file(args: argparse.Namespace, dataset: Dataset, whole: Dataset) -> list[Result]:
    given = [*load_options(args), *predict_options(args)]
    given += [name for name in ("save", "task", "labelled_only") if getattr(args, name)]
    refuse(given, "needs --model; a file of predictions is scored as it is")
    # The file may have classes that --class leaves out.
    results = metrics.read_predictions(args.predictions, replace(dataset, categories=whole.categories))
    failures = [
        f"image {sample.id} failed ({result.error}); --keep-going scores it as nothing found"
        for sample, result in zip(dataset.samples, results, strict=True)
        if result.error is not None
    ]
    if failures and not args.keep_going:
        raise AnnotationError(str(args.predictions), failures)
    return results


def _from_model(args: argparse.Namespace, dataset: Dataset) -> Iterator[Result]:
    if not args.keep_going:
        metrics.check_images(dataset)
    results = metrics.predict(
        load_model(args),
        dataset,
        args.metric,
        labelled_only=args.labelled_only,
        task=args.task,
        on_error="record" if args.keep_going else "raise",
        **predict_options(args),
    )
    return _followed(dataset, results)


def _followed(dataset: Dataset, results: Iterable[Result]) -> Iterator[Result]:
    """Reports progress."""
    total, start, due = len(dataset.samples), time.perf_counter(), 0.0
    for done, (sample, result) in enumerate(zip(dataset.samples, results, strict=True), 1):
        if result.error is not None:
            report(f"error: image {sample.id}: {result.error}")
        if (seconds := time.perf_counter() - start) >= due or done == total:
            report(f"[{done}/{total}, {seconds:.1f} s]")
            due = seconds + _SECONDS_BETWEEN_REPORTS
        yield result


def _saved(dataset: Dataset, results: Iterable[Result], path: Path, overwrite: bool) -> Iterator[Result]:
    """Writes each as it comes, so that a kill loses none. An older file stays until the new one is whole."""
    names, file = output.numbered(path.parent, path.stem, path.suffix) if overwrite else iter([path]), None
    with output.locked(path.parent, path.name):
        for done, (sample, result) in enumerate(zip(dataset.samples, results, strict=True), 1):
            line = f"{as_line(sample, result)}\n".encode()
            if file is None:
                file = output.write_file(line, names)
            else:
                try:
                    output.append(file, line)
                except OSError:
                    output.remove(file)
                    raise
            if done == len(dataset.samples) and file != path:
                output.publish({path: file}, overwrite)
            yield result
