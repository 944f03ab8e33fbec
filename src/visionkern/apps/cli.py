"""`visionkern COMMAND`. Each command's module has `add_arguments` and `main`."""

import argparse
import functools
import os
import sys
import warnings
from collections.abc import Sequence
from importlib.metadata import version

from ..data.errors import out_of_memory
from ..data.fields import AnnotationError
from . import bench, doctor, evaluate, export, label, run, serve, train
from .report import report

_COMMANDS = {
    "run": run,
    "eval": evaluate,
    "label": label,
    "serve": serve,
    "train": train,
    "export": export,
    "bench": bench,
    "doctor": doctor,
}


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="visionkern", description="Fast vision-language perception.")
    parser.add_argument("--version", action="version", version=f"%(prog)s {version('visionkern')}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, command in _COMMANDS.items():
        command.add_arguments(commands.add_parser(name, help=command.__doc__, description=command.__doc__))
    args = parser.parse_args(arguments)
    report_once = functools.cache(report)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_: report_once(f"warning: {message}")
            return _COMMANDS[args.command].main(args)
    except BrokenPipeError:
        # The reader has left, as `head` does. Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except KeyboardInterrupt:
        return 130
    except Exception as error:
        if not (lines := _explain(error)):
            raise
        for line in f"error: {lines[0]}", *lines[1:]:
            report(line)
        return 1


def _explain(error: Exception) -> list[str]:
    """Nothing for a fault of ours, which gets its traceback."""
    if out_of_memory(error):
        return ["out of memory; try a smaller model, --image-size, --batch-size, --num-beams or --memory"]
    if isinstance(error, AnnotationError):
        return list(error.lines())
    return [str(error)] if isinstance(error, FloatingPointError | ImportError | OSError | ValueError) else []
