"""Draws a result on its image."""

import colorsys
import functools
import textwrap
from collections.abc import Sequence

from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

from .rle import Masks

Colour = tuple[int, ...]
Font = ImageFont.FreeTypeFont | ImageFont.ImageFont

_MASK_OPACITY = 110
_LABEL_CHARACTERS = 60
_TEXT_LINES = 12


def draw(
    picture: Image.Image,
    numbers: Sequence[int],
    *,
    boxes: Tensor | None,
    quads: Tensor | None,
    masks: Masks | None,
    labels: Sequence[str] | None,
    scores: Tensor | None,
    text: str | None,
) -> Image.Image:
    """Paints on `picture`, and returns it or a taller copy with the text beneath. `numbers` pick colours."""
    font_size = max(11, round(max(picture.size) / 55))
    font, thickness = _font(font_size), max(2, round(font_size / 7))
    colours = [colour_of(number) for number in numbers]
    for mask, colour in zip(masks or (), colours, strict=False):
        picture.paste(colour, mask=Image.fromarray(mask.byte().mul_(_MASK_OPACITY).numpy()))

    canvas = ImageDraw.Draw(picture)
    rows = [] if boxes is None else boxes.tolist()
    for i, (x1, y1, x2, y2) in enumerate(rows):
        outline = [x1, y1, x2, y1, x2, y2, x1, y2]
        corners = outline if quads is None else quads[i].flatten().tolist()
        canvas.line(corners + corners[:4], colours[i], thickness, joint="curve")
    # Tags come last, so that no outline crosses one, and the first instance's lies on top.
    for i, (x1, y1, x2, y2) in reversed(list(enumerate(rows))):
        label = " ".join(labels[i].split())[:_LABEL_CHARACTERS] if labels else ""
        score = "" if scores is None else f"{scores[i]:.2f}"
        if tag := f"{label} {score}".strip():
            width, height = canvas.textlength(tag, font) + 2 * thickness, font_size * 1.3
            left = max(0, min(x1, x2, picture.width - width))
            top = max(0, min(y1, y2, picture.height) - height)
            canvas.rectangle((left, top, left + width, top + height), colours[i])
            canvas.text((left + thickness, top), tag, "black", font)
    return _with_text(picture, text, font_size) if text and not rows else picture


def _with_text(picture: Image.Image, text: str, font_size: int) -> Image.Image:
    columns = max(12, int((picture.width - font_size) / (0.55 * font_size)))
    lines = textwrap.wrap(text, columns, max_lines=_TEXT_LINES, placeholder=" ...")
    leading = round(1.35 * font_size)
    sheet = Image.new("RGB", (picture.width, picture.height + len(lines) * leading + font_size), "white")
    sheet.paste(picture)
    for i, line in enumerate(lines):
        corner = font_size // 2, picture.height + font_size // 2 + i * leading
        ImageDraw.Draw(sheet).text(corner, line, "black", _font(font_size))
    return sheet


@functools.cache
def _font(size: int) -> Font:
    try:
        return ImageFont.truetype("DejaVuSans.ttf", size)  # Pillow's own font has little beyond ASCII
    except OSError:
        return ImageFont.load_default(size)


def colour_of(number: int) -> Colour:
    # Steps of the golden ratio keep any few hues far apart.
    return tuple(round(255 * part) for part in colorsys.hsv_to_rgb(number * 0.618034 % 1, 0.62, 1))
