"""The packages that only some features need."""

import shlex
import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def needs_extra(extra: str, feature: str) -> Iterator[None]:
    """A failed import in here gives one line, with the command that installs the extra."""
    try:
        yield
    except ImportError as error:
        # The `pip` on the PATH may be another environment's.
        command = f"{shlex.quote(sys.executable)} -m pip install 'visionkern[{extra}]'"
        package = (error.name or "more packages").partition(".")[0]
        which = package if isinstance(error, ModuleNotFoundError) else f"another version of {package}"
        raise ImportError(f"{feature} needs {which}: {command}") from error
