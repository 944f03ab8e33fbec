"""What can go wrong with a place to write."""

import resource
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

from visionkern.data.output import locked


@contextmanager
def files_capped_at(size):
    """Writes fail part-way, as they do on a full disk."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@contextmanager
def held_by_another(folder, name=""):
    with ThreadPoolExecutor(1) as thread:
        thread.submit((stack := ExitStack()).enter_context, locked(folder, name)).result()
        try:
            yield
        finally:
            thread.submit(stack.close).result()
