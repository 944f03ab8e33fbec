"""Captions made from class phrases, so that detection data can teach and test grounding."""

import random
from collections.abc import Sequence
from dataclasses import replace

from .dataset import Category, Dataset, Sample, folded

MOST_CLASSES = 12  # of one caption

# What comes first, between phrases, before the last one, and at the end.
_LIST = "", ". ", ". ", "."
_SENTENCES = (
    ("", ", ", " and ", ""),
    ("", ", ", ", ", "."),
    ("There is ", ", ", " and ", "."),
    ("a picture with ", ", ", " and ", ""),
    ("Find ", ", ", " or ", " in this image."),
    ("we see ", " next to ", " near ", "."),
)
_DETERMINERS = ("", "a", "the", "every")


def joined(phrases: Sequence[str]) -> tuple[str, list[tuple[int, int]]]:
    """The caption that asks for some names, and each one's span."""
    return _worded(phrases, _LIST, "")


def captioned(sample: Sample, categories: Sequence[Category], chance: random.Random) -> Sample:
    """The sample with a caption of some classes, present or not, and the instances of those alone."""
    first: dict[str, int] = {}  # some tools export two categories with one name
    same = [first.setdefault(folded(category.phrase), i) for i, category in enumerate(categories)]
    present = sorted({same[x.class_id] for x in sample.instances if x.class_id is not None})
    absent = sorted(set(same) - set(present))
    # Of a large vocabulary, about half of the candidates are absent.
    candidates = present + chance.sample(absent, min(len(absent), max(3, len(present))))
    most = min(len(candidates), MOST_CLASSES)
    chosen = chance.sample(candidates, most if chance.random() < 0.4 else chance.randint(1, most))
    phrases = [categories[i].phrase for i in chosen]
    if chance.random() < 0.5:
        caption, spans = joined(phrases)
    else:
        caption, spans = _worded(phrases, chance.choice(_SENTENCES), chance.choice(_DETERMINERS))
    span_of = {i: spans[chosen.index(twin)] for i, twin in enumerate(same) if twin in chosen}
    kept = (replace(x, spans=(span_of[x.class_id],)) for x in sample.instances if x.class_id in span_of)
    return replace(sample, caption=caption, instances=tuple(kept))


def with_captions(dataset: Dataset) -> Dataset:
    """Gives each sample that has no caption one, which is the same on every run."""
    samples = (
        captioned(sample, dataset.categories, random.Random(index)) if sample.caption is None else sample
        for index, sample in enumerate(dataset.samples)
    )
    return replace(dataset, samples=tuple(samples))


def _worded(
    phrases: Sequence[str], pattern: tuple[str, str, str, str], determiner: str
) -> tuple[str, list[tuple[int, int]]]:
    caption, between, before_last, end = pattern
    spans = []
    for index, phrase in enumerate(phrases):
        if index:
            caption += before_last if index == len(phrases) - 1 else between
        if determiner:
            caption += "an " if determiner == "a" and phrase[:1].lower() in "aeiou" else f"{determiner} "
        spans.append((len(caption), len(caption) + len(phrase)))
        caption += phrase
    return caption + end, spans
