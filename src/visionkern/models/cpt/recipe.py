"""Few-shot tuning: the scorer learns to say the right region's colour, or "none"."""

import math
import random
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from ...checks import expect_number
from ...data.dataset import Dataset, Sample
from ...data.images import load_image
from ...nn.quantized import QuantizedLinear
from ..training import settings as training
from ..training.recipe import Recipe
from .examples import RIGHT_IOU, Example, read_examples
from .painting import groups_of, tinted_copy
from .predictor import CPT
from .scorer import Scorer, ask, in_halves
from .settings import Cloze, Settings

_WARM_UP = 0.1  # of the steps
_COPIES_AT_ONCE = 4  # bounds the activations that are kept for one backward pass

Lesson = tuple[list[int], int]  # a copy's regions, and its answer's place in `Settings.words`


class Drawn(NamedTuple):
    example: Example
    lessons: list[Lesson]


@dataclass(frozen=True)
class Tuning(training.Settings):
    def __post_init__(self) -> None:
        """Under the names and bounds of `tune`'s arguments."""
        for name, low in ("steps", 1), ("batch_size", 1), ("seed", 0):
            expect_number(name, getattr(self, name), low, 2**32, whole=True)
        expect_number("learning_rate", self.learning_rate, 0, 1)


class CptRecipe(Recipe[Drawn]):
    settings_type = Tuning
    rates: ClassVar = {"scorer": 1.0}
    weight_decay, max_gradient_norm = 0.01, math.inf

    model: CPT

    def __init__(
        self,
        model: CPT,
        samples: Dataset | Iterable[Sample],
        settings: Tuning,
        regions: Mapping[Any, Any] | None = None,
        shots: int | None = None,
    ) -> None:
        _expect_trainable(model)
        tints = replace(model.settings, contrast=True)
        examples = read_examples(model, samples, regions, tints, shots, int(settings.seed))
        if all((example.ious > RIGHT_IOU).all() for example in examples):
            raise ValueError(
                "every region is a right answer, which teaches nothing; give regions= or a detector that "
                "also finds the other objects"
            )
        # A batch counts expressions, so each is a sample of its own.
        listed = tuple(Sample(index, each.path, each.size, ()) for index, each in enumerate(examples))
        settings = replace(settings, batch_size=min(int(settings.batch_size), len(examples)))
        super().__init__(model, Dataset("expressions", listed, ()), settings)
        self.tints, self._examples = tints, dict(zip((x.id for x in listed), examples, strict=True))

    def part_of(self, name: str) -> str | None:
        return "scorer" if self.module.get_parameter(name).requires_grad else None

    def schedule(self, part: str, progress: float) -> float:
        return _rate(int(progress * self.settings.steps), self.settings.steps)

    def optimizer(self) -> torch.optim.Optimizer:
        group = {"part": "scorer", "params": [x for _, x in self.learning("scorer")]}
        return torch.optim.AdamW([group], betas=(0.9, 0.98), weight_decay=self.weight_decay)

    def example(self, sample: Sample, chance: random.Random, progress: float = 0) -> Drawn:
        return Drawn(example := self._examples[sample.id], lessons(example, self.tints, chance))

    def weights(self, example: Drawn) -> dict[str, float]:
        return {"colour": len(example.lessons)}

    def micro_batches(self, examples: Sequence[Drawn], size: int) -> list[Sequence[Drawn]]:
        return [
            [Drawn(example, own[first : first + _COPIES_AT_ONCE])]
            for example, own in examples
            for first in range(0, len(own), _COPIES_AT_ONCE)
        ]

    def forward(self, examples: Sequence[Drawn]) -> dict[str, Tensor]:
        losses = []
        for example, own in examples:
            image, answers = load_image(example.path), [answer for _, answer in own]
            copies = [tinted_copy(image, example.regions[members], self.tints) for members, _ in own]
            losses.append(_loss(self.model.scorer, copies, example.text, self.tints.words, answers))
        if not (loss := torch.stack(losses).sum()).isfinite():
            raise FloatingPointError("the loss is not finite; reload the scorer and lower learning_rate")
        if not loss.requires_grad:
            raise TypeError("the scorer's logits have no gradient; it must not detach them or use no_grad")
        return {"colour": loss}


def _expect_trainable(model: CPT) -> None:
    if any(isinstance(layer, QuantizedLinear) for layer in model.module.modules()):
        raise ValueError("a quantised scorer has lost its exact weights; load it without quantize to tune it")
    parameters = [parameter for parameter in model.module.parameters() if parameter.requires_grad]
    if not parameters:
        raise TypeError("only a scorer that is a torch.nn.Module with trainable parameters can be tuned")
    if narrow := [parameter.dtype for parameter in parameters if parameter.element_size() < 4]:
        raise ValueError(f"steps this small are lost in {narrow[0]}; load the scorer in torch.float32")


def lessons(example: Example, settings: Settings, chance: random.Random) -> list[Lesson]:
    """Every copy that holds a right region, and as many of the others, or one if none does."""
    # A new order each time, or a region would always have the same colour.
    order = chance.sample(range(len(example.regions)), len(example.regions))
    positives, negatives = [], []
    for places in groups_of(example.regions[order], settings):
        members = [order[place] for place in places]
        iou, best = example.ious[members].max(0)
        if iou > RIGHT_IOU:
            positives.append((members, int(best)))
        else:
            negatives.append((members, len(settings.palette)))
    return positives + chance.sample(negatives, min(len(negatives), max(1, len(positives))))


def _rate(step: int, steps: int) -> float:
    warm = max(1, round(_WARM_UP * steps))
    return min((step + 1) / warm, (steps - step) / max(1, steps - warm))


def _loss(
    scorer: Scorer, copies: list[Image.Image], text: Cloze, words: list[str], answers: list[int]
) -> Tensor:
    """Cross-entropy over the whole vocabulary, or over the words where the scorer must be called whole."""
    if in_halves(scorer):
        logits, ids = scorer.logits(scorer.encode(copies), text), scorer.word_ids(text, words)
        answers = [ids[answer] for answer in answers]
    else:
        logits = ask(scorer, copies, [text], words)[0]
    return F.cross_entropy(logits, torch.tensor(answers, device=logits.device), reduction="sum")
