"""Runs checks that may crash, hang or spoil their process."""

import multiprocessing
import signal
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection


def isolated(check: Callable[[str], str], names: Sequence[str], patience: float) -> Iterator[str]:
    """Each name's fault, or "", from a child process. After a fault, a new child takes the rest."""
    context, waiting = multiprocessing.get_context("spawn"), deque(names)  # CUDA does not survive a fork
    while waiting:
        ours, theirs = context.Pipe(duplex=False)
        child = context.Process(target=_serve, args=(check, list(waiting), theirs), daemon=True)
        child.start()
        theirs.close()  # so that the child's death ends the pipe
        try:
            fault = ""
            while waiting and not fault:
                waiting.popleft()
                try:
                    fault = ours.recv() if ours.poll(patience) else f"no answer in {patience:g} s"
                except EOFError:
                    child.join()
                    fault = f"its process ended with status {child.exitcode}"
                yield fault
            child.join(0 if fault else patience)  # a sanitizer reports as its process exits
        finally:
            child.kill()
            child.join()
            ours.close()


def _serve(check: Callable[[str], str], names: Sequence[str], parent: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent gets it too, and ends this process
    for name in names:
        parent.send(fault := check(name))
        if fault:
            return
