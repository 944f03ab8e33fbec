"""The size at which DETR and its kin see an image, and their boxes."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ...nn import kinds
from ...nn.resnet import ResNet
from ...ops.backend import on_gpu
from ...runtime import gate
from ...runtime.device import Row, bucket
from ...runtime.replay import Input
from ..config import Preprocessing
from ..detector import Detector
from ..frames import Framed, Picture, canvas, frame
from ..steps import MAX_IMAGE_SIDE, Options, Plan, Size

_SMALL, _GRAINS = 320, (64, 160)  # of a side of a GPU's canvas, up to and above that length


class DetrLike(Detector[Plan, Framed, Tensor, Row]):
    options = ("threshold",)

    def __init__(self, preprocessing: Preprocessing) -> None:
        self.preprocessing = preprocessing
        resized(preprocessing.size, (1, 1))  # refuses a bad rule now, not at first use

    def seen_size(self, size: Size) -> Size:
        """Of an image, by default."""
        if self.preprocessing.do_resize:
            return resized(self.preprocessing.size, size)
        if max(size) > MAX_IMAGE_SIDE:
            raise ValueError(
                f"this checkpoint does not resize images, and a side can be at most {MAX_IMAGE_SIDE}, "
                f"not {max(size)}; give image_size"
            )
        return size

    def _frame_options(self, size: Size, options: Options) -> Options:
        return {"image_size": options.get("image_size") or self.seen_size(size)}

    def _frame(self, image: Picture, options: Options) -> Framed:
        size = self._frame_options(image.size, options)["image_size"]
        return frame(image, [size], self.preprocessing.look, self.device)

    _frame_on_device = _frame

    def _pads(self) -> bool:
        """Whether images of similar sizes share a canvas, so that a GPU gets batches and few graphs."""
        state = self._state
        if state is None or not (state.plain and on_gpu(state.graphs.device)) or self.preprocessing.pad_size:
            return False
        return state.verdict(_takes_padding)

    def _canvas_for(self, framed: Framed) -> Size:
        if pad := self.preprocessing.pad_size:
            return max(pad["width"], framed.size[0]), max(pad["height"], framed.size[1])
        width, height = (side + -side % _GRAINS[side > _SMALL] for side in framed.size)
        return width, height

    def _inputs(self, frames: Sequence[Framed], padded: bool) -> list[Input]:
        """The pixels of frames that share a canvas and, if it is `padded`, their extents."""
        count = bucket(len(frames), self.device)
        size = self._canvas_for(frames[0]) if padded or self.preprocessing.pad_size else frames[0].size
        pixels = canvas(frames, (count, *size[::-1]), self.dtype, self.device).movedim(3, 1)
        extents = [each.size[::-1] for each in frames]
        return [pixels, np.array(extents + extents[-1:] * (count - len(frames)))] if padded else [pixels]


def _takes_padding(module: nn.Module) -> bool:
    pointwise = gate.matches(module.input_projection, kinds.POINTWISE)
    return pointwise and isinstance(module.backbone, ResNet) and module.backbone.takes_padding()


def resized(rule: Any, size: Size) -> Size:
    """By transformers' `size`: the shorter side gets its length, unless the longer would pass its own."""
    rule = rule if isinstance(rule, dict) else {"shortest_edge": rule}
    if rule.get("width"):
        return rule["width"], rule["height"]
    if rule.get("max_width"):
        scale = min(rule["max_width"] / size[0], rule["max_height"] / size[1])
        return max(1, int(size[0] * scale)), max(1, int(size[1] * scale))
    short, long = sorted(size)
    wanted, longest = rule.get("shortest_edge") or float("inf"), rule.get("longest_edge") or 1333
    if long / short * wanted > longest:
        wanted = longest * short / long
    sides = (short, long) if round(wanted) == short else (max(1, round(wanted)), int(wanted * long / short))
    return sides if size[0] <= size[1] else sides[::-1]


def corners(boxes: Tensor) -> Tensor:
    """From centre x, centre y, width and height to x1, y1, x2, y2."""
    centres, sides = boxes.chunk(2, -1)
    return torch.cat([centres - sides / 2, centres + sides / 2], -1)
