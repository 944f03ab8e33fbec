"""From an image's pixels to its detections, as one graph for each canvas, vocabulary and options."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ...checks import not_finite
from ...ops import detection_nms
from ...ops.memory import empty
from ...runtime import gate
from ...runtime.graph import Graphs
from ...runtime.state import ModuleState
from .framing import Letterbox, paint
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
    pixels: NDArray[np.uint8] | None = None
    features: Sequence[Tensor] = ()


class Found(NamedTuple):
    boxes: Tensor  # on the canvas
    scores: Tensor
    class_ids: Tensor
    embeddings: Tensor | None


def encode(module: YoloWorld, source: Source) -> Source:
    return Source(source.letterbox, features=module.features(_canvas(module, source)))


def detect(
    module: YoloWorld,
    state: ModuleState,
    graphs: Graphs,
    source: Source,
    vocabulary: Vocabulary,
    rule: Suppression,
    embeddings: bool,
) -> Found:
    inputs = source.features or [_canvas(module, source)]
    function = partial(_forward, module, vocabulary, rule, embeddings)
    total, count, *kept = graphs.run(state, (vocabulary.key, rule, embeddings), function, *inputs)
    if not total.isfinite():
        raise not_finite()
    boxes, scores, class_ids, *vectors = (x[: int(count)].clone() for x in kept)
    return Found(boxes, scores, class_ids.long(), vectors[0].float() if vectors else None)


def _canvas(module: YoloWorld, source: Source) -> Tensor:
    like, box = next(module.parameters()), source.letterbox
    canvas = empty((*box.canvas[::-1], 3), like.dtype, like.device)
    paint(canvas, torch.from_numpy(source.pixels).to(like.device), *box.corner, *box.scaled)
    return canvas[None].movedim(3, 1)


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
    vectors = [rest[-1][0].index_select(0, kept.indices[0].clamp(min=0))] if embeddings else []
    total = boxes.sum() + scores[..., 0].sum()
    return total, kept.counts, kept.boxes[0], kept.scores[0], kept.class_ids[0], *vectors
