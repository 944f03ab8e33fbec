"""Falcon's training sequences: an image, and the queries that follow it with their answers."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from .perception import INSTRUCTION
from .vocabulary import Vocabulary

UNTAUGHT = -100  # the label of a token whose successor has no loss


@dataclass
class Document:
    """Tokens in order. Each sees the first `shared` of them, and those from its own query's start on."""

    shared: int = 0
    ids: list[int] = field(default_factory=list)
    labels: list[int] = field(default_factory=list)  # the token that follows each
    times: list[int] = field(default_factory=list)  # its position
    ranges: list[tuple[int, int, int, int]] = field(default_factory=list)
    centres: list[int] = field(default_factory=list)  # where each instance's <|coord|> is
    instances: list[int] = field(default_factory=list)  # and which instance that is
    _start: int = 0

    @classmethod
    def of_image(cls, words: Vocabulary, patches: int, text: Sequence[int]) -> "Document":
        """`text` is what all the queries share. The image's tokens are all at time 0, and see each other."""
        ids = [*words.specials(False).opening, *[0] * patches]
        document = cls(0, ids, [UNTAUGHT] * len(ids), [0] * len(ids), [(0, 0, 0, len(ids))] * len(ids))
        document.add([words["end_of_image"], *text], taught=False, time=0)
        return document

    def isolate(self) -> None:
        """What follows sees no earlier query, and stands where it would if it were asked alone."""
        self.shared, self._start = self.shared or len(self.ids), len(self.ids)

    def add(self, ids: Sequence[int], taught: bool, time: int | None = None) -> None:
        if time is None:
            time = 1 + self.times[(self.shared if self._start == len(self.ids) else 0) - 1]
        for offset, token in enumerate(ids):
            if taught:
                self.labels[-1] = token
            self.ids.append(token)
            self.labels.append(UNTAUGHT)
            self.times.append(time + offset)
            self.ranges.append((0, self.shared, self._start, len(self.ids)))

    @property
    def seen(self) -> int:
        """How many tokens the next one would see before it."""
        return self.shared + len(self.ids) - self._start


@dataclass(frozen=True)
class Stage:
    isolated: bool  # or else a query sees those before it, and its own text is taught
    most_instances: int  # of one query


STAGES = {"1": Stage(False, 100), "2": Stage(True, 100), "3": Stage(True, 600)}


def perception(
    words: Vocabulary,
    patches: int,
    queries: Sequence[tuple[str, Sequence[int]]],
    stage: Stage,
    masks: bool,
    positions: int,
) -> Document:
    """Each query has the numbers of its instances, in order. A cut answer is not taught to end."""
    document = Document.of_image(words, patches, words.encode(INSTRUCTION))
    triple = [words[name] for name in ("coord", "size", "seg")[: 2 + masks]]
    for text, instances in queries:
        if stage.isolated:
            document.isolate()
        question = [words["start_of_query"], *words.encode(text), words["REF_SEG"]]
        if (room := positions - document.seen - len(question) - 3) < 0:
            continue
        document.add(question, taught=not stage.isolated)
        document.add([words["presence" if instances else "absence"]], taught=True)
        for instance in (kept := instances[: min(stage.most_instances, room // len(triple))]):
            document.centres.append(len(document.ids))
            document.instances.append(instance)
            document.add(triple, taught=True)
        document.add([words["end_of_query"]], taught=len(kept) == len(instances))
    if queries and not stage.isolated:
        document.add([words["end_of_text"]], taught=True)
    return document


def reading(words: Vocabulary, patches: int, prompt: Sequence[int], text: str, positions: int) -> Document:
    document = Document.of_image(words, patches, prompt)
    answer = [*words.encode(text), words["end_of_text"]]
    document.add(answer[: max(positions - document.seen, 0)], taught=True)
    return document


def raster_order(boxes: Tensor) -> list[int]:
    """Of centres and sides: from the top down, and then from the left."""
    return sorted(range(len(boxes)), key=boxes[:, :2].flip(1).tolist().__getitem__)


def key_ranges(documents: Sequence[Document]) -> Tensor:
    """int32 [tokens, 2, 2], of documents that are packed end to end."""
    lengths = torch.tensor([len(each.ids) for each in documents])
    starts = (lengths.cumsum(0) - lengths).repeat_interleave(lengths)
    ranges = torch.tensor([x for each in documents for x in each.ranges])
    return (ranges + starts[:, None]).view(-1, 2, 2).int()
