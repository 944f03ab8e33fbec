"""The figures of held-out data that several families share."""

import random
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from ...data.dataset import DETECTION, Category, Dataset, Sample, expect_only
from .phrases import Phrases, targets
from .recipe import Example, Recipe

_ALL_ASKED = 16  # with more classes than this, an image is asked for only some of those that it lacks


def finding(recipe: Recipe[Any], dataset: Dataset, masks: bool = False, **options: Any) -> dict[str, float]:
    """The figures of the metric f1 or mask-f1, over each image's own phrases and some absent ones."""
    phrases, ids, samples, prompts = Phrases(dataset), dict[str, int](), [], []
    for index, sample in enumerate(dataset.samples):
        present = phrases.present(sample)
        few = sample.caption is None and len(phrases.classes) <= _ALL_ASKED
        absent = phrases.absent([sample], _ALL_ASKED if few else max(1, len(present)), random.Random(index))
        if asked := [*present, *absent]:
            for text in asked:
                ids.setdefault(text, len(ids))
            instances = (replace(x, class_id=ids[text], spans=()) for text in present for x in present[text])
            lacking = frozenset(ids[text] for text in absent)
            samples.append(replace(sample, caption=None, instances=tuple(instances), absent=lacking))
            prompts.append(asked)
    classes = Dataset(dataset.source, tuple(samples), tuple(Category(i, x, x) for x, i in ids.items()))
    task, metric = ("segment", "mask-f1") if masks else ("detect", "f1")
    results = recipe.model.predict_many([x.path for x in samples], prompts=prompts, task=task, **options)
    return recipe.scored(classes, results, metric)


@torch.no_grad()
def mean_losses(
    recipe: Recipe[Example], dataset: Dataset, example: Callable[[Sample, random.Random], Example]
) -> dict[str, float]:
    """`val_loss`, over examples that are the same every time. Leaves the recipe in evaluation mode."""
    sums, weights = Counter[str](), Counter[str]()
    recipe.eval()
    for index, sample in enumerate(dataset.samples):
        made = example(sample, random.Random(index))
        weights.update(recipe.weights(made))
        # Not the instance's own, which mixed precision has wrapped.
        sums.update({name: float(x) for name, x in type(recipe).forward(recipe, [made]).items()})
    return {"val_loss": sum(sums[name] / max(weights[name], 1) for name in sums)}


def has_classes(dataset: Dataset) -> bool:
    return all(sample.caption is None for sample in dataset.samples)


def has_masks(dataset: Dataset) -> bool:
    return all(each.segmentation for sample in dataset.samples for each in targets(sample))


def expect_phrases(dataset: Dataset) -> Phrases:
    expect_only(DETECTION, dataset)
    phrases = Phrases(dataset)
    if not any(map(phrases.present, dataset.samples)):
        raise ValueError(f"{dataset.source} has no boxes with a category or with words of a caption")
    return phrases
