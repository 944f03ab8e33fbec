"""Memory for large CPU tensors. Faulting in a fresh output can take longer than computing it.

So large outputs lie on huge pages, and their storages are used again once no tensor has them. They are
torch's own storages, which can be resized, shared and saved like any other.
"""

import math
import sys
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, UntypedStorage
from torch.utils.dlpack import to_dlpack

from .. import _C
from ..guard import Guard

_RECYCLED_BYTES, _HUGE_BYTES = 512 << 10, 2 << 20
_POOL_BYTES, _POOL_BLOCKS = 320 << 20, 48


class _Block(NamedTuple):
    storage: UntypedStorage
    nbytes: int
    address: int

    def users(self) -> tuple[int, int]:
        return torch._C._storage_Use_Count(self.storage._cdata), sys.getrefcount(self.storage)

    def is_free(self) -> bool:
        """One that was resized or moved to shared memory never is."""
        storage = self.storage.data_ptr(), self.storage.nbytes()
        return self.users() == _UNUSED and storage == (self.address, self.nbytes)


_UNUSED = _Block(UntypedStorage(1), 1, 0).users()
_blocks: list[_Block] = []  # in use or not; the last to be handed out comes first
_guard = Guard()


def empty(shape: Sequence[int], dtype: torch.dtype, device: torch.device, *, lasting: bool = False) -> Tensor:
    """A contiguous tensor. One that is `lasting` stays out of the pool."""
    fresh = torch.empty(shape, dtype=dtype, device=device)
    if torch.compiler.is_compiling():
        return fresh
    return on_huge_pages(fresh) if lasting else recycled(fresh)


def recycled(fresh: Tensor) -> Tensor:
    """In place of a dense tensor that has not been written yet, one over memory that has been."""
    if fresh.nbytes < _RECYCLED_BYTES or not fresh.is_cpu or torch._C._len_torch_dispatch_stack():
        return fresh
    return on_huge_pages(fresh) if fresh.nbytes > _POOL_BYTES // 2 else _guard.run(partial(_pooled, fresh))


def _pooled(fresh: Tensor) -> Tensor:
    nbytes = fresh.nbytes
    for index, block in enumerate(_blocks):
        if block.nbytes == nbytes and block.is_free():
            _blocks.insert(0, _blocks.pop(index))
            return fresh.set_(block.storage, 0, fresh.shape, fresh.stride())
    _blocks.insert(0, _Block(fresh.untyped_storage(), nbytes, fresh.data_ptr()))
    while len(_blocks) > _POOL_BLOCKS or sum(block.nbytes for block in _blocks) > _POOL_BYTES:
        _blocks.pop()
    return on_huge_pages(fresh)


def on_huge_pages(fresh: Tensor) -> Tensor:
    """Asks for them under a dense tensor that has not been written yet."""
    if fresh.nbytes >= _HUGE_BYTES and fresh.is_cpu:
        _C.prefer_huge_pages(to_dlpack(fresh.as_strided((math.prod(fresh.shape),), (1,)).view(torch.uint8)))
    return fresh


def discard(spent: Tensor) -> None:
    """Hands the memory under a contiguous CPU tensor back to the system, until it is written again."""
    if spent.is_cpu:
        _C.discard(to_dlpack(spent))


def release() -> None:
    """Lets go of all that is kept for later calls, the kernels' workspace too."""
    _guard.run(_blocks.clear)
    _C.release_memory()
