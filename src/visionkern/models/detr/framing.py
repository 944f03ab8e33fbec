"""The size at which DETR and its kin see an image, and their boxes."""

from typing import Any

import torch
from PIL import Image
from torch import Tensor

from ..config import Preprocessing
from ..predictor import Predictor
from ..steps import MAX_IMAGE_SIDE, Options, Output, Plan, Size


class DetrLike(Predictor[Plan, Image.Image, Tensor, Output]):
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

    def _frame(self, image: Image.Image, options: Options) -> Image.Image:
        return self.preprocessing.resize(image, self._frame_options(image.size, options)["image_size"])

    def _pixels(self, framed: Image.Image) -> Tensor:
        return self.preprocessing.apply(framed, framed.size).to(self.device, self.dtype)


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
