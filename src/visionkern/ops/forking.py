"""Keeps OpenMP usable in a forked child.

GNU's runtime would wait there for ever for the parent's threads, in torch's ops as in ours.
"""

import ctypes
import os
from functools import partial

import torch

from .. import _C

_SOFT_PAUSE = 1


def prepare_for_forks() -> None:
    """Ends the forking thread's idle team before each fork. Each side starts a new one when it needs it."""
    for module in torch._C, _C:  # which usually share one runtime
        runtime = ctypes.CDLL(module.__file__)
        if hasattr(runtime, "omp_pause_resource_all"):
            os.register_at_fork(before=partial(runtime.omp_pause_resource_all, _SOFT_PAUSE))
        elif hasattr(runtime, "omp_get_max_threads"):  # older than OpenMP 5
            os.register_at_fork(after_in_child=partial(torch.set_num_threads, 1))
