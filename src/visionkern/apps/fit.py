"""`visionkern train` as a function."""

import argparse
import os
from pathlib import Path
from typing import Any

import torch

from ..checks import nearest
from ..models.load import load
from ..models.predictor import Predictor
from . import train

PathLike = str | os.PathLike[str]


def fit(model: PathLike | Predictor, data: PathLike, *, out: PathLike, **options: Any) -> Predictor:
    """Trains as `visionkern train` does, and returns the best model, or without validation the latest.

    `model` is what `--model` takes, or a loaded one, which is not changed. `options` are the command's flags
    as keywords, such as `epochs=10, image_size=(640, 480), freeze=["backbone"]`. Calling it again resumes.
    """
    train.add_arguments(parser := argparse.ArgumentParser(add_help=False, exit_on_error=False))
    flags = {x.option_strings[0][2:].replace("-", "_"): x for x in parser._actions if x.option_strings}
    if unknown := options.keys() - (flags.keys() - {"model", "out"}):
        hint = nearest(name := min(unknown), flags)
        raise TypeError(f"fit() has no option {name!r}{hint}; it has {', '.join(flags)}")
    words = [word for name, value in options.items() for word in _words(flags[name], value)]
    try:
        args = parser.parse_args([f"--out={os.fspath(out)}", *words, "--", os.fspath(data)])
    except argparse.ArgumentError as error:
        raise ValueError(str(error)) from None
    loaded = model if isinstance(model, Predictor) else None
    args.model = model.family if isinstance(model, Predictor) else os.fspath(model)
    with torch.random.fork_rng([]), torch.enable_grad():
        history = train.run(args, loaded)
    from ..train.state import BEST_FOLDER

    folder = Path(out).expanduser()
    has_best = any(record.get("best") for record in history) if history else (folder / BEST_FOLDER).is_dir()
    return load(folder / BEST_FOLDER if has_best else folder, device=args.device)


def _words(action: argparse.Action, value: Any) -> list[str]:
    flag = action.option_strings[0]
    if value is None or action.nargs == 0:
        return [flag] if value else []
    if not isinstance(value, list | tuple):
        return [f"{flag}={value}"]
    if isinstance(action, argparse._AppendAction):
        return [f"{flag}={each}" for each in value]
    return [f"{flag}={'x'.join(map(str, value))}"]
