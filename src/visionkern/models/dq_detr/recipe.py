"""How DQ-DETR is trained."""

import random
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import tee
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from ... import metrics
from ...data.captions import captioned
from ...data.dataset import DETECTION, Dataset, Instance, Sample, expect_only
from ...data.fields import Problems
from ...data.result import Result
from ..detr.losses import WEIGHTS, Targets, noised_anchors
from ..detr.recipe import DetrLikeRecipe, Seen, centred
from ..steps import Encoded
from ..training.settings import Settings
from ..training.validation import has_classes
from . import DETR, ROBERTA
from .predictor import DqDetrPredictor
from .roberta import Caption

# At the paper's, a pair that is matched once in nine times passes the default threshold, and repeats a box.
NO_PHRASE_WEIGHT, _WITH_DETRS_DECODER = 0.05, 0.2

_WARM_UP, _DROP = 0.01, 0.8  # shares of the run
_PARTS = {"backbone": "backbone", "text_encoder": "text", "encoder": "encoder", "input_projection": "encoder"}
_PARTS |= dict.fromkeys(("anchors", "bbox_predictor", "phrase_head"), "heads")


class Example(NamedTuple):
    seen: Seen
    token_ids: Tensor
    noised: Tensor


class _OnEncoded:
    """A model that answers a metric from encoded images, in place of the paths that it is given."""

    def __init__(self, model: DqDetrPredictor, images: Iterator[Encoded]) -> None:
        self.model, self.images, self.options = model, images, model.options

    def predict_many(self, _: object, **asked: Any) -> Iterator[Result]:
        return self.model.predict_many(self.images, **asked)


def warm_start(
    commits: Mapping[str, str] | None,
    detr: str = DETR,
    text_encoder: str = ROBERTA,
    decoder: str | None = None,
) -> tuple[DqDetrPredictor, str]:
    """A run that 0.1.0 began has no `commits`, and the paper's decoder."""
    extends = decoder == "detr" or (decoder is None and commits is not None)
    origin = f"{detr} and {text_encoder}" + " with DETR's decoder" * extends
    return DqDetrPredictor.warm_started(detr, text_encoder, commits, extends), origin


class DqDetrRecipe(DetrLikeRecipe[Example]):
    rates: ClassVar = {"backbone": 0.1, "text": 0.5, "encoder": 1.0, "decoder": 1.0, "heads": 5.0}

    model: DqDetrPredictor

    def __init__(self, model: DqDetrPredictor, dataset: Dataset, settings: Settings) -> None:
        super().__init__(model, dataset, settings)
        module = model.module
        module.text_encoder.config = text = replace(module.config.text, hidden_dropout_prob=settings.dropout)
        module.config = replace(module.config, text=text)

    def part_of(self, name: str) -> str | None:
        return None if self._is_fixed(name) else _PARTS.get(name.partition(".")[0], "decoder")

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
        expect_only(DETECTION, dataset)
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
        seen = self._seen(sample, self._targets(sample, caption), chance)
        noised = noised_anchors(seen.targets.boxes, torch.Generator().manual_seed(chance.getrandbits(63)))
        return Example(seen, caption.ids, noised[:0] if self.model.module.config.detr_decoder else noised)

    def weights(self, example: Example) -> dict[str, float]:
        return dict.fromkeys(WEIGHTS, len(example.seen.targets.boxes))

    def forward(self, examples: Sequence[Example]) -> dict[str, Tensor]:
        seen = [example.seen for example in examples]
        predictions = self.module(
            None,
            [example.token_ids for example in examples],
            features=[*map(self._backbone, seen)],
            noised=[example.noised.to(self.model.device) for example in examples],
        )
        unmatched = _WITH_DETRS_DECODER if self.model.module.config.detr_decoder else NO_PHRASE_WEIGHT
        return dict(zip(WEIGHTS, self._losses(predictions, seen, unmatched), strict=True))

    def validate(self, dataset: Dataset) -> dict[str, float]:
        if not has_classes(dataset):
            return metrics.evaluate(self.model, dataset, "cmap")
        # The metrics advance together, so the backbone runs once for both and few of its maps are held.
        first, second = tee(self.model.encode(sample.path) for sample in dataset.samples)
        grounding = metrics.predict(_OnEncoded(self.model, first), dataset, "cmap")
        detecting = metrics.predict(_OnEncoded(self.model, second), dataset, "box")
        grounded, detected = zip(*zip(grounding, detecting, strict=True), strict=True)
        return metrics.score(dataset, grounded, "cmap") | self.scored(dataset, detected, "box")

    @staticmethod
    def _targets(sample: Sample, caption: Caption) -> Targets:
        boxes, instances = centred(sample)
        none = torch.empty(0, len(caption.ids), dtype=torch.bool)
        return Targets(boxes, torch.cat([none, *(_tokens_of(x, caption)[None] for x in instances)]))


def _tokens_of(instance: Instance, caption: Caption) -> Tensor:
    if not (tokens := caption.covering(instance.spans)).any():
        raise ValueError(
            f"the box at {list(instance.box)} names no word of {caption.text!r:.80}; give it tokens_positive"
        )
    return tokens
