"""The size at which Falcon sees an image, and its pixels at that size."""

import math
from dataclasses import dataclass

import torch
from PIL import Image

from ...checks import expect_number
from ..frames import Framed, Look, Picture, frame
from ..steps import Options, Size
from .config import PATCH, FalconConfig

FRAMING_OPTIONS = ("min_image_size", "max_pixels")

_LOOK = Look(Image.Resampling.BICUBIC, (0.5,) * 3, (0.5,) * 3)
_FEWEST_PIXELS = 56 * 56


@dataclass(frozen=True)
class Framing:
    shortest: int
    longest: int
    max_pixels: int

    @classmethod
    def of(cls, options: Options, shortest: int, config: FalconConfig) -> "Framing":
        longest, other = options.get("image_size", (config.max_image_size,) * 2)
        if longest != other:
            raise ValueError("Falcon keeps an image's shape, so image_size is one number: its longest side")
        shortest = options.get("min_image_size", min(shortest, longest))
        # The recipe's limit goes with its own size, and does not undo a larger one that was asked for.
        asked = (longest + PATCH // 2) ** 2 if longest > config.max_image_size else 0
        max_pixels = options.get("max_pixels", max(config.max_pixels, asked))
        expect_number("min_image_size", shortest, PATCH, longest, whole=True)
        expect_number("max_pixels", max_pixels, _FEWEST_PIXELS, whole=True)
        return cls(int(shortest), longest, int(max_pixels))

    def bounded(self, size: Size) -> Size:
        """The first resize. An image that is too large at all is scaled until its long side is the limit."""
        width, height = size
        if self.shortest <= min(size) and max(size) <= self.longest:
            return size
        # Upstream's own order of operations, since each truncation can move a side by a pixel.
        aspect, short = width / height, self.shortest if min(size) < self.shortest else self.longest
        width, height = (short, int(short / aspect)) if width < height else (int(short * aspect), short)
        if width > self.longest:
            width, height = self.longest, int(self.longest / aspect)
        if height > self.longest:
            width, height = int(self.longest * aspect), self.longest
        return max(width, PATCH), max(height, PATCH)  # upstream refuses a thinner strip

    def in_patches(self, size: Size) -> Size:
        """The second resize."""
        width, height = (round(side / PATCH) for side in size)
        if width * height * PATCH**2 > self.max_pixels:
            shrink = math.sqrt(size[0] * size[1] / self.max_pixels)
            width, height = (max(1, math.floor(side / shrink / PATCH)) for side in size)
        elif width * height * PATCH**2 < _FEWEST_PIXELS:
            growth = math.sqrt(_FEWEST_PIXELS / (size[0] * size[1]))
            width, height = (math.ceil(side * growth / PATCH) for side in size)
        return width * PATCH, height * PATCH

    def frame(self, image: Picture, device: torch.device) -> Framed:
        bounded = self.bounded(image.size)
        return frame(image, [bounded, self.in_patches(bounded)], _LOOK, device).keyed()
