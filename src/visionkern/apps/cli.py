"""`visionkern COMMAND`. Each command's module has `add_arguments` and `main`."""

import argparse
import functools
import os
import sys
import warnings
from collections.abc import Sequence
from importlib.metadata import version
from typing import Any, NoReturn

from ..checks import nearest
from ..data.errors import out_of_memory
from ..data.fields import AnnotationError
from . import bench, doctor, evaluate, export, label, run, serve, train
from .examples import EXAMPLES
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


class _Parser(argparse.ArgumentParser):
    """Suggests what a mistyped command, flag or choice was meant to be."""

    def _check_value(self, action: argparse.Action, value: Any) -> None:
        try:
            super()._check_value(action, value)
        except argparse.ArgumentError as error:
            raise argparse.ArgumentError(
                action, error.message + nearest(value, map(str, action.choices or ()))
            ) from None

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        found, unknown = super().parse_known_args(args, namespace)
        if unknown:
            hint = nearest(unknown[0].partition("=")[0], self._option_string_actions)
            self.error(f"unrecognized arguments: {' '.join(unknown)}{hint}")
        return found, unknown

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message}; see --help\n")


def main(arguments: Sequence[str] | None = None) -> int:
    parser = _Parser(prog="visionkern", description="Fast vision-language perception.")
    parser.add_argument("--version", action="version", version=f"%(prog)s {version('visionkern')}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, command in _COMMANDS.items():
        examples = "examples:" + "".join(f"\n  visionkern {name} {x}" for x in EXAMPLES[name])
        texts: dict[str, Any] = {"help": command.__doc__, "description": command.__doc__, "epilog": examples}
        command.add_arguments(
            commands.add_parser(name, formatter_class=argparse.RawDescriptionHelpFormatter, **texts)
        )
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
