"""Finds objects in a large image by its tiles, beside the whole."""

import math
from collections.abc import Callable
from itertools import chain, product, repeat
from typing import Any, NamedTuple, TypeVar

import torch
from PIL import Image

from ..checks import expect_number
from ..data.result import Result
from .pipeline import Pipeline
from .seams import Window, merged
from .steps import MAX_IMAGE_SIDE, Call, Encoded, Options, Size, Steps

T = TypeVar("T")

OVERLAP, MOST_TILES = 0.1, 10_000


def call_of(model: Steps, task: str | None, options: dict[str, Any]) -> Call:
    """With the option `tile`, it is a call of the model on each tile."""
    options = dict(options)
    side, overlap = options.pop("tile", None), options.pop("tile_overlap", None)
    call = Call(model, task, options)
    if side is None:
        if overlap is not None:
            raise ValueError("tile_overlap needs tile")
        return call
    expect_number("tile", side, 32, MAX_IMAGE_SIDE, whole=True)
    expect_number("tile_overlap", overlap := OVERLAP if overlap is None else overlap, 0, 0.5)
    if call.task in ("caption", "ocr") or "region" in call.options:
        raise ValueError("tile is for finding objects in a whole image; not for text, nor with region")
    return Call(_Tiled(call, int(side), overlap), None, {"batch_size": call.batch_size})


def windows(size: Size, side: int, overlap: float) -> list[Window]:
    """The fewest squares that overlap enough, evenly spread. One alone would be the image itself."""

    def spans(length: int) -> list[tuple[int, int]]:
        gaps = max(0, math.ceil((length - side) / (side * (1 - overlap))))
        starts = (i * (length - side) // max(1, gaps) for i in range(gaps + 1))
        return [(start, min(start + side, length)) for start in starts]

    columns, rows = map(spans, size)
    if (count := len(columns) * len(rows)) > MOST_TILES:
        raise ValueError(f"the image would make {count:,} tiles, and the limit is {MOST_TILES:,}; raise tile")
    return [(x1, y1, x2, y2) for (y1, y2), (x1, x2) in product(rows, columns) if count > 1]


class _Plan(NamedTuple):
    prompt: list[str] | None


class _Tiled(Steps[_Plan, Image.Image, None, Result]):
    family, tasks, options = "a tiled model", ("tiles",), ()

    def __init__(self, call: Call, side: int, overlap: float) -> None:
        self._call, self._side, self._overlap = call, side, overlap

    @property
    def device(self) -> torch.device:
        return self._call.device

    def _plan(self, task: str, texts: list[str], options: Options) -> _Plan:
        self._call.plan(None, texts or None)
        return _Plan(texts or None)

    def _frame(self, image: Image.Image, options: Options) -> Image.Image:
        return image

    def _encode(self, framed: Image.Image) -> None:
        raise TypeError("tiles are not encoded")

    def _start(self, source: Image.Image | Encoded[None], size: Size, plan: _Plan) -> Result:
        assert isinstance(source, Image.Image)
        tiles = windows(size, self._side, self._overlap)
        pictures = chain([source], map(source.crop, tiles))
        results = Pipeline(self._call, zip(pictures, repeat(plan.prompt)), False, False).results()
        if (whole := next(results)).boxes is None:
            results.close()
            raise ValueError("tile is for finding objects, and this task gives no boxes")
        # A result would keep its tile.
        return merged(whole, [x.of(b"") for x in results], tiles) if tiles else whole

    def _finish(self, output: Result, size: Size, plan: _Plan) -> Result:
        return output

    def _infer(self, work: Callable[[], T]) -> T:
        return self._call.model._infer(work)
