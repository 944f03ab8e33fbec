"""Draws a result on its image."""

import colorsys
import textwrap
from collections.abc import Sequence

import torch
from PIL import Image, ImageDraw
from torch import Tensor

from .rle import Masks
from .tags import font_of, largest_font, placed

Colour = tuple[int, ...]

_MASK_OPACITY = 110
_LABEL_CHARACTERS = 60
_TEXT_LINES = 12


def draw(
    picture: Image.Image,
    numbers: Sequence[int],
    *,
    boxes: Tensor | None = None,
    quads: Tensor | None = None,
    masks: Masks | None = None,
    labels: Sequence[str] | None = None,
    scores: Tensor | None = None,
    track_ids: Tensor | None = None,
    text: str | None = None,
) -> Image.Image:
    """Paints on `picture`, and returns it or a taller copy with the text beneath. `numbers` pick colours."""
    font_size, colours = largest_font(picture.size), [colour_of(number) for number in numbers]
    for mask, colour in zip(masks or (), colours, strict=False):
        picture.paste(colour, mask=Image.fromarray(mask.byte().mul_(_MASK_OPACITY).numpy()))

    canvas, reach = ImageDraw.Draw(picture), 2 * max(picture.size)
    corners = torch.empty(0, 4) if boxes is None else boxes.nan_to_num().clamp(-reach, reach)
    rows = corners.view(-1, 2, 2).sort(1)[0].flatten(1).tolist()
    for i, (x1, y1, x2, y2) in enumerate(rows):
        outline = [x1, y1, x2, y1, x2, y2, x1, y2] if quads is None else quads[i].flatten().tolist()
        thickness = max(1, round(min(font_size / 7, (x2 - x1) / 12, (y2 - y1) / 12)))
        canvas.line(outline + outline[:4], colours[i], thickness, joint="curve")

    wordings, sure = {}, [] if scores is None else scores.tolist()
    for i in sorted(range(len(rows)), key=lambda i: -sure[i] if sure else 0):
        track = "" if track_ids is None or track_ids[i] < 0 else f"#{track_ids[i]}"
        name = f"{track} {_shortened(labels[i]) if labels else ''}".strip()
        wordings[i] = [x for x in (f"{name} {sure[i]:.2f}".strip() if sure else "", name, track) if x]
    # The best of each class tells what its colour means. Lines of text are no classes.
    best = {} if quads is not None else {numbers[i]: i for i in reversed(wordings)}
    for tag in placed(picture.size, rows, wordings, {*best.values()}):
        left, top, right, bottom = tag.box
        canvas.rectangle((left, top, right - 1, bottom - 1), colours[tag.instance])
        canvas.text(((left + right) / 2, (top + bottom) / 2), tag.text, "black", tag.font, "mm")
    return _with_text(picture, text, font_size) if text and not rows else picture


def _shortened(label: str) -> str:
    line = " ".join(label.split())
    return line if len(line) <= _LABEL_CHARACTERS else f"{line[: _LABEL_CHARACTERS - 1]}…"


def _with_text(picture: Image.Image, text: str, font_size: int) -> Image.Image:
    columns = max(12, int((picture.width - font_size) / (0.55 * font_size)))
    lines = textwrap.wrap(text, columns, max_lines=_TEXT_LINES, placeholder=" ...")
    leading = round(1.35 * font_size)
    sheet = Image.new("RGB", (picture.width, picture.height + len(lines) * leading + font_size), "white")
    sheet.paste(picture)
    for i, line in enumerate(lines):
        corner = font_size // 2, picture.height + font_size // 2 + i * leading
        ImageDraw.Draw(sheet).text(corner, line, "black", font_of(font_size))
    return sheet


def colour_of(number: int) -> Colour:
    # Steps of the golden ratio keep any few hues far apart.
    return tuple(round(255 * part) for part in colorsys.hsv_to_rgb(number * 0.618034 % 1, 0.62, 1))
