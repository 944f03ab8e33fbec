"""Draws a result on its image."""

import colorsys
import functools
import textwrap
from typing import TYPE_CHECKING

from PIL import Image, ImageDraw, ImageFont

if TYPE_CHECKING:
    from .result import Result

Colour = tuple[int, ...]
Font = ImageFont.FreeTypeFont | ImageFont.ImageFont

_MASK_OPACITY = 110
_LABEL_CHARACTERS = 60
_TEXT_LINES = 12


def draw(result: "Result", picture: Image.Image) -> Image.Image:
    """Paints on `picture`, and returns it or a taller copy with the result's text beneath."""
    font_size = max(11, round(max(picture.size) / 55))
    font, thickness = _font(font_size), max(2, round(font_size / 7))
    colours = [colour_of(number) for number in result.label_numbers()]
    for mask, colour in zip(result.masks or (), colours, strict=False):
        picture.paste(colour, mask=Image.fromarray(mask.byte().mul_(_MASK_OPACITY).numpy()))

    canvas = ImageDraw.Draw(picture)
    boxes = [] if result.boxes is None else result.boxes.tolist()
    for i, (x1, y1, x2, y2) in enumerate(boxes):
        outline = [x1, y1, x2, y1, x2, y2, x1, y2]
        corners = outline if result.quads is None else result.quads[i].flatten().tolist()
        canvas.line(corners + corners[:4], colours[i], thickness, joint="curve")
    # Tags come last, so that no outline crosses one, and the first instance's lies on top.
    for i, (x1, y1, x2, y2) in reversed(list(enumerate(boxes))):
        label = " ".join(result.labels[i].split())[:_LABEL_CHARACTERS] if result.labels else ""
        score = "" if result.scores is None else f"{result.scores[i]:.2f}"
        if tag := f"{label} {score}".strip():
            width, height = canvas.textlength(tag, font) + 2 * thickness, font_size * 1.3
            left = max(0, min(x1, x2, picture.width - width))
            top = max(0, min(y1, y2, picture.height) - height)
            canvas.rectangle((left, top, left + width, top + height), colours[i])
            canvas.text((left + thickness, top), tag, "black", font)
    return _with_text(picture, result.text, font_size) if result.text and not boxes else picture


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
