"""Mirrors an image and its labels alike."""

import random
from dataclasses import dataclass

import torch
from PIL import Image
from torch import Tensor

from ...data.dataset import Instance, Sample
from .settings import FLIPS


@dataclass(frozen=True)
class Flip:
    size: tuple[int, int]
    axes: tuple[int, ...] = ()  # 0 is x

    @classmethod
    def drawn(cls, flips: str, sample: Sample, chance: random.Random) -> "Flip":
        """A flip would falsify "on the left", and any text."""
        if sample.caption is not None or any(each.text is not None for each in sample.instances):
            return cls(sample.size)
        return cls(sample.size, tuple(axis for axis in range(FLIPS.index(flips)) if chance.random() < 0.5))

    def image(self, image: Image.Image) -> Image.Image:
        for axis in self.axes:
            image = image.transpose(Image.Transpose(axis))
        return image

    def maps(self, x: Tensor) -> Tensor:
        """Of [..., height, width]."""
        return x.flip([-1 - axis for axis in self.axes])

    def points(self, points: Tensor) -> Tensor:
        """Of [..., 2] in pixels, which are also moved onto the image."""
        size, mirrored = torch.tensor(self.size), torch.tensor([0 in self.axes, 1 in self.axes])
        return torch.where(mirrored, size - points, points).clamp(min=0).minimum(size)

    def boxes(self, instances: list[Instance]) -> Tensor:
        corners = self.points(torch.tensor([each.box for each in instances]).view(-1, 2, 2).float())
        return corners.sort(1).values.flatten(1)
