"""`visionkern COMMAND`. Each command's module has `add_arguments` and `main`."""

import argparse
import functools
import os
import sys
import warnings
from collections.abc import Sequence
from importlib.metadata import version

from ..data.fields import AnnotationError
from . import bench, doctor, evaluate, label, run, serve, train
from .report import report

_COMMANDS = {
    "run": run,
    "eval": evaluate,
    "label": label,
    "serve": serve,
    "train": train,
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
    except AnnotationError as error:
        first, *others = error.lines()
        for line in f"error: {first}", *others:
            report(line)
        return 1
    except (FloatingPointError, ImportError, OSError, ValueError) as error:
        report(f"error: {error}")
        return 1
    except (MemoryError, RuntimeError) as error:
        # torch has no class for the failures of its CPU allocator.
        if isinstance(error, RuntimeError) and "allocate" not in str(error):
            raise
        report(
            "error: out of memory; try a smaller model, --image-size, --batch-size, --num-beams or --memory"
        )
        return 1
