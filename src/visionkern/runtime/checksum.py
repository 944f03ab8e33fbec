"""Tells when some weights have changed."""

from collections import defaultdict
from collections.abc import Iterable
from functools import partial

import torch
from torch import Tensor, UntypedStorage

from ..ops.checksum import bound_checksum
from .device import Download
from .modes import in_inference_mode
from .replay import Program, call_all


class Checksum:
    """Of every byte in some storages, since a write through `.data` leaves no other trace."""

    def __init__(self, storages: Iterable[UntypedStorage]) -> None:
        by_device = defaultdict[torch.device, dict[int, UntypedStorage]](dict)
        for storage in storages:
            by_device[storage.device][storage._cdata] = storage
        self._parts = [_summing(list(own.values()), device) for device, own in by_device.items()]
        self._values = self._current()

    def has_changed(self) -> bool:
        """Since it was made, or last asked."""
        before, self._values = self._values, self._current()
        return before != self._values

    def _current(self) -> list[list[int]]:
        for program, _ in self._parts:
            in_inference_mode(program)
        return [Download([sums]).wait()[0].tolist() for _, sums in self._parts]


def _summing(storages: list[UntypedStorage], device: torch.device) -> tuple[Program[None], Tensor]:
    sums = torch.zeros(len(storages), dtype=torch.int64, device=device)
    data = (torch.empty(0, dtype=torch.uint8, device=device).set_(storage) for storage in storages)
    return Program(partial(call_all, list(map(bound_checksum, data, sums.split(1)))), device), sums
