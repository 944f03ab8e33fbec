"""What passes between the host and a GPU, and the sizes that suit one. No copy here waits for the device."""

import functools
import math
import os
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..ops.backend import on_gpu

Shapes = tuple[tuple[int, ...], ...]

CPU_BATCH_SIZE, _GPU_BATCH_SIZES = 8, (8, 16, 32, 64)
_BYTES_FOR_AN_IMAGE = 600 << 20  # of a card's memory, for each image of a default batch


def bucket(count: int, device: torch.device, steps: int = 2) -> int:
    """The size that stands for `count` in a GPU's graphs. There are so many `steps` to each power of two."""
    if not on_gpu(device):
        return count
    grain = max(1, (1 << max(count - 1, 1).bit_length() - 1) // steps)
    return count + -count % grain


def memory_of(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def free_memory_of(device: torch.device) -> int:
    """On a card, with what torch holds and does not use. Other devices share theirs, and claim none."""
    if device.type != "cuda":
        return 0
    idle = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + idle


def default_batch_size(device: torch.device) -> int:
    if device.type != "cuda":
        return CPU_BATCH_SIZE
    fitting = [size for size in _GPU_BATCH_SIZES if size * _BYTES_FOR_AN_IMAGE <= memory_of(device)]
    return max(fitting, default=_GPU_BATCH_SIZES[0])


def staging(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Host memory for a copy to or from the device. Pinned, it is copied at the speed of the bus."""
    return torch.empty(shape, dtype=dtype, device="cpu", pin_memory=device.type == "cuda")


def upload(
    values: NDArray[Any] | Tensor, device: torch.device, out: Tensor | None = None, *, aside: bool = False
) -> Tensor:
    """From the host. With `aside`, a stream of its own copies them while the current one computes."""
    host = values if isinstance(values, Tensor) else torch.from_numpy(values)
    if device.type != "cuda":
        return host.to(device) if out is None else out.copy_(host)
    host = host if host.is_pinned() else staging(host.shape, host.dtype, device).copy_(host)
    if out is not None:
        return out.copy_(host, non_blocking=True)
    if not aside:
        return host.to(device, non_blocking=True)
    current, copying = torch.cuda.current_stream(device), _copy_stream(device)
    with torch.cuda.stream(copying):
        uploaded = host.to(device, non_blocking=True)
    current.wait_stream(copying)
    uploaded.record_stream(current)
    return uploaded


@functools.cache
def _copy_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


class Download:
    """Copies of some tensors, on their way to the host."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._copies = [staging(x.shape, x.dtype, x.device).copy_(x, non_blocking=x.is_cuda) for x in tensors]
        card = next((x.device for x in tensors if x.is_cuda), None)
        self._arrival = None if card is None else torch.cuda.current_stream(card).record_event()

    def rows(self, count: int) -> list["Row"]:
        return [Row(self, index) for index in range(count)]

    def wait(self) -> list[Tensor]:
        """Whoever keeps a part of them should clone it, since pinned memory is scarce."""
        if self._arrival is not None:
            self._arrival.synchronize()
            self._arrival = None
        return self._copies


class Row(NamedTuple):
    """One image's part of a batch's outputs."""

    download: Download
    number: int

    def wait(self) -> list[Tensor]:
        return [x[self.number] for x in self.download.wait()]


def pack(arrays: Sequence[NDArray[np.int32 | np.float32]]) -> tuple[NDArray[np.int32], Shapes]:
    """As one upload. A float32 array keeps its bits, and is viewed as such again after `unpack`."""
    return np.concatenate([x.ravel().view(np.int32) for x in arrays]), tuple(x.shape for x in arrays)


def unpack(flat: Tensor, shapes: Shapes) -> list[Tensor]:
    parts = flat.split([math.prod(shape) for shape in shapes])
    return [part.view(shape) for part, shape in zip(parts, shapes, strict=True)]


def integers(values: Any) -> NDArray[np.int32]:
    return np.array(values, dtype=np.int32)
