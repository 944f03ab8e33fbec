"""Small arguments for each op, in the order of its schema, that reach each variant of its CUDA kernel."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ..reference.beams import Rules
from .checks import FLOATS

Cases = Iterator[tuple[Any, ...]]

_HEAD_SIZES = 32, 64, 128, 20
_DTYPES = {
    "quantize_coords": (torch.float32,),
    "dequantize_coords": (torch.int64,),
    "banned_tokens": (torch.int32,),
    "advance_beams": (torch.float32,),
}


def dtypes_of(op: str) -> tuple[torch.dtype, ...]:
    """Those that its first argument can have."""
    return _DTYPES.get(op, FLOATS)


def _ints(*values: Any) -> Tensor:
    return torch.tensor(values, dtype=torch.int32, device="cpu")


class Samples:
    """They have a generator of their own, so the caller's random numbers are not disturbed."""

    def __init__(self, dtype: torch.dtype) -> None:
        self._dtype, self._generator = dtype, torch.Generator().manual_seed(0)

    def _floats(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator, dtype=torch.float32, device="cpu")

    def _x(self, *shape: int) -> Tensor:
        return self._floats(*shape).to(self._dtype)

    def window_attention(self) -> Cases:
        for dim, window in (32, 12), *((dim, 5) for dim in _HEAD_SIZES):
            yield *self._x(3, 1, window + 1, window, 1, dim), window, None, *self._x(2, 1, dim)

    def channel_attention(self) -> Cases:
        for dim in _HEAD_SIZES:
            yield *self._x(3, 1, 530, 1, dim), None

    def hybrid_attention(self) -> Cases:
        ranges = _ints(*([[0, 70], [75, 80 + i]] for i in range(40)), [[0, 0], [120, 125]])
        for dim in _HEAD_SIZES:
            qkv = self._x(41, 2, dim), *self._x(2, 125, 1, dim)
            yield *qkv, ranges, None, self._floats(2), self._floats(41, 3) > 0

    def paged_attention(self) -> Cases:
        tables = _ints([2, 0], [1, 0]), _ints(270, 70), _ints(0, 3, 23), _ints(270, 60)
        for dim in _HEAD_SIZES:
            caches = self._x(3, 150, 2, dim), self._x(3, 150, 1, dim)
            yield self._x(23, 2, dim), *caches, *tables, None, self._floats(2)

    def append_kv(self) -> Cases:
        for dim in 8, 5:
            yield *self._x(2, 3, 2, dim), *self._x(2, 4, 3, 2, dim), _ints(7, -1, 2)

    def copy_pages(self) -> Cases:
        for dim in 8, 5:
            yield *self._x(2, 4, 3, 2, dim), _ints(0, 0), _ints(3, 1)

    def quantize_coords(self) -> Cases:
        for rule in "florence", "pix2seq":
            yield self._floats(300) * 300, 640.0, 480.0, 1000, rule

    def dequantize_coords(self) -> Cases:
        for rule in "florence", "pix2seq":
            yield (self._floats(300) * 500).long(), 640.0, 480.0, 1000, rule

    def add_norm(self) -> Cases:
        for channels in 256, 30:
            yield *self._x(2, 9, channels), *self._x(2, channels), 1e-5

    def conv_norm(self) -> Cases:
        for channels in 64, 30:
            yield self._x(1, 3, 10, channels), self._x(channels, 1, 3, 3), *self._x(3, channels), 1e-5

    def few_row_linear(self) -> Cases:
        for inputs in 296, 36, 30:
            yield self._x(11, inputs), self._x(20, inputs), self._x(20), "gelu"

    def convolve(self) -> Cases:
        for inputs in 72, 3:
            operands = self._x(1, 9, 8, inputs), self._x(20, 3, 3, inputs)
            yield *operands, *self._floats(2, 20), self._x(1, 9, 8, 20), 1, 1, "relu"

    def convolve_into(self) -> Cases:
        for x, weight, scale, bias, residual, *settings in self.convolve():
            yield residual, x, weight, scale, bias, *settings

    def top_tokens(self) -> Cases:
        logits = self._x(2, 2500)
        yield logits, logits.topk(3).indices[:, ::2], 4

    def banned_tokens(self) -> Cases:
        paths = _ints([[[2, 5, 6, 5, 0], [2, 5, 5, 7, 0]], [[0, 1, 3, 5, 7], [0, 2, 4, 6, 8]]])
        yield paths, _ints([[5, 7], [3, 3], [5, 6], [4, 4]]), _ints(Rules(2, 5, 4, 2, 0, 2, -1, -1))

    def advance_beams(self) -> Cases:
        paths, cursor, rules = next(self.banned_tokens())
        gains, tokens = (
            self._floats(2, 4).sort(descending=True).values,
            _ints([4, 9, 2, 1], [2, 3, 8, 6]).long(),
        )
        yield gains, gains - 1, tokens, rules, self._floats(1, 2), paths, cursor, self._floats(1, 2, 4, 4)
