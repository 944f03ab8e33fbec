"""Falcon Perception's upsampler."""

from typing import Any

import torch

from ...reference.upsampler import CHANNELS, GROUPS, TAPS
from .source import Cases, Source


class UpsamplerSamples(Source):
    def _norm(self) -> tuple[Any, ...]:
        return self._floats(2, GROUPS).exp(), *self._x(2, CHANNELS), 1e-5

    def pixel_linear(self) -> Cases:
        def weight() -> torch.Tensor:
            return self._x(CHANNELS, CHANNELS) / 8

        into, x, residual = self._x(3, 7, 10, CHANNELS)
        yield into, x, weight(), *self._norm(), residual, None, self._floats(10, 2, 2, CHANNELS)
        colours, stem = self._floats(2, 3, 3), self._floats(3, CHANNELS)
        yield self._x(2, 3, CHANNELS), colours, weight(), None, None, None, 0.0, colours, stem, None

    def pixel_pool(self) -> Cases:
        yield self._x(3, 15, CHANNELS), *self._norm(), self._x(3, 15, CHANNELS), 3

    def unify_features(self) -> Cases:
        yield self._x(2, 3, 12), self._x(CHANNELS, TAPS, TAPS) * 4

    def local_attention(self) -> Cases:
        for dim, width in (32, 64), (8, 5):
            yield self._x(4, 9, 1, dim), self._x(10, 10, 1, dim), self._x(10, 10, 1, width), 20

    def local_logits(self) -> Cases:
        for dim, width in (32, 32), (8, 5):
            yield self._x(4, 5, 2, dim), self._x(10, 10, 2, dim), self._x(10, 10, 2, width), 20, 3
