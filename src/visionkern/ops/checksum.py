"""The private op that tells whether weights have changed."""

from collections.abc import Callable

import torch
from torch import Tensor

from ..reference import checksum as reference
from .checks import expect
from .processors import Cpu
from .registry import KERNELS, bound_kernel, define


def _outputs(data: Tensor) -> tuple[Tensor]:
    expect("data", data, ("bytes",), (torch.uint8,))
    return (data.new_empty(1, dtype=torch.int64),)


# 64 bits that follow from every byte and its place. It finds accidents, and is no defence against forgery.
checksum = define("checksum(Tensor data) -> Tensor", _outputs, reference.checksum)


def bound_checksum(data: Tensor, out: Tensor) -> Callable[[], object]:
    """A call that writes the checksum of what `data` then holds. A CPU uses its kernel on any back end."""
    if data.is_cpu:
        return KERNELS["checksum"].bind(Cpu(), [data], [out])
    return bound_kernel(checksum, [data], [out]) or (lambda: out.copy_(checksum(data)))
