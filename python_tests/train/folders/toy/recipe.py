from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from ...data.images import load_image
from ..training.recipe import Recipe
from ..training.settings import Settings
from .predictor import ink


@dataclass(frozen=True)
class ToySettings(Settings):
    power: int = 2


class ToyRecipe(Recipe[tuple[Tensor, int]]):
    settings_type = ToySettings
    defaults: ClassVar = {"learning_rate": 0.1}
    rates: ClassVar = {"heads": 1.0}
    weight_decay, max_gradient_norm = 0, 10

    def part_of(self, name):
        return "heads"

    def example(self, sample, chance, progress=0):
        return ink(load_image(sample.path)), len(sample.instances)

    def weights(self, example):
        return {"count": 1}

    def forward(self, examples):
        inks, counts = zip(*examples, strict=True)
        found = self.module(torch.stack(inks).to(self.model.device))[:, 0]
        return {"count": (found - found.new_tensor(counts)).abs().pow(self.settings.power).sum()}
