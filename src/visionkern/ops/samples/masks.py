"""Fourier features and instance masks."""

from typing import ClassVar

import torch
from torch import Tensor

from ..checks import FLOATS
from .source import Cases, Source


class MaskSamples(Source):
    dtypes: ClassVar = {"fourier_encode": (torch.float32,), "mask_nms": (torch.bool, torch.uint8)}

    def fourier_encode(self) -> Cases:
        for dtype in FLOATS:
            yield self._floats(3, 2), self._floats(130, 2).to(dtype)

    def mask_logits(self) -> Cases:
        for instances, width, channels in (5, 4, 72), (35, 5, 40), (3, 5, 36), (3, 4, 7):
            yield self._x(instances, channels), self._x(9, width, channels)

    def binarize_masks(self) -> Cases:
        for width, packed in (15, True), (15, False), (24, False):
            yield self._whole(2, 5, 6), width, 10, 0.3, packed

    def decode_masks(self) -> Cases:
        for instances, width, channels in (3, 6, 8), (33, 3, 8), (2, 6, 3):
            yield self._whole(instances, channels), self._whole(2, width, channels), 15, 4, 0.3, True

    def mask_nms(self) -> Cases:
        for count, width in (35, 8), (4, 7):
            bits = (self._floats(count, 2, width) * 1000).long()
            masks = bits > 0 if self._dtype == torch.bool else bits.to(torch.uint8)
            yield masks, self._floats(count).argsort(), 0.4

    def _whole(self, *shape: int) -> Tensor:
        """Resized as above, these are multiples of 1/40 or 1/32, and none is near the threshold."""
        return self._x(*shape).round()
