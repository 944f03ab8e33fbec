"""Run a model on images, and print one line of JSON for each."""

import argparse
import json
import os
import time
from pathlib import Path

from ..data.result import Result
from ..models.load import DEFAULT_MODEL, load
from .options import MODEL_HELP, add_options, add_request, load_options, predict_options
from .report import report


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("images", nargs="+", metavar="IMAGE")
    add("--model", default=DEFAULT_MODEL, help=f"{MODEL_HELP} (default: %(default)s)")
    add_request(parser)
    add("--out", type=Path, metavar="DIR", help="write an annotated picture of each image here")
    add("--region", type=float, nargs=4, metavar=("X1", "Y1", "X2", "Y2"), help="a pixel box")
    add_options(parser)


def main(args: argparse.Namespace) -> int:
    options = predict_options(args) | ({} if args.region is None else {"region": args.region})
    model = load(args.model, **load_options(args))
    results = model.predict_many(args.images, args.prompt, task=args.task, on_error="record", **options)
    pictures = _Pictures(args.out, args.images) if args.out else None
    failed, start = False, time.perf_counter()
    for done, result in enumerate(results, 1):
        print(json.dumps(result.to_dict()), flush=True)
        error, outcome = result.error, _summary(result)
        if pictures and not error:
            try:
                outcome += f" -> {pictures.write(result)}"
            except (OSError, ValueError) as failure:
                error = f"its picture was not written: {failure}"
        if error:
            failed = True
            report(f"error: {result.source}: {error.removeprefix(f'{result.source}: ')}")
        else:
            seconds = time.perf_counter() - start
            report(f"[{done}/{len(args.images)}, {seconds:.1f} s] {result.source}: {outcome}")
    return int(failed)


class _Pictures:
    """Names each picture after its image, and never overwrites an input or a picture of this run."""

    def __init__(self, folder: Path, inputs: list[str]) -> None:
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise OSError(f"--out {folder} cannot be made a folder: {error.strerror}") from None
        self.folder, self.taken = folder, {self._key(path) for path in inputs}

    def write(self, result: Result) -> Path:
        stem, number = Path(result.source or "image").stem, 1
        path = self.folder / f"{stem}.png"
        while self._key(path) in self.taken:
            number += 1
            path = self.folder / f"{stem}-{number}.png"
        self.taken.add(self._key(path))
        result.plot().save(path, compress_level=1)
        return path

    @staticmethod
    def _key(path: str | Path) -> str:
        return os.path.realpath(path).casefold()  # some file systems ignore case


def _summary(result: Result) -> str:
    found = f"{len(result.text or '')} characters" if result.boxes is None else f"{len(result.boxes)} found"
    return f"{found}, cut off at --max-new-tokens" if result.truncated else found
