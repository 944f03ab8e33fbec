"""Where the labels of a picture go, so that they hide neither each other nor a small object."""

import functools
import math
from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import ImageFont

Box = Sequence[float]

_CELLS = 500  # along the longer side of the map of what is taken
_LEAST_FONT = 10


class Tag(NamedTuple):
    instance: int
    text: str
    box: tuple[int, int, int, int]
    font: ImageFont.FreeTypeFont


@functools.lru_cache(64)
def font_of(size: int) -> ImageFont.FreeTypeFont:
    """Ours, with the layout that needs no library of the system's, so that every machine draws the same."""
    path = Path(__file__).with_name("font") / "DejaVuSans.ttf"
    return ImageFont.truetype(path, size, layout_engine=ImageFont.Layout.BASIC)


def largest_font(size: tuple[int, int]) -> int:
    return max(_LEAST_FONT + 1, round(max(size) / 55))


def placed(
    size: tuple[int, int], boxes: Sequence[Box], wordings: dict[int, list[str]], needed: set[int]
) -> Iterator[Tag]:
    """In the order of `wordings`, each instance gets the first of its own that finds room, or no tag.

    One that is `needed` may cover a small object.
    """
    largest, cell = largest_font(size), max(1, max(size) // _CELLS)
    tags, small = np.zeros((2, size[1] // cell + 1, size[0] // cell + 1), bool)

    def cells(box: Box) -> tuple[slice, slice]:
        x1, y1, x2, y2 = (max(0, edge) / cell for edge in box)
        return slice(int(y1), math.ceil(y2)), slice(int(x1), math.ceil(x2))

    for x1, y1, x2, y2 in boxes:
        if min(x2 - x1, y2 - y1) < 3 * largest:
            small[cells((x1 + cell, y1 + cell, x2 - cell, y2 - cell))] = True
    for index, texts in wordings.items():
        x1, y1, x2, y2 = box = boxes[index]
        font = font_of(round(min(largest, max(_LEAST_FONT, largest / 2, min(x2 - x1, y2 - y1) / 4))))
        options = (
            Tag(index, text, spot, font)
            for text in texts
            for spot in _spots(
                box, math.ceil(font.getlength(text) + font.size / 3), round(font.size * 1.25), size
            )
            if not tags[cells(spot)].any()
        )
        if (first := next(options, None)) is None:
            continue
        clear = (x for x in chain([first], options) if not small[cells(x.box)].any())
        if tag := next(clear, first if index in needed else None):
            tags[cells(tag.box)] = True
            yield tag


def _spots(box: Box, width: int, height: int, size: tuple[int, int]) -> Iterator[tuple[int, int, int, int]]:
    """Above, inside, below and beside the box, each moved into the picture."""
    x1, y1, x2, y2 = map(round, box)
    corners = (x1, y1 - height), (x1, y1), (x1, y2), (x2 - width, y1 - height), (x2, y1), (x1 - width, y1)
    for left, top in corners:
        left, top = max(0, min(left, size[0] - width)), max(0, min(top, size[1] - height))
        yield left, top, left + width, top + height
