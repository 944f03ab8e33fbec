"""From pixels to detections, as one graph for each batch size, canvas, vocabulary and options."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ...checks import not_finite
from ...ops import detection_nms
from ...runtime import gate
from ...runtime.device import Download, Row, bucket
from ...runtime.graph import Graphs
from ..frames import Framed, canvas
from .framing import Letterbox
from .modules import YoloWorld
from .vocabulary import Vocabulary


@dataclass(frozen=True)
class Suppression:
    score_threshold: float
    iou_threshold: float
    max_detections: int
    multi_label: bool
    class_agnostic: bool


class Source(NamedTuple):
    """An image's pixels, or else the backbone's maps of it."""

    letterbox: Letterbox
    framed: Framed | None = None
    features: Sequence[Tensor] = ()


class Found(NamedTuple):
    boxes: Tensor  # on the canvas
    scores: Tensor
    class_ids: Tensor
    embeddings: Tensor | None

    @classmethod
    def of(cls, row: Row) -> "Found":
        total, count, *kept = row.wait()
        if not math.isfinite(total):
            raise not_finite()
        boxes, scores, class_ids, *vectors = (x[: int(count)] for x in kept)
        return cls(
            boxes,
            scores.clone(),
            class_ids.long(),
            vectors[0].to(torch.float32, copy=True) if vectors else None,
        )


def encode(module: YoloWorld, source: Source) -> Source:
    return Source(source.letterbox, features=module.features(_canvas(module, [source])))


def detect(
    module: YoloWorld,
    graphs: Graphs,
    sources: Sequence[Source],
    vocabulary: Vocabulary,
    rule: Suppression,
    embeddings: bool,
) -> list[Row]:
    """For pixels that share a canvas, or for one image's maps."""
    inputs = sources[0].features or [_canvas(module, sources)]
    function = partial(_forward, module, vocabulary, rule, embeddings)
    return graphs.run((vocabulary.key, rule, embeddings), function, inputs, Download).rows(len(sources))


def _canvas(module: YoloWorld, sources: Sequence[Source]) -> Tensor:
    like, frames = next(module.parameters()), [each.framed for each in sources if each.framed]
    shape = bucket(len(sources), like.device), *sources[0].letterbox.canvas[::-1]
    corners = [each.letterbox.corner for each in sources]
    return canvas(frames, shape, like.dtype, like.device, corners).movedim(3, 1)


def _forward(
    module: YoloWorld, vocabulary: Vocabulary, rule: Suppression, embeddings: bool, *inputs: Tensor
) -> tuple[Tensor, ...]:
    """The network and NMS. Their shapes are fixed, so the outputs are padded."""
    texts = vocabulary.embeddings.to(inputs[0]) if module.texts is None else None
    # A hook or a subclass gets the call that the manual shows, as far as the request allows.
    best = not rule.multi_label and gate.is_builtin(module)
    options = {"features": inputs if len(inputs) > 1 else None, "best": best, "embeddings": embeddings}
    pixels = None if len(inputs) > 1 else inputs[0]
    boxes, scores, *rest = module(pixels, texts, **{name: x for name, x in options.items() if x})
    skipped, class_ids = int(vocabulary.background), None
    if rule.multi_label:
        scores = scores[..., skipped:]
    else:
        scores, class_ids = (scores, rest[0]) if best else (scores.amax(2, keepdim=True), scores.argmax(2))
        class_ids = class_ids - skipped
    kept = detection_nms(boxes, scores, class_ids=class_ids, **asdict(rule))
    vectors = [rest[-1].take_along_dim(kept.indices.clamp(min=0).long()[..., None], 1)] if embeddings else []
    total = boxes.sum((1, 2)) + scores[..., 0].sum(1)
    return total, kept.counts, kept.boxes, kept.scores, kept.class_ids, *vectors
