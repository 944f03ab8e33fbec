"""What an image can be asked for: the phrases that name its boxes, and some that name nothing in it."""

import random
import re
from collections.abc import Callable, Sequence
from pathlib import Path

from torch import Tensor

from ...data.dataset import Dataset, Instance, Sample, folded

Embed = Callable[[Sequence[str]], Tensor]  # to unit rows

_NEAREST = 5  # a hard negative is one of so many


def has_area(instance: Instance, sample: Sample) -> bool:
    left, top, right, bottom = instance.box
    return max(left, 0) < min(right, sample.size[0]) and max(top, 0) < min(bottom, sample.size[1])


def targets(sample: Sample) -> list[Instance]:
    """Crowds and boxes with no area inside the image teach nothing."""
    return [each for each in sample.instances if not each.crowd and has_area(each, sample)]


class Phrases:
    """Of a data set. Those that differ only in case or spacing are one, under their first spelling."""

    def __init__(self, dataset: Dataset) -> None:
        self._spellings: dict[str, str] = {}
        self._of_class = [self._spelled(category.phrase) for category in dataset.categories]
        self.classes = list(dict.fromkeys(self._of_class))
        instances = [each for sample in dataset.samples if sample.caption for each in sample.instances]
        # In SA-Co and PBench a caption is a query, which names all its boxes, or nothing in the image.
        self.captions_ask = bool(instances) and not any(each.spans for each in instances)
        self.of_captions = list(
            dict.fromkeys(text for each in dataset.samples if each.caption for text in self._named(each))
        )
        self._captioned: dict[Path, list[Sample]] = {}  # an image may have several captions
        for sample in (each for each in dataset.samples if each.caption is not None):
            self._captioned.setdefault(sample.path, []).append(sample)
        self._embeddings: Tensor | None = None
        self._rows = {text: row for row, text in enumerate(self.classes)}

    def present(self, sample: Sample) -> dict[str, list[Instance]]:
        found: dict[str, list[Instance]] = {}
        for instance in targets(sample):
            if text := self.of(instance, sample):
                found.setdefault(text, []).append(instance)
        return found

    def complete(self, sample: Sample) -> dict[str, list[Instance]]:
        """Those whose every instance is labelled. The others would teach an answer to end early."""
        return {
            text: group
            for text, group in self.present(sample).items()
            if sample.exhaustive and sample.incomplete.isdisjoint(each.class_id for each in group)
        }

    def of(self, instance: Instance, sample: Sample) -> str | None:
        if sample.caption is None:
            return None if instance.class_id is None else self._of_class[instance.class_id]
        if self.captions_ask:
            return self._spelled(sample.caption)
        return self._spelled(" ".join(sample.caption[start:end] for start, end in instance.spans))

    def absent(self, samples: Sequence[Sample], count: int, chance: random.Random) -> list[str]:
        """Up to `count` phrases that name nothing in any of the samples."""
        first = samples[0]
        if first.caption is not None and self.captions_ask and not first.instances:
            pool = [self._spelled(first.caption)]
        else:
            pool = self._candidates(first)
            samples = [*samples, *(other for x in samples for other in self._captioned.get(x.path, ()))]
        named = {text for sample in samples for text in self._named(sample)}
        drawn = chance.sample(pool, min(len(pool), 2 * count + len(named)))
        # A caption labels only what it names: beside "a tall man", "the man" cannot be called absent.
        words = {word for each in samples if each.instances for word in _words(each.caption or "")}
        return [text for text in drawn if text not in named and words.isdisjoint(_words(text)[-1:])][:count]

    def learn_likeness(self, embed: Embed) -> None:
        if self.classes:
            self._embeddings = embed(self.classes)

    def negatives(self, sample: Sample, positives: Sequence[str], chance: random.Random) -> list[str]:
        """One for each positive, or one alone. Once likeness is known, half are like their positive.

        Those of a caption are never hard, since the likest phrase is often one more name of the same thing.
        """
        hard: list[str] = []
        if self._embeddings is not None and sample.caption is None:
            named = set(self._named(sample))
            pool = [text for text in self._candidates(sample) if text not in named]
            for positive in positives:
                if pool and chance.random() < 0.5:
                    likeness = self._embeddings @ self._embeddings[self._rows[positive]]
                    # In a short list, most of the five nearest would be far.
                    count = min(_NEAREST, len(pool) // 3 + 1)
                    nearest = likeness[[self._rows[text] for text in pool]].topk(count).indices
                    hard.append(pool.pop(chance.choice(nearest.tolist())))
        count = max(1, len(positives))
        return list(dict.fromkeys([*hard, *self.absent([sample], count, chance)]))[:count]

    def _candidates(self, sample: Sample) -> list[str]:
        if sample.caption is not None:
            return self.of_captions
        if sample.absent is None:
            return self.classes
        return list(dict.fromkeys(self._of_class[i] for i in sorted(sample.absent)))

    def _named(self, sample: Sample) -> list[str]:
        """Crowds too."""
        return [text for instance in sample.instances if (text := self.of(instance, sample))]

    def _spelled(self, text: str) -> str:
        return self._spellings.setdefault(folded(text), " ".join(text.split()))


def _words(text: str) -> list[str]:
    return [word.removesuffix("s") for word in re.findall(r"\w+", folded(text))]
