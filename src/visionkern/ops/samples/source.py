from collections.abc import Iterator
from typing import Any, ClassVar

import torch
from torch import Tensor

Cases = Iterator[tuple[Any, ...]]


def ints(*values: Any) -> Tensor:
    return torch.tensor(values, dtype=torch.int32, device="cpu")


class Source:
    """Has a generator of its own, so the caller's random numbers are not disturbed."""

    dtypes: ClassVar[dict[str, tuple[torch.dtype, ...]]] = {}  # of first arguments that are not any float

    def __init__(self, dtype: torch.dtype) -> None:
        self._dtype, self._generator = dtype, torch.Generator().manual_seed(0)

    def _floats(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator, dtype=torch.float32, device="cpu")

    def _x(self, *shape: int) -> Tensor:
        return self._floats(*shape).to(self._dtype)
