"""The letterbox: an image is scaled to fit, and centred on a grey canvas."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ...ops import resize
from ...reference.detection import PADDING
from ..steps import Size
from .config import STRIDES

CANVASES = ("fitted", "full")


@dataclass(frozen=True)
class Letterbox:
    size: Size  # of the image
    scaled: Size
    canvas: Size

    @classmethod
    def around(cls, size: Size, bounds: Size, canvas: str) -> "Letterbox":
        """A "fitted" canvas is the least that holds the scaled image, and a "full" one fills the bounds."""
        bounds = _whole_cells(bounds)
        ratio = min(bounds[0] / size[0], bounds[1] / size[1])
        scaled = max(1, round(size[0] * ratio)), max(1, round(size[1] * ratio))
        return cls(size, scaled, _whole_cells(scaled) if canvas == "fitted" else bounds)

    @property
    def corner(self) -> tuple[int, int]:
        return (self.canvas[0] - self.scaled[0]) // 2, (self.canvas[1] - self.scaled[1]) // 2

    def to_image(self, boxes: Tensor) -> Tensor:
        """From the canvas's pixels to the image's, clipped to it."""
        pairs = self.corner, self.scaled, self.size
        corner, scaled, size = torch.tensor([pair * 2 for pair in pairs], dtype=torch.float32)
        return ((boxes - corner) / (scaled / size)).clamp_(min=0).minimum(size)


def _whole_cells(size: Size) -> Size:
    return size[0] + -size[0] % STRIDES[-1], size[1] + -size[1] % STRIDES[-1]


def paint(canvas: Tensor, image: Tensor, left: int, top: int, width: int, height: int) -> None:
    """Resizes a contiguous uint8 image as OpenCV does, onto a grey canvas. All is divided by 255."""
    layout = resize.layout_of(image, left, top, width, height)
    levels = (torch.arange(256, device="cpu") / 255).repeat(3, 1).to(image.device)
    resize.resize(canvas[None], image.flatten(), layout, "opencv", levels, PADDING / 255)
