"""Run a model on images, and print one line of JSON for each."""

import argparse
import json
import os
import time
from collections.abc import Iterator
from pathlib import Path

from ..data import output
from ..data.errors import out_of_memory
from ..data.result import Result
from ..models.load import DEFAULT_MODEL
from .options import add_options, add_overwrite, add_request, load_model, model_help, predict_options
from .report import report

# How Pillow is to write each suffix.
_FORMATS: dict[str, dict[str, int]] = {
    ".png": {"compress_level": 1},
    **{suffix: {"quality": 95} for suffix in (".jpeg", ".jpg", ".webp")},
    **{suffix: {} for suffix in (".bmp", ".gif", ".tif", ".tiff")},
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("images", nargs="+", metavar="IMAGE")
    add("--model", default=DEFAULT_MODEL, help=f"{model_help()} (default: %(default)s)")
    add_request(parser)
    add("--out", help="a folder for an annotated picture of each image, or a name such as result.jpg")
    add_overwrite(parser, "a picture of the same name, unless it is an input, and do not number the new one")
    add("--region", type=float, nargs=4, metavar=("X1", "Y1", "X2", "Y2"), help="a pixel box")
    add_options(parser)


def main(args: argparse.Namespace) -> int:
    options = predict_options(args) | ({} if args.region is None else {"region": args.region})
    model = load_model(args)
    results = model.predict_many(args.images, args.prompt, task=args.task, on_error="record", **options)
    pictures = _Pictures(args.out, args.images, args.overwrite) if args.out else None
    failed, start = False, time.perf_counter()
    for done, result in enumerate(results, 1):
        print(json.dumps(result.to_dict()), flush=True)
        error, outcome = result.error, _summary(result)
        if pictures and not error:
            try:
                outcome += f" -> {pictures.write(result)}"
            except (OSError, ValueError) as failure:
                if isinstance(failure, output.WriteError) or out_of_memory(failure):
                    raise
                error = f"its picture was not written: {failure}"
        if error:
            failed = True
            report(f"error: {result.source}: {error.removeprefix(f'{result.source}: ')}")
        else:
            seconds = time.perf_counter() - start
            report(f"[{done}/{len(args.images)}, {seconds:.1f} s] {result.source}: {outcome}")
    return int(failed)


class _Pictures:
    """Names each picture after its image, or as `--out` does, with a number where that name is taken."""

    def __init__(self, out: str, inputs: list[str], overwrite: bool) -> None:
        path = Path(out).expanduser()
        named = path.suffix.lower() in _FORMATS and out.endswith(path.suffix) and not path.is_dir()
        self._folder, self._stem, self._suffix = (
            (path.parent, path.stem, path.suffix) if named else (path, "", ".png")
        )
        self._overwrite, self._spared = overwrite, set(map(self._key, inputs))
        self._names: dict[str, Iterator[Path]] = {}  # by stem, each where it left off
        output.make_folder(self._folder)

    def write(self, result: Result) -> Path:
        stem = self._stem or Path(result.source or "image").stem
        free = (
            x for x in output.numbered(self._folder, stem, self._suffix) if self._key(x) not in self._spared
        )
        content = output.encoded(result.plot(), self._suffix, **_FORMATS[self._suffix.lower()])
        path = output.write_file(content, self._names.setdefault(stem, free), self._overwrite)
        self._spared.add(self._key(path))
        return path

    @staticmethod
    def _key(path: str | Path) -> str:
        return os.path.realpath(path).casefold()  # some file systems ignore case


def _summary(result: Result) -> str:
    found = f"{len(result.text or '')} characters" if result.boxes is None else f"{len(result.boxes)} found"
    return f"{found}, cut off at --max-new-tokens or in a loop" if result.truncated else found
