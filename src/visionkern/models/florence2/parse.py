"""From the token ids of an answer to its text and instances. No text is searched for tags."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean

import torch
from torch import Tensor

from .tasks import Form
from .vocabulary import Vocabulary

# Phrase grounding gives boxes to words that name nothing. These are the ones that the released code drops.
_STOP_WORDS = (
    "I me mine myself we us our ours ourselves you your yours yourself yourselves he him his himself she her "
    "hers herself it its itself they them their theirs themselves one oneself this that these those who whom "
    "whose which what all another any anybody anyone anything each everybody everyone everything few many "
    "nobody none several some somebody someone something image images the a an lots"
)
_LONGER = "each other", "one another", "the image", "a group", "other objects", "a set"
STOP_PHRASES = {*_STOP_WORDS.split(), *_LONGER}

Token = tuple[int, float]  # an id and its log-probability


@dataclass
class Instance:
    label: str
    score: float  # the geometric mean of the probabilities of its location tokens
    points: Tensor  # [n, 2]: two corners of a box, four of a quad, or all of a polygon's
    rings: list[Tensor] | None = None


class Answer:
    def __init__(
        self,
        vocabulary: Vocabulary,
        token_ids: Sequence[int],
        log_probs: Sequence[float],
        size: tuple[int, int],
    ) -> None:
        self.vocabulary, self.size = vocabulary, size
        framing = vocabulary.bos, vocabulary.pad, vocabulary.eos
        self.tokens = [token for token in zip(token_ids, log_probs, strict=True) if token[0] not in framing]

    def text(self, form: Form) -> str:
        """Region tasks echo their box, which is left out."""
        dropped = self.vocabulary.locations if form == "region_text" else ()
        return self.vocabulary.decode(token for token, _ in self.tokens if token not in dropped)

    def instances(self, form: Form) -> list[Instance]:
        has_polygons = any(token == self.vocabulary.poly_start for token, _ in self.tokens)
        if form == "polygons" or (form == "boxes_or_polygons" and has_polygons):
            return [found for label, marks in self._segments() for found in self._polygons(label, marks)]
        count = 8 if form == "quads" else 4
        found = []
        for label, marks in self._segments():
            if form == "phrases" and label in STOP_PHRASES:
                continue
            places = [mark for mark in marks if mark[0] in self.vocabulary.locations]
            # What is left of an incomplete shape is dropped.
            shapes = (places[i : i + count] for i in range(0, len(places) - count + 1, count))
            found += [Instance(label, _score(shape), self._points(shape)) for shape in shapes]
        return found

    def _segments(self) -> Iterator[tuple[str, list[Token]]]:
        """Each label with the location and structure tokens that follow it. White space is no label."""
        vocabulary = self.vocabulary
        label, words = "", []
        marks: list[Token] = []
        for token in self.tokens:
            if token[0] not in vocabulary.structure:
                words.append(token[0])
                continue
            if words and (text := vocabulary.decode(words)):
                yield label, marks
                label, marks = text, []
            words = []
            marks.append(token)
        yield label, marks

    def _polygons(self, label: str, marks: list[Token]) -> Iterator[Instance]:
        vocabulary = self.vocabulary
        instances: list[list[list[Token]]] = [[[]]]
        for mark in marks:
            if mark[0] in vocabulary.locations:
                instances[-1][-1].append(mark)
            elif mark[0] == vocabulary.sep:
                instances[-1].append([])
            elif mark[0] in (vocabulary.poly_start, vocabulary.poly_end):
                instances.append([[]])
        for instance in instances:
            if paired := [ring[: len(ring) // 2 * 2] for ring in instance if len(ring) > 1]:
                rings = [self._points(ring) for ring in paired]
                score = _score([mark for ring in paired for mark in ring])
                yield Instance(label, score, torch.cat(rings), rings)

    def _points(self, places: list[Token]) -> Tensor:
        tokens = torch.tensor([token for token, _ in places]).view(-1, 2)
        return self.vocabulary.quantizer.dequantize(tokens, self.size)


def find_spans(phrase: str, caption: str, start: int) -> list[tuple[int, int]]:
    """Where a phrase stands in its caption: from `start` on if it does, as answers follow the caption."""
    pattern = re.compile(r"(?<!\w)" + r"\s+".join(map(re.escape, phrase.split())) + r"(?!\w)", re.IGNORECASE)
    found = phrase and (pattern.search(caption, start) or pattern.search(caption))
    return [found.span()] if found else []


def _score(places: list[Token]) -> float:
    return math.exp(fmean(log_prob for _, log_prob in places))
