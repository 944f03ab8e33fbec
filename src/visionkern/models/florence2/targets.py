"""The prompts and answers of each Florence-2 task, from boxes, polygons, quads and text."""

import random
import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ...data.captions import captioned
from ...data.dataset import Dataset, Instance, Sample
from ..training.flips import Flip
from ..training.phrases import Phrases, targets
from .tasks import TASKS
from .vocabulary import Vocabulary

AS_WRITTEN = "the prompts as they are written"  # in place of a tag

Ids = list[int]
# What stands in the task's template, and a call that makes the answer.
_Asked = Iterator[tuple[str | Instance, Callable[[], Ids]]]


class Query(NamedTuple):
    prompt: Ids  # from <s> to </s>
    answer: Ids  # without them


class Targets:
    def __init__(self, vocabulary: Vocabulary, dataset: Dataset) -> None:
        self.vocabulary, self.dataset, self.phrases = vocabulary, dataset, Phrases(dataset)

    def queries(self, tag: str, sample: Sample, flip: Flip, chance: random.Random) -> Iterator[Query]:
        """All that the sample can teach of a task, in a random order."""
        if tag == AS_WRITTEN:
            yield from map(self._written, filter(None, [sample.exchange]))
            return
        view, words = _View(self, sample, flip, chance), self.vocabulary
        asked = list(_TASKS[tag](view))
        chance.shuffle(asked)
        before, _, after = TASKS[tag].template.partition("{}")
        for given, answer in asked:
            if isinstance(given, str):
                body = words.encode(before + given.strip() + after)
            else:
                body = words.encode(before) + view.boxes([given]) + words.encode(after)
            yield Query([words.bos, *body, words.eos], answer())

    def _written(self, exchange: tuple[str, str]) -> Query:
        """A tag of its own becomes its sentence, as in the released processor. Any other stays text."""
        (prompt, answer), words = exchange, self.vocabulary
        if (start := re.match(r"<\w+>", prompt)) and (task := TASKS.get(start[0])):
            prompt = task.template.replace("{}", prompt[start.end() :].strip())
        return Query(
            [words.bos, *words.encode(prompt, tags=True), words.eos], words.encode(answer, tags=True)
        )


class _View:
    """One visit to a sample."""

    def __init__(self, source: Targets, sample: Sample, flip: Flip, chance: random.Random) -> None:
        self.source, self.sample, self.flip, self.chance = source, sample, flip, chance
        self.words, self.present = source.vocabulary, source.phrases.present(sample)
        self.has_classes = sample.caption is None and bool(source.phrases.classes)
        self.texts = [each for each in targets(sample) if (each.text or "").strip()]

    def caption(self) -> _Asked:
        if self.sample.caption is not None:
            yield "", partial(self.text, self.sample.caption)

    def page(self) -> _Asked:
        if self.texts:
            yield "", partial(self.text, "\n".join(str(each.text).strip() for each in self.texts))

    def lines(self) -> _Asked:
        if self.texts:
            yield "", lambda: [i for each in self.texts for i in self.text(str(each.text)) + self.quad(each)]

    def objects(self) -> _Asked:
        if self.has_classes:
            yield "", partial(self.labelled, dict(sorted(self.present.items())))

    def descriptions(self) -> _Asked:
        if self.present:
            yield "", partial(self.labelled, dict(sorted(self.present.items())))

    def proposals(self) -> _Asked:
        if self.has_classes or self.present:
            yield "", partial(self.boxes, targets(self.sample))

    def grounded(self) -> _Asked:
        sample = self.sample
        if self.has_classes:
            sample = captioned(sample, self.source.dataset.categories, self.chance)
        groups: dict[str, list[Instance]] = {}
        for each in sorted(targets(sample), key=lambda each: each.spans):
            if text := self.source.phrases.of(each, sample):
                groups.setdefault(text, []).append(each)
        if sample.caption is not None and (groups or self.has_classes):
            yield sample.caption, partial(self.labelled, groups)

    def named(self) -> _Asked:
        for text, group in self.source.phrases.complete(self.sample).items():
            yield text, partial(self.labelled, {text: group})
        yield from self.nothing()

    def outlined(self) -> _Asked:
        groups = self.source.phrases.complete(self.sample)
        drawn = {text: group for text, group in groups.items() if all(map(_has_polygons, group))}
        for text, group in drawn.items():
            yield text, partial(self.polygons, group)
        if drawn:
            yield from self.nothing()

    def nothing(self) -> _Asked:
        if self.present or self.has_classes or self.source.phrases.captions_ask:
            for text in self.source.phrases.negatives(self.sample, list(self.present), self.chance):
                yield text, list

    def region_outline(self) -> _Asked:
        return ((x, partial(self.polygons, [x])) for x in targets(self.sample) if _has_polygons(x))

    def region_category(self) -> _Asked:
        categories = self.source.dataset.categories
        for each in targets(self.sample):
            if each.class_id is not None:
                yield each, partial(self.echoing, categories[each.class_id].phrase, each)

    def region_description(self) -> _Asked:
        return ((x, partial(self.echoing, text, x)) for text, group in self.present.items() for x in group)

    def region_text(self) -> _Asked:
        return ((each, partial(self.text, str(each.text))) for each in self.texts)

    def text(self, text: str) -> Ids:
        return self.words.encode(text.strip())

    def echoing(self, text: str, instance: Instance) -> Ids:
        return self.text(text) + self.boxes([instance])

    def labelled(self, groups: dict[str, list[Instance]]) -> Ids:
        return [i for text, group in groups.items() for i in self.text(text) + self.boxes(group)]

    def boxes(self, instances: list[Instance]) -> Ids:
        return self.places(self.flip.boxes(_largest_first(instances)))

    def quad(self, instance: Instance) -> Ids:
        """Its polygon of four points, as given, or else its box's corners."""
        left, top, right, bottom = instance.box
        given = _has_polygons(instance) and [len(ring) for ring in instance.segmentation] == [8]
        corners = instance.segmentation[0] if given else [left, top, right, top, right, bottom, left, bottom]
        return self.places(torch.tensor(corners, dtype=torch.float32))

    def polygons(self, instances: list[Instance]) -> Ids:
        words, answer = self.words, list[int]()
        for instance in _largest_first(instances):
            outlines = (ring for ring in instance.segmentation if len(ring) >= 6)
            rings = (torch.tensor(ring, dtype=torch.float32).view(-1, 2) for ring in outlines)
            ids = [i for ring in rings for i in (words.sep, *self.places(_in_order(self.flip.points(ring))))]
            answer += ids[1:] if len(instances) == 1 else [words.poly_start, *ids[1:], words.poly_end]
        return answer

    def places(self, points: Tensor) -> Ids:
        return self.words.quantizer(points, self.sample.size).flatten().tolist()


_TASKS: dict[str, Callable[[_View], _Asked]] = {
    **dict.fromkeys(("<CAPTION>", "<DETAILED_CAPTION>", "<MORE_DETAILED_CAPTION>"), _View.caption),
    "<OCR>": _View.page,
    "<OCR_WITH_REGION>": _View.lines,
    "<OD>": _View.objects,
    "<DENSE_REGION_CAPTION>": _View.descriptions,
    "<REGION_PROPOSAL>": _View.proposals,
    "<CAPTION_TO_PHRASE_GROUNDING>": _View.grounded,
    "<OPEN_VOCABULARY_DETECTION>": _View.named,
    "<REFERRING_EXPRESSION_SEGMENTATION>": _View.outlined,
    "<REGION_TO_SEGMENTATION>": _View.region_outline,
    "<REGION_TO_CATEGORY>": _View.region_category,
    "<REGION_TO_DESCRIPTION>": _View.region_description,
    "<REGION_TO_OCR>": _View.region_text,
}
TAGS = tuple(_TASKS)


def _has_polygons(instance: Instance) -> bool:
    return isinstance(instance.segmentation, list) and any(len(ring) >= 6 for ring in instance.segmentation)


def _largest_first(instances: list[Instance]) -> list[Instance]:
    """A model cannot learn an order that the image does not show."""
    return sorted(instances, key=lambda x: (x.box[0] - x.box[2]) * (x.box[3] - x.box[1]))


def _in_order(ring: Tensor) -> Tensor:
    """Clockwise, from the point nearest the top left."""
    x, y = ring.unbind(1)
    ring = ring if (x * y.roll(-1) - x.roll(-1) * y).sum() >= 0 else ring.flip(0)
    return ring.roll(-int(ring.sum(1).argmin()), 0)
