"""What the loop needs to know of a family."""

import random
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar, Generic, TypeVar

import torch
from torch import Tensor, nn

from ... import metrics
from ...data.dataset import Dataset, Sample
from ...data.result import Result
from ..predictor import Predictor
from . import lora
from .settings import Settings

Example = TypeVar("Example")

_WARM_UP, _LAST_SHARE = 0.04, 0.01
_LEAST_SHOWN = 0.25  # of the scores of a ranking


class Recipe(nn.Module, ABC, Generic[Example]):
    """Its `forward` gives a batch's losses, so it is what the processes keep in step."""

    settings_type: ClassVar[type[Settings]] = Settings
    lacks: ClassVar[tuple[str, ...]] = ()  # those of its family's `train_options` that it does not take
    defaults: ClassVar[dict[str, Any]] = {}  # where they are not those of `Settings`
    scratch_defaults: ClassVar[dict[str, Any]] = {}  # and where they differ again for random weights
    rates: ClassVar[dict[str, float]]  # of each part of the module, as a share of the learning rate
    unadapted: ClassVar[tuple[str, ...]] = ()  # layers that get no LoRA, by a piece of their names
    trained_whole: ClassVar[tuple[str, ...]] = ()  # new layers, which learn in full beside LoRA
    weight_decay: ClassVar[float]
    max_gradient_norm: ClassVar[float]

    def __init__(self, model: Predictor, dataset: Dataset, settings: Settings) -> None:
        super().__init__()
        if model.quantize:
            raise ValueError(
                "a quantised model has lost its exact weights; load it without quantize to train it"
            )
        self.model, self.module, self.dataset, self.settings = model, model.module, dataset, settings
        self.aids = nn.ModuleDict()  # weights that the run's state keeps, and the model does not
        if unknown := set(settings.frozen) - self.rates.keys():
            raise ValueError(f"{model.family} has no part {min(unknown)!r}; it has {', '.join(self.rates)}")
        for name, parameter in self.module.named_parameters():
            parameter.requires_grad_(self.part_of(name) not in (None, *settings.frozen))
        if not any(parameter.requires_grad for parameter in self.parameters()):
            raise ValueError("every part is frozen, so there is nothing to train")
        if settings.lora:
            lora.adapt(self.module, settings.lora, self.unadapted, self.trained_whole)
        self.found: tuple[Dataset, list[Result]] | None = None  # the boxes of the last validation, to draw

    @abstractmethod
    def part_of(self, name: str) -> str | None:
        """For a parameter's name, a key of `rates`, or None if it is never trained."""

    @abstractmethod
    def example(self, sample: Sample, chance: random.Random, progress: float = 0) -> Example:
        """Reads and augments a sample, with no other randomness. It may run on another thread."""

    @abstractmethod
    def weights(self, example: Example) -> Mapping[str, float]:
        """Its share of what each loss is divided by, such as its number of boxes. The keys never change."""

    @abstractmethod
    def forward(self, examples: Sequence[Example]) -> dict[str, Tensor]:
        """The losses, summed and not averaged."""

    def check(self, dataset: Dataset) -> None:
        """Names what this family cannot learn from, in its own data set, or be tested on, in another."""

    def validate(self, dataset: Dataset) -> dict[str, float]:
        """The figures that the log keeps of held-out data, if the family has any."""
        return {}

    def scored(self, dataset: Dataset, results: Iterable[Result], metric: str) -> dict[str, float]:
        """By a metric of classes. Of the metric box, the log keeps only the headlines."""
        shown: list[Result] = []

        def noted(result: Result) -> Result:
            assert result.boxes is not None and result.labels is not None
            ranked = metric == "box" and result.scores is not None
            kept = [i for i in range(len(result.boxes)) if not ranked or result.scores[i] > _LEAST_SHOWN]  # type: ignore[index]
            scores = None if result.scores is None else result.scores[kept]
            shown.append(
                Result(boxes=result.boxes[kept], scores=scores, labels=[result.labels[i] for i in kept])
            )
            return result

        figures = metrics.score(dataset, map(noted, results), metric)
        self.found = dataset, shown
        return {
            name: x
            for name, x in figures.items()
            if metric != "box" or name in ("mAP", "mAP50") or name.startswith("AP50/")
        }

    def peer_names(self, layer: str) -> list[str]:
        """In the family's own stack, the layers that one of ours stands for, in the order of its outputs."""
        return [layer]

    def micro_batches(self, examples: Sequence[Example], size: int) -> list[Sequence[Example]]:
        """What each forward and backward pass takes. Their losses add up to the batch's."""
        return [examples[first : first + size] for first in range(0, len(examples), size)]

    def schedule(self, part: str, progress: float) -> float:
        """The share of its rate that a part has, as progress goes from 0 to 1."""
        return min(progress / _WARM_UP, _LAST_SHARE + (1 - _LAST_SHARE) * (1 - progress) / (1 - _WARM_UP))

    def optimizer(self) -> torch.optim.Optimizer:
        """Each of its groups names its `part`."""
        return torch.optim.AdamW(self.groups(), betas=(0.9, 0.98), fused=True)

    def learning(self, part: str) -> list[tuple[str, nn.Parameter]]:
        own = ((name, x) for name, x in self.module.named_parameters() if self.part_of(name) == part)
        aids = self.aids.named_parameters("aids") if part == "heads" else ()
        return [(name, x) for name, x in (*own, *aids) if x.requires_grad]

    def groups(self) -> list[dict[str, Any]]:
        """Biases and the gains of norms do not decay."""
        return [
            {"part": part, "params": chosen, "weight_decay": self.weight_decay * matrices}
            for part in self.rates
            for matrices in (True, False)
            if (chosen := [x for _, x in self.learning(part) if (x.ndim > 1) == matrices])
        ]

    def train(self, mode: bool = True) -> "Recipe[Example]":
        """A layer whose weights are all frozen neither drops out nor gathers statistics."""
        super().train(mode)
        for layer in (layer for child in self.children() for layer in child.modules()):
            if {parameter.requires_grad for parameter in layer.parameters()} == {False}:
                layer.eval()
        return self
