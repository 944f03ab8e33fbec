import errno
import re

import torch

# torch's CPU allocator, CUDA and its libraries, C++, and Python's threads have no class for this.
_NO_MEMORY = re.compile(
    r"can(no|')t allocate memory|out of memory|_ALLOC_FAILED|bad_alloc|can't start new thread", re.IGNORECASE
)
_PILLOWS = "out of memory when reading image file"


class CheckpointError(ValueError, OSError):
    """A checkpoint is missing, unreachable, damaged or of another kind."""


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


def out_of_memory(error: BaseException | None) -> BaseException | None:
    """The error by which memory ran out, if this is one or was raised in place of one."""
    if error is None or isinstance(error, MemoryError | torch.OutOfMemoryError):
        return error
    if isinstance(error, RuntimeError) and _NO_MEMORY.search(str(error)):
        return error
    if isinstance(error, OSError) and (error.errno == errno.ENOMEM or str(error) == _PILLOWS):
        return error
    # A mere context may be an earlier failure, in whose handler the caller tries again.
    return out_of_memory(error.__cause__ or (error.__context__ if error.__suppress_context__ else None))
