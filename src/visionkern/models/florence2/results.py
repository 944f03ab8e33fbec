"""Gathers the answers to one image's queries into a Result."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ...data.result import Generation, Result
from ...data.rle import Masks
from ...engine.search import Hypothesis
from .parse import Answer, Instance, find_spans
from .tasks import Form
from .vocabulary import Vocabulary


def gather(
    vocabulary: Vocabulary,
    form: Form,
    texts: Sequence[str],
    hypotheses: Sequence[Hypothesis],
    size: tuple[int, int],
    threshold: float,
) -> Result:
    """There is one hypothesis for each of the caller's texts, or one alone if the task takes none."""
    result = Result(truncated=any(each.truncated for each in hypotheses))
    result.generations = [
        Generation(texts[i] if texts else None, list(each.tokens), truncated=each.truncated)
        for i, each in enumerate(hypotheses)
    ]
    answers = [Answer(vocabulary, each.tokens, each.log_probs, size) for each in hypotheses]
    if form in ("text", "region_text"):
        result.text = "\n".join(answer.text(form) for answer in answers)
        return result

    found = [[each for each in answer.instances(form) if each.score >= threshold] for answer in answers]
    instances = [each for group in found for each in group]
    result.boxes = _stack([_box(each) for each in instances], 4)
    result.scores = torch.tensor([each.score for each in instances], dtype=torch.float32)
    result.labels = [each.label for each in instances]
    if form == "phrases":
        pairs = zip(texts, found, strict=True)
        result.spans = [spans for text, group in pairs for spans in _spans(text, group)]
    elif texts:
        queries = [query for query, group in enumerate(found) for _ in group]
        result.class_ids = torch.tensor(queries, dtype=torch.int64)
        result.labels = [texts[query] for query in queries]
    if form == "quads":
        result.quads = _stack([each.points for each in instances], 4, 2)
        result.texts, result.text = result.labels.copy(), "\n".join(result.labels)
    if form == "polygons" or any(each.rings for each in instances):
        result.polygons = [each.rings or [] for each in instances]
        result.masks = Masks.from_polygons(result.polygons, size)
    return result


def _box(instance: Instance) -> Tensor:
    points = instance.points
    is_box = len(points) == 2 and instance.rings is None
    return points.flatten() if is_box else torch.cat([points.amin(0), points.amax(0)])


def _stack(rows: list[Tensor], *shape: int) -> Tensor:
    return torch.stack(rows) if rows else torch.zeros(0, *shape, dtype=torch.float32)


def _spans(caption: str, instances: list[Instance]) -> list[list[tuple[int, int]]]:
    spans: list[list[tuple[int, int]]] = []
    start = 0
    for i, instance in enumerate(instances):
        same_phrase = i and instance.label == instances[i - 1].label
        spans.append(spans[-1].copy() if same_phrase else find_spans(instance.label, caption, start))
        start = spans[-1][0][1] if spans[-1] else start
    return spans
