"""From an image's pixels to its detections, as one replayed program for each canvas and request."""

import math
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...engine.replay import Replay
from ...engine.search import not_finite
from ...guard import Guard
from ...nn import glue
from ...nn.csp import is_writable
from ...nn.scratch import Scratch
from ...ops import detection, detection_nms
from ..fingerprint import Fingerprint
from .config import STRIDES
from .framing import Letterbox
from .fused import FusedPass
from .modules import YoloWorld, decoded
from .vocabulary import Vocabulary

# Each program holds about 4 KB for a class of its vocabulary.
_MOST_PROGRAMS, _MOST_CLASSES = 32, 50_000
_KEPT_BYTES = 256 << 20  # a larger scratch is not kept for a request that needs under a quarter of it
_SCORES_LIKE_MAPS = 1000  # so many for each anchor take about the memory of the layers' maps


@dataclass(frozen=True)
class Suppression:
    score_threshold: float
    iou_threshold: float
    max_detections: int
    multi_label: bool
    class_agnostic: bool


class Source(NamedTuple):
    """An image's uint8 pixels, or else the backbone's maps of it."""

    letterbox: Letterbox
    pixels: Any = None
    features: Sequence[Tensor] = ()


class Found(NamedTuple):
    boxes: Tensor  # on the canvas
    scores: Tensor
    class_ids: Tensor
    embeddings: Tensor | None


class _Program(NamedTuple):
    inputs: Sequence[Tensor]
    run: Callable[[], tuple[Tensor, ...]]
    classes: int


class Detector:
    """Programs share their memory, so one runs at a time. All go after a call that did not finish."""

    def __init__(self) -> None:
        self._guard = Guard()
        self._programs: OrderedDict[Hashable, _Program] = OrderedDict()
        self._weights: Fingerprint | None = None
        self._scratch: Scratch | None = None  # None while the module has to be called layer by layer
        self._peak = 0.0  # the largest demand that it has met

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Detector, ()  # a copy starts afresh

    def clear(self) -> None:
        self._guard.run(self._clear)

    def encode(self, module: YoloWorld, source: Source) -> Source:
        return self._guard.run(partial(self._encode, module, source), self._clear)

    def detect(
        self, module: YoloWorld, source: Source, vocabulary: Vocabulary, rule: Suppression, embeddings: bool
    ) -> Found:
        return self._guard.run(
            partial(self._detect, module, source, vocabulary, rule, embeddings), self._clear
        )

    def _clear(self) -> None:
        self._programs.clear()
        self._weights, self._scratch, self._peak = None, None, 0

    def _encode(self, module: YoloWorld, source: Source) -> Source:
        scratch, canvas = self._follow(module, source, 1), _blank(module, source)
        _draw(source, canvas)
        if scratch is None:
            return Source(source.letterbox, features=module.features(canvas))
        with self._sharing(scratch, spared=0):
            run = FusedPass(module, scratch, *canvas.shape[:3])
            run.backbone(canvas)
        return Source(source.letterbox, features=[x.clone() for x in run.features])

    def _detect(
        self, module: YoloWorld, source: Source, vocabulary: Vocabulary, rule: Suppression, embeddings: bool
    ) -> Found:
        classes = len(vocabulary.names) if rule.multi_label else 1
        if (scratch := self._follow(module, source, classes)) is None:
            outputs = _by_layers(module, source, vocabulary, rule)
        else:
            with self._sharing(scratch, spared=1):
                program = self._program(module, scratch, source, vocabulary, rule)
                if source.features:
                    for buffer, x in zip(program.inputs, source.features, strict=True):
                        buffer.copy_(x)
                else:
                    _draw(source, program.inputs[0])
                outputs = program.run()
        every_box, every_score, hidden, count, indices, *kept = (x[0] for x in outputs)
        if not (every_box.sum() + every_score[:, 0].sum()).isfinite():
            raise not_finite()
        found = int(count)
        boxes, scores, class_ids = (x[:found].to("cpu", copy=True) for x in kept)
        vectors = _embeddings(module, hidden, indices[:found], source.letterbox) if embeddings else None
        return Found(boxes, scores, class_ids.long(), vectors)

    @contextmanager
    def _sharing(self, scratch: Scratch, spared: int) -> Iterator[None]:
        """When the buffers grow, older programs would keep the outgrown ones alive."""
        before = scratch.nbytes
        yield
        while scratch.nbytes > before and len(self._programs) > spared:
            self._programs.popitem(last=False)

    def _follow(self, module: YoloWorld, source: Source, scores: int) -> Scratch | None:
        """Drops what was derived from other weights, or grown by a far larger request."""
        demand = math.prod(source.letterbox.canvas) * (1 + scores / _SCORES_LIKE_MAPS)
        if self._scratch and self._scratch.nbytes > _KEPT_BYTES and 4 * demand < self._peak:
            self._clear()
        if not (self._weights and self._weights.foreseeable and self._weights.matches(module)):
            like = next(module.parameters())
            self._clear()
            self._weights = Fingerprint(module)
            self._scratch = Scratch(like) if glue.inferring(like) and is_writable(module) else None
        self._peak = max(self._peak, demand)
        return self._scratch

    def _program(
        self, module: YoloWorld, scratch: Scratch, source: Source, vocabulary: Vocabulary, rule: Suppression
    ) -> _Program:
        programs, (width, height), encoded = self._programs, source.letterbox.canvas, bool(source.features)
        key = width, height, encoded, vocabulary, rule, torch.get_num_threads()
        if key in programs:
            programs.move_to_end(key)
            return programs[key]
        run, texts = FusedPass(module, scratch, 1, height, width), _texts(module, vocabulary)
        inputs = run.features if encoded else (scratch("canvas", 1, height, width, 3),)
        skipped = int(vocabulary.background)

        def predict() -> tuple[Tensor, ...]:
            if not encoded:
                run.backbone(inputs[0])
            boxes, hidden = run.heads(texts)
            if rule.multi_label:
                return _suppressed(boxes, run.scores(texts)[..., skipped:], None, hidden, rule)
            return _suppressed(boxes, *run.best(texts, -skipped), hidden, rule)

        programs[key] = _Program(inputs, Replay(predict, (*inputs, *run.buffers, texts)), texts.shape[1])
        while len(programs) > _MOST_PROGRAMS or (
            len(programs) > 1 and sum(program.classes for program in programs.values()) > _MOST_CLASSES
        ):
            programs.popitem(last=False)
        return programs[key]


def _texts(module: YoloWorld, vocabulary: Vocabulary) -> Tensor:
    return vocabulary.embeddings.to(next(module.parameters()))[None]


def _blank(module: YoloWorld, source: Source) -> Tensor:
    return next(module.parameters()).new_empty(1, *source.letterbox.canvas[::-1], 3)


def _draw(source: Source, canvas: Tensor) -> None:
    pixels = torch.from_numpy(source.pixels).to(canvas.device)
    detection.letterbox(canvas[0], pixels, *source.letterbox.corner, *source.letterbox.scaled)


def _by_layers(
    module: YoloWorld, source: Source, vocabulary: Vocabulary, rule: Suppression
) -> tuple[Tensor, ...]:
    if not (features := source.features):
        _draw(source, canvas := _blank(module, source))
        features = module.features(canvas)
    levels = module.levels(features, _texts(module, vocabulary))
    hidden = torch.cat([level.hidden.flatten(1, 2) for level in levels], 1)
    skipped = int(vocabulary.background)
    boxes, scores = decoded(levels)
    if rule.multi_label:
        return _suppressed(boxes, scores[..., skipped:], None, hidden, rule)
    best, ids = scores.max(2)
    return _suppressed(boxes, best[..., None], ids - skipped, hidden, rule)


def _suppressed(
    boxes: Tensor, scores: Tensor, class_ids: Tensor | None, hidden: Tensor, rule: Suppression
) -> tuple[Tensor, ...]:
    kept = detection_nms(boxes, scores, class_ids=class_ids, **asdict(rule))
    return boxes, scores, hidden, kept.counts, kept.indices, kept.boxes, kept.scores, kept.class_ids


def _embeddings(module: YoloWorld, hidden: Tensor, anchors: Tensor, letterbox: Letterbox) -> Tensor:
    vectors, first = torch.empty(len(anchors), module.config.text_dim), 0
    for head, stride in zip(module.heads, STRIDES, strict=True):
        end = first + letterbox.canvas[0] * letterbox.canvas[1] // stride**2
        if (own := (first <= anchors) & (anchors < end)).any():
            vectors[own.cpu()] = head.embeddings(hidden[anchors[own]]).to(vectors)  # type: ignore[operator]
        first = end
    return vectors
