"""Falcon OCR: an image as one piece of text, or a page region by region."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from PIL import Image

from ...data.images import load_image
from ...data.result import Generation, Result
from ...engine.request import Answer, Context, Request
from ..frames import Framed, Picture
from ..region import Box, expect_inside, read_region, touches
from ..steps import Decoding, Encoded, Options, Size
from . import KINDS
from .framing import FRAMING_OPTIONS, Framing
from .layout import DEFAULT_DETECTOR, PageDetector, Region, markdown, regions_to_read
from .modules import Falcon
from .predictor import SEARCH_OPTIONS, FalconPredictor, Search
from .vocabulary import Vocabulary

Detector = Callable[[Image.Image], Result]
_Reading = Decoding[Sequence[Region]]  # which are none unless it reads a page by its layout


@dataclass(frozen=True)
class _Plan:
    kind: str
    region: Box | None
    detector: Detector | None
    threshold: float
    figures: bool
    framing: Framing
    search: Search


class OcrPredictor(FalconPredictor[_Plan, Framed | Image.Image, _Reading]):
    family = "Falcon OCR"
    tasks = ("ocr",)
    options = (
        "kind",
        "layout",
        "figures",
        "region",
        "threshold",
        "loop_tokens",
        *FRAMING_OPTIONS,
        *SEARCH_OPTIONS,
    )
    shortest_side, most_new_tokens = 64, 4096
    special_tokens = ("OCR_PLAIN",)

    def __init__(self, module: Falcon, vocabulary: Vocabulary) -> None:
        super().__init__(module, vocabulary)
        self._detectors: dict[tuple[str, torch.device], Detector] = {}

    def _plan(self, task: str, texts: list[str], options: Options) -> _Plan:
        if texts:
            raise ValueError(f"Falcon OCR takes no prompt; the option kind takes {', '.join(KINDS)}")
        kind, layout = options.get("kind", "text"), options.get("layout", False)
        if kind not in KINDS:
            raise ValueError(f"kind must be one of {', '.join(KINDS)}, not {kind!r}")
        if layout is not False and options.keys() & {"kind", "region"}:
            raise ValueError("layout finds the regions and their kinds itself; leave out kind and region")
        if layout is False and "threshold" in options:
            raise ValueError("threshold is the lowest score of a region, so it needs layout=True")
        if layout is False and options.get("figures"):
            raise ValueError("figures are regions of a page, so they need layout=True")
        region, threshold = read_region(options.get("region")), options.get("threshold", 0.3)
        framing, search = self.framing(options), self._search(options)
        return _Plan(
            kind, region, self._detector(layout), threshold, bool(options.get("figures")), framing, search
        )

    def _detector(self, layout: Any) -> Detector | None:
        if layout is False or callable(layout):
            return layout or None
        if layout is not True and not isinstance(layout, str | os.PathLike):
            raise TypeError(f"layout must be True, False, a checkpoint or a callable, not {layout!r:.80}")
        key = DEFAULT_DETECTOR if layout is True else os.path.expanduser(layout), self.device
        if key not in self._detectors:
            self._detectors[key] = PageDetector(*key)
        return self._detectors[key]

    def _frame(self, image: Picture, options: Options) -> Framed | Image.Image:
        """Regions are cut from the image at its own size."""
        if options.get("layout", False) is False and "region" not in options:
            return self.framing(options).frame(image, self.device)
        return image if isinstance(image, Image.Image) else image.on_host()

    _frame_on_device = _frame

    def _start(
        self, source: Framed | Image.Image | Encoded[Context[Framed]], size: Size, plan: _Plan
    ) -> _Reading:
        if isinstance(source, Encoded) and (plan.detector or plan.region):
            source = load_image(source.image)
        if isinstance(source, Image.Image):
            if plan.detector:
                return self._start_page(source, plan.detector(source.copy()), plan)
            assert plan.region is not None
            expect_inside(plan.region, size)
            source = plan.framing.frame(_crop(source, plan.region), self.device)
        return self._submit([self._reading(source, plan.kind, plan)], ())

    def _start_page(self, page: Image.Image, found: Result, plan: _Plan) -> _Reading:
        regions = [
            x for x in regions_to_read(found, plan.threshold, plan.figures) if touches(x.box, page.size)
        ]
        if not any(each.kind for each in regions):
            regions.append(Region((0, 0, *page.size), "text", 1.0))
        read = [each for each in regions if each.kind]
        crops = (plan.framing.frame(_crop(page, each.box), self.device) for each in read)
        requests = [self._reading(crop, each.kind, plan) for crop, each in zip(crops, read, strict=True)]
        return self._submit(requests, regions)

    def _reading(
        self, source: Framed | Encoded[Context[Framed]], kind: str | None, plan: _Plan
    ) -> Request[Framed]:
        kind = kind if self.module.config.prompts_by_kind else "text"
        return self._request(self._context(source), instruction(self.vocabulary, kind), plan.search)

    def _finish(self, output: _Reading, size: Size, plan: _Plan) -> Result:
        answers, regions = output.answers(), output.kept
        found, texts = [answer.best for answer in answers], [self._text(answer) for answer in answers]
        generations = [Generation(None, list(each.tokens[1:]), None, each.truncated) for each in found]
        result = Result(text=texts[0], truncated=any(x.truncated for x in found), generations=generations)
        if regions:
            read = iter(texts)
            texts = [next(read) if each.kind else "" for each in regions]
            boxes, labels, scores = zip(*regions, strict=True)
            result.boxes, result.scores = (torch.tensor(x, dtype=torch.float32) for x in (boxes, scores))
            result.labels, result.texts, result.text = list(labels), texts, markdown(regions, texts)
        return result

    def _text(self, answer: Answer) -> str:
        return self.vocabulary.decode(answer.best.tokens[1 : None if answer.best.truncated else -1])


def instruction(words: Vocabulary, kind: str | None) -> list[int]:
    return [*words.encode(f"Extract the {kind} content from this image.\n"), words["OCR_PLAIN"]]


def _crop(image: Image.Image, box: Box) -> Image.Image:
    """At least one pixel of a box that touches the image."""
    left, top = (max(0, int(edge)) for edge in box[:2])
    right, bottom = (min(side, int(edge + 0.5)) for side, edge in zip(image.size, box[2:], strict=True))
    return image.crop((left, top, max(right, left + 1), max(bottom, top + 1)))
