"""How DQ-DETR is trained."""

import random
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import tee
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from ... import metrics
from ...data.captions import captioned
from ...data.dataset import Dataset, Instance, Sample
from ...data.fields import Problems
from ...data.images import load_image
from ...data.result import Result
from ...nn.transformer import PostNormLayer
from ..detr.framing import resized
from ..steps import Encoded
from ..training.recipe import Recipe
from ..training.settings import FLIPS, Settings
from ..training.validation import has_classes, headline
from . import DETR, ROBERTA
from .losses import WEIGHTS, Targets, losses, noised_anchors
from .predictor import DqDetrPredictor
from .roberta import Caption

_SHORT_SIDES = range(480, 801, 32)
_WARM_UP, _DROP = 0.01, 0.8  # shares of the run
_CACHE_BYTES = 4 << 30
_PARTS = {"backbone": "backbone", "text_encoder": "text", "encoder": "encoder", "input_projection": "encoder"}
_PARTS |= dict.fromkeys(("anchors", "bbox_predictor", "phrase_head"), "heads")


class Example(NamedTuple):
    key: Hashable  # of the pixels
    pixels: Tensor
    token_ids: Tensor
    targets: Targets
    noised: Tensor


class _OnEncoded:
    """A model that answers a metric from encoded images, in place of the paths that it is given."""

    def __init__(self, model: DqDetrPredictor, images: Iterator[Encoded]) -> None:
        self.model, self.images, self.options = model, images, model.options

    def predict_many(self, _: object, **asked: Any) -> Iterator[Result]:
        return self.model.predict_many(self.images, **asked)


def warm_start(
    commits: Mapping[str, str] | None, detr: str = DETR, text_encoder: str = ROBERTA
) -> tuple[DqDetrPredictor, str]:
    return DqDetrPredictor.warm_started(detr, text_encoder, commits), f"{detr} and {text_encoder}"


class DqDetrRecipe(Recipe[Example]):
    rates: ClassVar = {"backbone": 0.1, "text": 0.5, "encoder": 1.0, "decoder": 1.0, "heads": 5.0}
    weight_decay, max_gradient_norm = 1e-4, 0.1

    model: DqDetrPredictor

    def __init__(self, model: DqDetrPredictor, dataset: Dataset, settings: Settings) -> None:
        super().__init__(model, dataset, settings)
        module = model.module
        module.text_encoder.config = text = replace(module.config.text, hidden_dropout_prob=settings.dropout)
        module.config = replace(module.config, text=text, dropout=settings.dropout)
        for layer in *module.text_encoder.layers, *module.encoder, *module.decoder:
            assert isinstance(layer, PostNormLayer)
            layer.dropout = settings.dropout
        if settings.image_size:
            size = dict(zip(("width", "height"), settings.image_size, strict=True))
            model.preprocessing = replace(model.preprocessing, size=size)
        rule = model.preprocessing.size
        self._size = resized(rule, (1, 1)) if isinstance(rule, dict) and rule.get("width") else None
        self._features: dict[Hashable, Tensor] = {}

    def part_of(self, name: str) -> str | None:
        if name.startswith(("backbone.conv1.", "backbone.layer1.")):
            return None  # as in DETR
        return _PARTS.get(name.partition(".")[0], "decoder")

    def schedule(self, part: str, progress: float) -> float:
        settled = (1 - progress) / (1 - _WARM_UP) if part == "text" else 1 if progress <= _DROP else 0.1
        return min(progress / _WARM_UP, settled)

    def optimizer(self) -> torch.optim.Optimizer:
        parts = {part: [x for _, x in self.learning(part)] for part in self.rates}
        groups = [{"part": part, "params": chosen} for part, chosen in parts.items() if chosen]
        return torch.optim.AdamW(groups, weight_decay=self.weight_decay, fused=True)

    def check(self, dataset: Dataset) -> None:
        if dataset is self.dataset and self.settings.flips != "none" and not has_classes(dataset):
            raise ValueError(
                f"{dataset.source} has captions, which a flip would falsify; train without flips"
            )
        if not any(sample.instances for sample in dataset.samples):
            raise ValueError(f"{dataset.source} has no boxes")
        problems = Problems(dataset.source)
        for sample in dataset.samples:
            with problems.of(f"image {sample.id}"):
                if sample.caption is not None:
                    self._targets(sample, self.model.captions(sample.caption))
                elif not dataset.categories:
                    raise ValueError("it has no caption, and there are no categories to make one from")
        problems.raise_any()
        if dataset is not self.dataset:
            for metric in ("cmap", "box") if has_classes(dataset) else ("cmap",):
                metrics.prepare(dataset, metric)

    def example(self, sample: Sample, chance: random.Random, progress: float = 0) -> Example:
        if sample.caption is None:
            sample = captioned(sample, self.dataset.categories, chance)
        caption = self.model.captions(sample.caption or "")
        targets = self._targets(sample, caption)
        size = self._size or resized(chance.choice(_SHORT_SIDES), sample.size)
        pixels = self.model.preprocessing.apply(load_image(sample.path), size)
        axes = [axis for axis in range(FLIPS.index(self.settings.flips)) if chance.random() < 0.5]
        for axis in axes:
            pixels, targets.boxes[:, axis] = pixels.flip(3 - axis), 1 - targets.boxes[:, axis]
        noised = noised_anchors(targets.boxes, torch.Generator().manual_seed(chance.getrandbits(63)))
        return Example((sample.path, *axes), pixels, caption.ids, targets, noised)

    def weights(self, example: Example) -> dict[str, float]:
        return dict.fromkeys(WEIGHTS, len(example.targets.boxes))

    def forward(self, examples: Sequence[Example]) -> dict[str, Tensor]:
        module, device = self.model.module, self.model.device
        predictions = module(
            None,
            [example.token_ids for example in examples],
            features=[self._backbone(example) for example in examples],
            noised=[example.noised.to(device) for example in examples],
        )
        targets = [Targets(*(x.to(device) for x in example.targets)) for example in examples]
        with torch.autocast(device.type, enabled=False):
            found = [
                losses(*pair, module.config.num_queries) for pair in zip(predictions, targets, strict=True)
            ]
        return {name: torch.stack([each[name] for each in found]).sum() for name in WEIGHTS}

    def validate(self, dataset: Dataset) -> dict[str, float]:
        if not has_classes(dataset):
            return metrics.evaluate(self.model, dataset, "cmap")
        # The metrics advance together, so the backbone runs once for both and few of its maps are held.
        first, second = tee(self.model.encode(sample.path) for sample in dataset.samples)
        grounding = metrics.predict(_OnEncoded(self.model, first), dataset, "cmap")
        detecting = metrics.predict(_OnEncoded(self.model, second), dataset, "box")
        grounded, detected = zip(*zip(grounding, detecting, strict=True), strict=True)
        return metrics.score(dataset, grounded, "cmap") | headline(metrics.score(dataset, detected, "box"))

    def _backbone(self, example: Example) -> Tensor:
        """A frozen one runs once for each picture, while there is room."""
        device, backbone = self.model.device, self.model.module.backbone
        if "backbone" not in self.settings.frozen:
            return backbone(example.pixels.to(device))[0]
        if example.key in self._features:
            return self._features[example.key].to(device)
        with torch.no_grad():
            features = backbone(example.pixels.to(device))[0]
        if self._size and (len(self._features) + 1) * features.nbytes <= _CACHE_BYTES:
            self._features[example.key] = features.cpu()
        return features

    @staticmethod
    def _targets(sample: Sample, caption: Caption) -> Targets:
        """Crowds and boxes with no area inside the image teach nothing."""
        boxes, tokens = [torch.empty(0, 4)], [torch.empty(0, len(caption.ids), dtype=torch.bool)]
        for instance in sample.instances:
            low, high = (torch.tensor([instance.box]) / torch.tensor(sample.size * 2)).clamp(0, 1).chunk(2, 1)
            if not instance.crowd and (low < high).all():
                boxes.append(torch.cat([(low + high) / 2, high - low], 1))
                tokens.append(_tokens_of(instance, caption)[None])
        return Targets(torch.cat(boxes), torch.cat(tokens))


def _tokens_of(instance: Instance, caption: Caption) -> Tensor:
    if not (tokens := caption.covering(instance.spans)).any():
        raise ValueError(
            f"the box at {list(instance.box)} names no word of {caption.text!r:.80}; give it tokens_positive"
        )
    return tokens
