"""Whether a case fits in memory, found by running it on tensors that hold no data."""

import logging
import re
import warnings
import weakref
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from ..ops.cases import Timed, Work
from ..runtime.device import free_memory_of, memory_of
from ..runtime.recorder import leaves

_MOST_OPS = 200  # of one side. A longer one is a loop, whose later steps take no more


class _Tally(TorchDispatchMode):
    """The most bytes that were alive at once."""

    def __init__(self) -> None:
        super().__init__()
        self.peak, self._ops = 0, 0
        self._alive: weakref.WeakKeyDictionary[torch.UntypedStorage, int] = weakref.WeakKeyDictionary()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._ops > _MOST_OPS:
            raise InterruptedError
        result = op(*args, **kwargs or {})
        for x in leaves(result):
            if isinstance(x, Tensor):
                self._alive[x.untyped_storage()] = x.untyped_storage().nbytes()
                self.peak, self._ops = max(self.peak, sum(self._alive.values())), self._ops + 1
        return result

    def run(self, call: Callable[[], Any]) -> Any:
        """It stops at the first step that needs values. ValueError is an op's refusal of the shape."""
        log = logging.getLogger("torch._subclasses.fake_tensor")  # it prints what it then raises
        self._ops, was_disabled, log.disabled = 0, log.disabled, True
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", FutureWarning)  # of peers' shape functions
                return call()
        except (InterruptedError, RuntimeError, TypeError) as error:
            if "overflow" in str(error).lower():
                self.peak = 2**63
            return None
        finally:
            log.disabled = was_disabled


def bytes_needed(case: Timed, dtype: torch.dtype, device: torch.device) -> int:
    """For its inputs, and the results and temporaries of any one side. A kernel's workspace is not seen."""
    from torch._subclasses import FakeTensorMode

    with FakeTensorMode(allow_non_fake_inputs=True), torch.device(device), torch.no_grad(), _Tally() as tally:
        work: Work | None = tally.run(lambda: case.make(dtype))
        for side in (work.ours, *work.peers.values()) if work else ():
            tally.run(side)
    return tally.peak


def bytes_free(device: torch.device) -> int:
    if device.type == "cuda":
        return free_memory_of(device)
    limits = [memory_of(device)]
    with suppress(IndexError, OSError):
        limits.append(1024 * int(re.findall(r"MemAvailable:\s*(\d+)", Path("/proc/meminfo").read_text())[0]))
    for name in "memory.max", "memory/memory.limit_in_bytes":  # a container's
        with suppress(OSError, ValueError):
            limits.append(int(Path("/sys/fs/cgroup", name).read_text()))
    return min(limits)


def expect_room(case: Timed, dtype: torch.dtype, device: torch.device, example: Timed) -> None:
    """Refuses a shape that is too large or that the op does not take, before anything is allocated."""
    try:
        needed = bytes_needed(case, dtype, device)
    except ValueError as error:
        raise example.refusal(case.shape, error) from None
    if needed > 0.9 * (free := bytes_free(device)):
        raise ValueError(
            f"{case.name} needs at least {needed / 1e9:,.1f} GB with its peers, and {device} has "
            f"{free / 1e9:,.1f} GB free; make an axis smaller. Its shape is {case.axes}"
        )
