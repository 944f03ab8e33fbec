"""What the loop needs to know of a family."""

import random
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

from torch import Tensor, nn

from ..data.dataset import Dataset, Sample
from ..models.predictor import Predictor
from .settings import Settings


class Recipe(nn.Module, ABC):
    """Its `forward` gives a batch's losses, so it is what the processes keep in step."""

    rates: ClassVar[dict[str, float]]  # of each part of the module, as a share of the learning rate
    weight_decay: ClassVar[float]
    max_gradient_norm: ClassVar[float]

    def __init__(self, model: Predictor, dataset: Dataset, settings: Settings) -> None:
        super().__init__()
        self.model, self.module, self.dataset, self.settings = model, model.module, dataset, settings
        if unknown := set(settings.frozen) - self.rates.keys():
            raise ValueError(f"{model.family} has no part {min(unknown)!r}; it has {', '.join(self.rates)}")
        for name, parameter in self.module.named_parameters():
            parameter.requires_grad_(self.part_of(name) not in (None, *settings.frozen))
        if not any(parameter.requires_grad for parameter in self.parameters()):
            raise ValueError("every part is frozen, so there is nothing to train")

    @abstractmethod
    def part_of(self, name: str) -> str | None:
        """For a parameter's name, a key of `rates`, or None if it is never trained."""

    @abstractmethod
    def schedule(self, part: str, progress: float) -> float:
        """The share of its rate that a part has, as progress goes from 0 to 1."""

    @abstractmethod
    def check(self, training: Dataset, validation: Dataset | None) -> None:
        """Names what this family cannot learn from or be tested on."""

    @abstractmethod
    def example(self, sample: Sample, chance: random.Random) -> Any:
        """Reads and augments a sample, with no other randomness. It may run on another thread."""

    @abstractmethod
    def weight(self, example: Any) -> float:
        """Its share of what the losses are divided by, such as its number of boxes."""

    @abstractmethod
    def forward(self, examples: Sequence[Any]) -> dict[str, Tensor]:
        """The losses, summed and not averaged."""

    @abstractmethod
    def validate(self, dataset: Dataset) -> dict[str, float]: ...

    def train(self, mode: bool = True) -> "Recipe":
        """A layer whose weights are all frozen neither drops out nor gathers statistics."""
        super().train(mode)
        for layer in self.modules():
            if {parameter.requires_grad for parameter in layer.parameters()} == {False}:
                layer.eval()
        return self
