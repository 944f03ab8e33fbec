"""How YOLO-World is trained."""

import random
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from ... import metrics
from ...checks import expect_number
from ...data.dataset import Dataset, Sample, folded
from ...data.images import load_image
from ..training.flips import Flip
from ..training.phrases import Phrases
from ..training.recipe import Recipe
from ..training.settings import Settings
from ..training.validation import expect_phrases, finding, has_classes
from .framing import Letterbox
from .losses import WEIGHTS, Truths, losses
from .mosaic import composed
from .predictor import YoloWorldPredictor
from .vocabulary import BACKGROUND

_MOSAIC_ENDS = 0.85  # of the run, so that it ends on whole images


class Example(NamedTuple):
    pixels: Tensor  # [height, width, 3]
    texts: list[str]
    truths: Truths


@dataclass(frozen=True)
class YoloWorldSettings(Settings):
    mosaic: float = 1
    scale: float = 0.5
    model_box_weight: float | None = None  # the paper's λ_I, for model-labelled images

    def __post_init__(self) -> None:
        super().__post_init__()
        expect_number("mosaic", self.mosaic, 0, 1)
        expect_number("scale", self.scale, 0, 0.9)
        expect_number("model box weight", self.model_box_weight or 0, 0, 1)


class YoloWorldRecipe(Recipe[Example]):
    settings_type = YoloWorldSettings
    defaults: ClassVar = {"learning_rate": 2e-4, "flips": "horizontal", "queries": 80}
    scratch_defaults: ClassVar = {"learning_rate": 2e-3}
    rates: ClassVar = {"backbone": 1.0, "neck": 1.0, "heads": 1.0}
    weight_decay, max_gradient_norm = 0.05, 10

    model: YoloWorldPredictor
    settings: YoloWorldSettings

    def __init__(self, model: YoloWorldPredictor, dataset: Dataset, settings: YoloWorldSettings) -> None:
        module = model.module
        if module.texts is not None:
            raise ValueError("this model's vocabulary is folded in; train the model that it was made from")
        super().__init__(model, dataset, settings)
        bounds = settings.image_size or (module.config.image_size,) * 2
        self._size = Letterbox.around(bounds, bounds, "full").canvas
        module.config = replace(module.config, image_size=max(self._size))
        self._phrases = Phrases(dataset)
        self._synonyms = {folded(each.phrase): each.synonyms for each in dataset.categories if each.synonyms}
        texts = {*self._phrases.of_captions}
        if any(sample.caption is None for sample in dataset.samples) and self._phrases.classes:
            model.set_vocabulary(self._phrases.classes)
            texts.update(self._phrases.classes)
        # The paper's 0 counts on other images to teach the boxes.
        alone = all(sample.model_labelled for sample in dataset.samples)
        self._trust = float(alone) if settings.model_box_weight is None else settings.model_box_weight
        self._count = min(settings.queries, len(texts))

    def part_of(self, name: str) -> str:
        return part if (part := name.partition(".")[0]) in self.rates else "neck"

    def check(self, dataset: Dataset) -> None:
        phrases = expect_phrases(dataset)
        # The longest are those that the encoder may refuse.
        self.model.embed(sorted(phrases.of_captions or phrases.classes, key=len)[-64:])
        if dataset is not self.dataset and has_classes(dataset):
            metrics.prepare(dataset, "box")

    def example(self, sample: Sample, chance: random.Random, progress: float = 0) -> Example:
        settings, samples = self.settings, [sample]
        if progress < _MOSAIC_ENDS and chance.random() < settings.mosaic:
            samples += chance.choices(self.dataset.samples, k=3)
            chance.shuffle(samples)
        images, boxes, rows = [], [], []
        for index, each in enumerate(samples):
            flip, present = Flip.drawn(settings.flips, each, chance), self._phrases.present(each)
            images.append(flip.image(load_image(each.path)))
            boxes.append(flip.boxes([instance for group in present.values() for instance in group]))
            trust = self._trust if each.model_labelled else 1.0
            rows += [(index, text, trust) for text, group in present.items() for _ in group]
        owners = torch.tensor([index for index, _, _ in rows], dtype=torch.int64)
        pixels, placed, seen = composed(images, torch.cat(boxes), owners, self._size, settings.scale, chance)
        shown = [i for i in range(len(rows)) if seen[i]]
        texts = self._vocabulary(samples, [rows[i][1] for i in shown], chance)
        places = {text: place for place, text in enumerate(texts)}
        kept = [i for i in shown if rows[i][1] in places]
        truths = Truths(
            placed[kept],
            torch.tensor([places[rows[i][1]] for i in kept], dtype=torch.int64),
            torch.tensor([rows[i][2] for i in kept]),
        )
        texts = [chance.choice((text, *self._synonyms.get(folded(text), ()))) for text in texts]
        return Example(pixels, texts, truths)

    def weights(self, example: Example) -> dict[str, float]:
        return dict.fromkeys(WEIGHTS, 1)

    def forward(self, examples: Sequence[Example]) -> dict[str, Tensor]:
        module, device = self.model.module, self.model.device
        texts = self.model.embed([text for example in examples for text in example.texts]).to(device)
        pixels = torch.stack([example.pixels for example in examples]).to(device).movedim(3, 1)
        levels = module(pixels, texts.unflatten(0, (len(examples), -1)), raw=True)
        with torch.autocast(device.type, enabled=False):
            return losses(levels, [Truths(*(x.to(device) for x in each.truths)) for each in examples])

    def validate(self, dataset: Dataset) -> dict[str, float]:
        if not has_classes(dataset):
            return finding(self, dataset)
        return self.scored(dataset, metrics.predict(self.model, dataset, "box"), "box")

    def _vocabulary(self, samples: list[Sample], shown: list[str], chance: random.Random) -> list[str]:
        """The online vocabulary: what the canvas shows, then what it lacks, then blanks."""
        texts = list(dict.fromkeys(shown))
        texts = chance.sample(texts, min(len(texts), self._count))
        # A class that was cropped away is as absent as any.
        present = (text for each in samples for text in self._phrases.present(each))
        cropped = dict.fromkeys(text for text in present if text not in shown)
        texts += [*cropped, *self._phrases.absent(samples, self._count - len(texts), chance)]
        texts = texts[: self._count]
        chance.shuffle(texts)
        return texts + [BACKGROUND] * (self._count - len(texts))
