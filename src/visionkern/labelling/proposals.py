"""The phrases of a caption, and a detector's boxes for them."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..data.dataset import Box, Sample, Spans, folded
from ..models.phrases import noun_phrases
from ..models.predictor import Predictor

_ARTICLE = re.compile(r"(an?|the)\s+", re.IGNORECASE)
_NOT_THINGS = {"image", "photo", "photograph", "picture", "view", "close up", "left", "right", "front", "top"}
_SINGULARS = (
    (r"\b(people|(wo)?m[ae]n|boys?|girls?|child(ren)?)$", "person"),
    (r"(?<=[a-z])(?<=ch|sh|ss|us)es$|(?<=[a-z])(?<![su])s$", ""),
)


@dataclass(frozen=True)
class Proposal:
    phrase: str
    box: Box
    score: float
    models: tuple[int, ...]  # those that found it
    likeness: float = 1  # of its crop and its phrase


class Proposals(NamedTuple):
    """One model's, for one caption."""

    found: Sequence[Proposal] = ()
    size: tuple[int, int] | None = None
    truncated: bool = False
    error: str | None = None


def expect_detector(model: Predictor, name: str, phrase: str) -> None:
    if "detect" not in model.tasks or "threshold" not in model.options:
        raise ValueError(f"{name} is a {model.family}, which detects nothing")
    if "text_embeddings" in model.options:
        model.predict_many([], phrase)  # a missing encoder would otherwise fail every image in turn


def phrases_of(caption: str) -> dict[str, Spans]:
    """Each noun phrase once, in lower case and without its article, with every place where it stands."""
    found: dict[str, Spans] = {}
    for start, end in noun_phrases(caption):
        start = article.end() if (article := _ARTICLE.match(caption, start, end)) else start
        if (text := folded(caption[start:end])) not in _NOT_THINGS:
            found[text] = (*found.get(text, ()), (start, end))
    return found


def proposals(
    model: Predictor,
    number: int,
    samples: Sequence[Sample],
    phrases: Sequence[list[str]],
    options: dict[str, Any],
) -> Iterator[Proposals]:
    closed, unscored = not model.open_vocabulary, not model.scores_presence
    options = {name: x for name, x in options.items() if name in (*model.options, "image_size")}
    if unscored:
        options = options | {"threshold": 0}
    paths, prompts = [sample.path for sample in samples], None if closed else phrases
    results = model.predict_many(paths, prompts=prompts, task="detect", on_error="record", **options)
    for result, texts in zip(results, phrases, strict=True):
        if result.error is not None:
            yield Proposals(error=result.error)
            continue
        assert result.boxes is not None and result.scores is not None and result.size is not None
        boxes = result.boxes.clamp(min=0).minimum(result.boxes.new_tensor(result.size * 2)).tolist()
        found = [
            Proposal(text, tuple(box), 1.0 if unscored else score, (number,))
            for box, score, label in zip(boxes, result.scores.tolist(), result.labels or (), strict=True)
            if box[2] - box[0] >= 1 and box[3] - box[1] >= 1
            for text in ([text for text in texts if _is_kind_of(text, label)] if closed else [label])
        ]
        yield Proposals(found, result.size, bool(result.truncated))


def _is_kind_of(phrase: str, name: str) -> bool:
    """Whether the phrase ends in the class's name, as "brown dogs" does in "dog"."""
    plain = phrase
    for pattern, replacement in _SINGULARS:
        plain = re.sub(pattern, replacement, plain)
    return any(f" {text}".endswith(f" {folded(name)}") for text in (phrase, plain))
