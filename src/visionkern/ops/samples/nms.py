"""Non-maximum suppression of boxes."""

from typing import ClassVar

import torch
from torch import Tensor

from .source import Cases, Source


class NmsSamples(Source):
    dtypes: ClassVar = {"batched_nms": (torch.float32,), "detection_nms": (torch.float32,)}

    def batched_nms(self) -> Cases:
        yield self._boxes(70), self._floats(70), self._floats(70).long(), 0.5
        yield self._boxes(2100), self._floats(2100).round(), None, 0.3  # two tiles to merge, and two rounds

    def detection_nms(self) -> Cases:
        for dtype, classes, most in (torch.float32, 3, 4), (torch.float16, 20, 30), (torch.bfloat16, 130, 9):
            boxes, scores = self._boxes(2, 20), self._floats(2, 20, classes).sigmoid().to(dtype)
            for multi_label in False, True:
                yield boxes, scores, None, 0.1, 0.4, most, 50, multi_label, dtype == torch.float16
        ids = self._floats(2, 40).int()
        yield self._boxes(2, 40), self._floats(2, 40, 1), ids, -0.5, 0.4, 20, 30, False, False

    def _boxes(self, *shape: int) -> Tensor:
        """Most of them overlap."""
        corners = self._floats(*shape, 4)
        corners[..., 2:] += 5
        return corners
