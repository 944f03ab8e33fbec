import copy
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...checks import expect_number
from ...data.checkpoint import Checkpoint
from ...data.result import Result
from ...runtime import gate
from ...runtime.device import Row
from ...runtime.modes import defaulting_to_cpu
from ..detector import Detector
from ..frames import Picture, frame
from ..phrases import noun_phrases, one_sentence
from ..predictor import Predictor
from ..steps import Encoded, Group, Options, Prepared, Size, read_prompt
from . import detector
from .detector import Found, Source, Suppression
from .framing import CANVASES, LOOK, Letterbox
from .modules import YoloWorld
from .text import TextEncoder
from .vocabulary import Vocabularies, Vocabulary
from .weights import Loaded, load_released, load_saved, save

MAX_DETECTIONS = 30_000  # as many as there are candidates
_SWITCHES = ("background", "multi_label", "class_agnostic", "embeddings")

Spans = list[list[tuple[int, int]]]


@dataclass(frozen=True)
class _Plan:
    vocabulary: Vocabulary
    rule: Suppression
    embeddings: bool
    spans: Spans | None  # of each name, in the sentence that it came from


class YoloWorldPredictor(Detector[_Plan, Source, Source, tuple[Row, Letterbox]]):
    family = "YOLO-World"
    tasks = ("detect", "ground")
    options = ("threshold", "iou_threshold", "max_detections", "text_embeddings", "canvas", *_SWITCHES)
    encode_options = ("canvas",)

    module: YoloWorld

    def __init__(self, loaded: Loaded, text_encoder: str | None = None) -> None:
        self.module = loaded.module
        self._text_encoder, dim = text_encoder or loaded.text_encoder, loaded.module.config.text_dim
        encoder = TextEncoder(self._text_encoder, dim, loaded.tower, self.device)
        self._vocabularies = Vocabularies(encoder, dim, loaded.vocabulary)

    @classmethod
    def from_checkpoint(
        cls,
        files: Checkpoint | Path,
        device: torch.device,
        dtype: torch.dtype,
        text_encoder: str | None = None,
    ) -> Predictor:
        if isinstance(files, Path):
            return cls(load_released(files, device, dtype), text_encoder)
        return cls(load_saved(files, device, dtype), text_encoder)

    @property
    def vocabulary(self) -> list[str] | None:
        """The names that are found when there is no prompt."""
        stored = self._vocabularies.stored
        return None if stored is None else list(stored.names)

    classes = vocabulary

    def set_vocabulary(
        self, names: Sequence[str], *, text_embeddings: Any = None, background: bool = False
    ) -> None:
        """Makes these the names that are found without a prompt. `save` keeps them, with their embeddings."""
        with defaulting_to_cpu():
            stored = self._vocabulary(read_prompt(names), text_embeddings, background)
        self._vocabularies = Vocabularies(self._vocabularies.encoder, self.module.config.text_dim, stored)

    def embed(self, names: Sequence[str]) -> Tensor:
        """The unit embeddings [names, dim] that `predict` would use, on the CPU."""
        self._vocabularies.encoder.move_to(self.device)  # training moves the module
        with defaulting_to_cpu():
            return self._vocabularies.embed(names)

    def reparameterize(
        self,
        names: Sequence[str] | None = None,
        *,
        text_embeddings: Any = None,
        background: bool | None = None,
    ) -> "YoloWorldPredictor":
        """A copy with one vocabulary, by default the stored one, folded into its weights."""

        def fold() -> Loaded:
            vocabulary = self._vocabulary(read_prompt(names), text_embeddings, background)
            if not gate.is_plain(self.module):
                raise ValueError("a module with hooks or adapters cannot be folded; merge or remove them")
            module = copy.deepcopy(self.module).eval()
            if module.texts is None:
                module.fix(vocabulary.embeddings.to(self.device, self.dtype, copy=True))
            return Loaded(module, vocabulary, None, None)

        folded = type(self)(self._infer(fold))
        folded.quantize = self.quantize
        return folded

    def _save(self, folder: Path) -> None:
        known = self._vocabularies
        save(folder, Loaded(self.module, known.stored, known.encoder.tower, self._text_encoder))

    def _vocabulary(self, names: list[str], embeddings: Any, background: bool | None) -> Vocabulary:
        stored = self._vocabularies.stored
        if self.module.texts is None:
            return self._vocabularies.get(names, embeddings, background)
        assert stored is not None
        other_names = tuple(names) not in ((), stored.names)
        if other_names or embeddings is not None or background == (not stored.background):
            raise ValueError(
                f"this model's vocabulary is folded into its weights, as {list(stored.names)!r:.200}; "
                "predict without a prompt, or use the model that it was made from"
            )
        return stored

    def _plan(self, task: str, texts: list[str], options: Options) -> _Plan:
        for name in _SWITCHES:
            if not isinstance(options.get(name, False), bool | np.bool_):
                raise TypeError(f"{name} must be True or False, not {options[name]!r}")
        _canvas(options)
        iou_threshold, most = options.get("iou_threshold", 0.7), options.get("max_detections", 300)
        expect_number("iou_threshold", iou_threshold, 0, 1)
        expect_number("max_detections", most, 1, MAX_DETECTIONS, whole=True)
        background, multi_label, class_agnostic, embeddings = (options.get(name) for name in _SWITCHES)
        if embeddings and self.module.heads[0].contrast is None:
            raise ValueError("folding a v2 model removes its embeddings; use the model that it was made from")
        spans = None
        if task == "ground":
            texts, spans = _phrases(one_sentence(texts))
        thresholds = float(options.get("threshold", 0.25)), float(iou_threshold)
        rule = Suppression(*thresholds, int(most), bool(multi_label), bool(class_agnostic))
        vocabulary = self._vocabulary(texts, options.get("text_embeddings"), background)
        return _Plan(vocabulary, rule, bool(embeddings), spans)

    def _frame_options(self, size: Size, options: Options) -> Options:
        bounds = options.get("image_size") or (self.module.config.image_size,) * 2
        return {"image_size": bounds, "canvas": _canvas(options)}

    def _frame(self, image: Picture, options: Options) -> Source:
        used = self._frame_options(image.size, options)
        letterbox = Letterbox.around(image.size, used["image_size"], used["canvas"])
        return Source(letterbox, frame(image, [letterbox.scaled], LOOK, self.device))

    _frame_on_device = _frame

    def _encode(self, framed: Source) -> Source:
        return detector.encode(self.module, framed)

    def _group(self, source: Source | Encoded[Source], plan: _Plan) -> Group | None:
        if isinstance(source, Encoded):
            return None
        return self._on_canvas(source.letterbox.canvas, plan.vocabulary.key, plan.rule, plan.embeddings)

    def _start_batch(
        self, batch: Sequence[Prepared[Source, Source]], plan: _Plan
    ) -> list[tuple[Row, Letterbox]]:
        sources = [x.source.features if isinstance(x.source, Encoded) else x.source for x in batch]
        rows = detector.detect(
            self.module, self._graphs(True), sources, plan.vocabulary, plan.rule, plan.embeddings
        )
        return [(row, source.letterbox) for row, source in zip(rows, sources, strict=True)]

    def _finish(self, output: tuple[Row, Letterbox], size: Size, plan: _Plan) -> Result:
        found, letterbox = Found.of(output[0]), output[1]
        ids = found.class_ids.tolist()
        return Result(
            boxes=letterbox.to_image(found.boxes),
            scores=found.scores,
            class_ids=found.class_ids,
            labels=[plan.vocabulary.names[i] for i in ids],
            spans=None if plan.spans is None else [list(plan.spans[i]) for i in ids],
            embeddings=found.embeddings,
        )


def _canvas(options: Options) -> str:
    if (canvas := options.get("canvas", CANVASES[0])) not in CANVASES:
        raise ValueError(f"canvas must be {' or '.join(map(repr, CANVASES))}, not {canvas!r}")
    return canvas


def _phrases(sentence: str) -> tuple[list[str], Spans]:
    """A sentence's noun phrases, each once. One that has none is a phrase itself."""
    whole = len(sentence) - len(sentence.lstrip()), len(sentence.rstrip())
    spans: dict[str, list[tuple[int, int]]] = {}
    for start, end in noun_phrases(sentence) or [whole]:
        spans.setdefault(" ".join(sentence[start:end].casefold().split()), []).append((start, end))
    return [sentence[slice(*first)] for first, *_ in spans.values()], list(spans.values())
