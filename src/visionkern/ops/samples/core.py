"""Attention, the cache, Florence-2's glue and the search."""

from itertools import islice
from typing import ClassVar

import torch

from ...reference.beams import Rules
from .source import Cases, Source, ints

_HEAD_SIZES = 32, 64, 128, 20


class CoreSamples(Source):
    dtypes: ClassVar = {
        "quantize_coords": (torch.float32,),
        "dequantize_coords": (torch.int64,),
        "checksum": (torch.uint8,),
        "banned_tokens": (torch.int32,),
        "advance_beams": (torch.float32,),
    }

    def window_attention(self) -> Cases:
        for dim, window in (32, 12), *((dim, 5) for dim in _HEAD_SIZES):
            yield *self._x(3, 1, window + 1, window, 1, dim), window, None, *self._x(2, 1, dim)

    def channel_attention(self) -> Cases:
        for dim in _HEAD_SIZES:
            yield *self._x(3, 1, 530, 1, dim), None

    def hybrid_attention(self) -> Cases:
        ranges = ints(*([[0, 70], [75, 80 + i]] for i in range(40)), [[0, 0], [120, 125]])
        for dim, width in *zip(_HEAD_SIZES, _HEAD_SIZES, strict=True), (64, 32):
            qkv = self._x(41, 2, dim), self._x(125, 1, dim), self._x(125, 1, width)
            yield *qkv, ranges, None, self._floats(2), self._floats(41, 3) > 0

    def window_attention_backward(self) -> Cases:
        for q, *rest in islice(self.window_attention(), 1, None):
            yield self._x(*q.shape), q, *rest

    def channel_attention_backward(self) -> Cases:
        for q, *rest in self.channel_attention():
            yield self._x(*q.shape), q, *rest

    def hybrid_attention_backward(self) -> Cases:
        for q, k, v, *rest in islice(self.hybrid_attention(), len(_HEAD_SIZES)):
            yield self._x(*q.shape[:2], v.shape[2]), self._floats(*q.shape[:2]), q, k, v, *rest

    def paged_attention(self) -> Cases:
        tables = ints([2, 0], [1, 0]), ints(270, 70), ints(0, 3, 23), ints(270, 60)
        for dim in _HEAD_SIZES:
            caches = self._x(3, 150, 2, dim), self._x(3, 150, 1, dim)
            yield self._x(23, 2, dim), *caches, *tables, None, self._floats(2)

    def append_kv(self) -> Cases:
        for dim in 8, 5:
            yield *self._x(2, 3, 2, dim), *self._x(2, 4, 3, 2, dim), ints(7, -1, 2)

    def copy_pages(self) -> Cases:
        for dim in 8, 5:
            yield *self._x(2, 4, 3, 2, dim), ints(0, 0), ints(3, 1)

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

    def int8_linear(self) -> Cases:
        for x, weight, bias, activation in self.few_row_linear():
            steps = (weight * 40).clamp(-127, 127).to(torch.int8)
            yield x, steps, self._floats(20) / 40, bias, self._x(11, 20), activation, False

    def convolve(self) -> Cases:
        for inputs in 72, 3:
            for residual in self._x(1, 10, 8, 20), self._x(1, 5, 4, 20):
                out, shortcut = self._x(2, 1, 10, 8, 20)
                operands = self._x(1, 10, 8, inputs), self._x(20, 3, 3, inputs), *self._floats(2, 20)
                yield out, *operands, residual, shortcut, 1, 1, "silu"

    def checksum(self) -> Cases:
        data = (self._floats(70_003).sigmoid() * 256).byte()
        yield from ((data,), (data[1:30],))

    def top_tokens(self) -> Cases:
        logits = self._x(2, 2500)
        yield logits, logits.topk(3).indices[:, ::2], 4

    def banned_tokens(self) -> Cases:
        paths = ints([[[2, 5, 6, 5, 0], [2, 5, 5, 7, 0]], [[0, 1, 3, 5, 7], [0, 2, 4, 6, 8]]])
        yield paths, ints([[5, 7], [3, 3], [5, 6], [4, 4]]), ints(Rules(2, 5, 4, 2, 0, 2, -1, -1))

    def advance_beams(self) -> Cases:
        paths, cursor, rules = next(self.banned_tokens())
        gains, tokens = (
            self._floats(2, 4).sort(descending=True).values,
            ints([4, 9, 2, 1], [2, 3, 8, 6]).long(),
        )
        yield gains, gains - 1, tokens, rules, self._floats(1, 2), paths, cursor, self._floats(1, 2, 4, 4)
