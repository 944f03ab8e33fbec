"""How DETR is fine-tuned, and what DQ-DETR's training shares with it."""

import math
import random
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any, ClassVar, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from ... import metrics
from ...data.dataset import Dataset, Instance, Sample, folded
from ...data.images import load_image
from ...nn.transformer import PostNormLayer
from ..training.phrases import Phrases
from ..training.recipe import Recipe
from ..training.settings import FLIPS, Settings
from ..training.validation import expect_phrases, has_classes
from .framing import DetrLike, resized
from .losses import WEIGHTS, Targets, losses
from .modules import Prediction
from .predictor import DetrPredictor
from .weights import peer_name

Example = TypeVar("Example")

_SHORT_SIDES = range(480, 801, 32)
_CACHE_BYTES = 4 << 30
_NO_OBJECT_WEIGHT = 0.1


class Seen(NamedTuple):
    key: Hashable  # of the pixels
    pixels: Tensor
    targets: Targets


def centred(sample: Sample) -> tuple[Tensor, list[Instance]]:
    """Its boxes as `Targets` has them, and their instances. Crowds and empty boxes teach nothing."""
    boxes, kept = [torch.empty(0, 4)], []
    for instance in sample.instances:
        low, high = (torch.tensor([instance.box]) / torch.tensor(sample.size * 2)).clamp(0, 1).chunk(2, 1)
        if not instance.crowd and (low < high).all():
            boxes.append(torch.cat([(low + high) / 2, high - low], 1))
            kept.append(instance)
    return torch.cat(boxes), kept


class DetrLikeRecipe(Recipe[Example]):
    weight_decay, max_gradient_norm = 1e-4, 0.1

    model: DetrLike[Any]

    def __init__(self, model: DetrLike[Any], dataset: Dataset, settings: Settings) -> None:
        super().__init__(model, dataset, settings)
        module: Any = model.module
        module.config = replace(module.config, dropout=settings.dropout)
        for layer in module.modules():
            if isinstance(layer, PostNormLayer):
                layer.dropout = settings.dropout
        if settings.image_size:
            size = dict(zip(("width", "height"), settings.image_size, strict=True))
            model.preprocessing = replace(model.preprocessing, size=size)
        rule = model.preprocessing.size
        self._size = resized(rule, (1, 1)) if isinstance(rule, dict) and rule.get("width") else None
        self._features: dict[Hashable, Tensor] = {}

    def _is_fixed(self, name: str) -> bool:
        return name.startswith(("backbone.conv1.", "backbone.layer1."))  # as in the paper

    def _seen(self, sample: Sample, targets: Targets, chance: random.Random) -> Seen:
        size = self._size or resized(chance.choice(_SHORT_SIDES), sample.size)
        pixels = self.model.preprocessing.apply(load_image(sample.path), size)
        axes = [axis for axis in range(FLIPS.index(self.settings.flips)) if chance.random() < 0.5]
        for axis in axes:
            pixels, targets.boxes[:, axis] = pixels.flip(3 - axis), 1 - targets.boxes[:, axis]
        return Seen((sample.path, *axes), pixels, targets)

    def _backbone(self, seen: Seen) -> Tensor:
        """A frozen one runs once for each picture, while there is room."""
        device, backbone = self.model.device, self.module.get_submodule("backbone")
        if "backbone" not in self.settings.frozen:
            return backbone(seen.pixels.to(device))[0]
        if seen.key in self._features:
            return self._features[seen.key].to(device)
        with torch.no_grad():
            features = backbone(seen.pixels.to(device))[0]
        if self._size and (len(self._features) + 1) * features.nbytes <= _CACHE_BYTES:
            self._features[seen.key] = features.cpu()
        return features

    def _losses(
        self, predictions: Sequence[Prediction], seen: Sequence[Seen], unmatched: float
    ) -> list[Tensor]:
        """The sums, in the order of `WEIGHTS`."""
        module: Any = self.module
        device = self.model.device
        with torch.autocast(device.type, enabled=False):
            found = [
                losses(
                    own, Targets(*(x.to(device) for x in each.targets)), module.config.num_queries, unmatched
                )
                for own, each in zip(predictions, seen, strict=True)
            ]
        return [torch.stack([each[name] for each in found]).sum() for name in WEIGHTS]


class DetrRecipe(DetrLikeRecipe[Seen]):
    rates: ClassVar = {"backbone": 0.1, "encoder": 1.0, "decoder": 1.0, "heads": 5.0}
    defaults: ClassVar = {"flips": "horizontal"}
    unadapted = "backbone.", "class_labels_classifier"
    trained_whole = ("class_labels_classifier",)
    _LOSSES = "class", "l1", "giou"

    model: DetrPredictor

    def __init__(self, model: DetrPredictor, dataset: Dataset, settings: Settings) -> None:
        self.check_kind(dataset)
        phrases = Phrases(dataset)
        _take_classes(model, phrases.classes)
        model.preprocessing = replace(model.preprocessing, do_resize=True, pad_size=None)
        if settings.lora:  # transformers has two sets of names for it, so no adapter would fit both
            settings = replace(settings, frozen=tuple(sorted({*settings.frozen, "backbone"})))
        super().__init__(model, dataset, settings)
        self._phrases, self._columns = phrases, {name: i for i, name in enumerate(phrases.classes)}

    @staticmethod
    def check_kind(dataset: Dataset) -> None:
        if not has_classes(dataset):
            raise ValueError(
                f"{dataset.source} has captions, and DETR learns categories; train dq-detr on it"
            )
        expect_phrases(dataset)

    def check(self, dataset: Dataset) -> None:
        self.check_kind(dataset)
        if dataset is not self.dataset:
            metrics.prepare(dataset, "box")
            known = {folded(name) for name in self._columns}
            if unknown := [x.phrase for x in dataset.categories if folded(x.phrase) not in known]:
                raise ValueError(
                    f"{dataset.source} has the class {unknown[0]!r}, which the training data lacks"
                )

    def part_of(self, name: str) -> str | None:
        part = name.partition(".")[0].removesuffix("_norm").replace("input_projection", "encoder")
        return None if self._is_fixed(name) else part if part in self.rates else "heads"

    def peer_names(self, layer: str) -> list[str]:
        return [peer_name(layer)]

    def example(self, sample: Sample, chance: random.Random, progress: float = 0) -> Seen:
        boxes, instances = centred(sample)
        ids = torch.tensor(
            [self._columns[str(self._phrases.of(x, sample))] for x in instances], dtype=torch.int64
        )
        return self._seen(sample, Targets(boxes, ids[:, None] == torch.arange(len(self._columns))), chance)

    def weights(self, example: Seen) -> dict[str, float]:
        """The classes' loss is a weighted mean over the queries, and the boxes' a mean over the targets."""
        queries, boxes = self.model.module.config.num_queries, len(example.targets.boxes)
        classes = min(boxes, queries) + _NO_OBJECT_WEIGHT * max(0, queries - boxes)
        return dict(zip(self._LOSSES, (classes, boxes, boxes), strict=True))

    def forward(self, examples: Sequence[Seen]) -> dict[str, Tensor]:
        predictions, seen = list[Prediction](), list[Seen]()
        for shape in dict.fromkeys(each.pixels.shape for each in examples):
            seen += (alike := [each for each in examples if each.pixels.shape == shape])
            logits, boxes = self.module(
                None, features=torch.stack([*map(self._backbone, alike)]), every_layer=True
            )
            predictions += map(Prediction, boxes.unbind(1), logits.float().unbind(1))
        return dict(zip(self._LOSSES, self._losses(predictions, seen, _NO_OBJECT_WEIGHT), strict=True))

    def validate(self, dataset: Dataset) -> dict[str, float]:
        return self.scored(dataset, metrics.predict(self.model, dataset, "box"), "box")


@torch.no_grad()
def _take_classes(model: DetrPredictor, names: list[str]) -> None:
    """A known class keeps its row. A new one starts as the mean object, so what it finds stays found."""
    module, config = model.module, model.module.config
    old = module.class_labels_classifier
    trained = [i for i in range(len(config.labels)) if i not in config.untrained]
    known = {folded(config.labels[i]): i for i in trained}
    rows = torch.cat([old.weight, old.bias[:, None]], 1)
    mean = rows[trained].mean(0)
    mean[-1] += math.log(max(1, len(trained) / len(names)))
    rows = torch.stack([*(rows[known[x]] if x in known else mean for x in map(folded, names)), rows[-1]])
    module.class_labels_classifier = head = nn.Linear(config.d_model, len(rows), device=rows.device)
    head.weight.copy_(rows[:, :-1])
    head.bias.copy_(rows[:, -1])
    module.config = replace(config, labels=names)
