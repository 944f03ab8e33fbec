"""The fonts that a PDF names but does not embed. PDFium's own lack most of Polish, and all of Cyrillic."""

import ctypes
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import cache
from typing import Any

import pypdfium2 as pdfium
from pypdfium2 import raw

_TRUETYPE = b"\0\1\0\0"
_FAMILIES = {raw.FXFONT_FF_FIXEDPITCH: b"Liberation Mono", raw.FXFONT_FF_ROMAN: b"Liberation Serif"}


def missing_letters(page: Any) -> tuple[str, float]:
    """Those that PDFium would leave out, and their share of the page's letters."""
    with closing(page.get_textpage()) as text:
        letters = [
            (place, letter)
            for place in range(text.count_chars())
            if (letter := chr(min(raw.FPDFText_GetUnicode(text, place), 0x10FFFF))).isalpha()
        ]
        missing = "".join(x for place, x in letters if not x.isascii() and _lacks_glyph(text, place, x))
    return missing, len(missing) / max(len(letters), 1)


def _lacks_glyph(text: Any, place: int, letter: str) -> bool:
    drawn = raw.FPDFText_GetTextObject(text, place)
    if not drawn or raw.FPDFTextObj_GetTextRenderMode(drawn) == raw.FPDF_TEXTRENDERMODE_INVISIBLE:  # OCR's
        return False
    font = raw.FPDFTextObj_GetFont(drawn)
    return not (raw.FPDFFont_GetIsEmbedded(font) or raw.FPDFFont_GetGlyphPath(font, ord(letter), 1.0))


@contextmanager
def substitute_fonts() -> Iterator[None]:
    """Fonts that are loaded meanwhile, and that the system lacks, become its Liberation fonts."""
    _substitutes().active = True
    try:
        yield
    finally:
        _substitutes().active = False


@cache
def _substitutes() -> "_Substitutes":
    (fonts := _Substitutes(pdfium.PdfSysfontBase.SINGLETON)).setup()
    return fonts


class _Substitutes(pdfium.PdfSysfontBase):  # type: ignore[misc]
    active = False

    def MapFont(
        self, _: Any, weight: int, italic: int, charset: int, kind: int, name: Any, exact: Any
    ) -> Any:
        found = super().MapFont(_, weight, italic, charset, kind, name, exact)
        if found or not self.active or charset == raw.FXFONT_SYMBOL_CHARSET:
            return found
        family = next((family for flag, family in _FAMILIES.items() if kind & flag), b"Liberation Sans")
        return super().MapFont(_, weight, italic, charset, 0, ctypes.create_string_buffer(family), exact)

    def GetFontData(self, _: Any, font: Any, table: int, buffer: Any, size: int) -> int:
        length = super().GetFontData(_, font, table, buffer, size)
        if self.active and 0 < length <= size and (data := ctypes.string_at(buffer, length))[:4] == _TRUETYPE:
            ctypes.memmove(buffer, edited := _like_pdfiums_own(data), min(len(edited), length))
        return length


def _like_pdfiums_own(data: bytes) -> bytes:
    """With no Mac Roman cmap, which would override the PDF's encoding, and no box for a missing letter."""
    font = bytearray(data)
    cmap, head, loca = (int.from_bytes(data.partition(x)[2][4:8], "big") for x in (b"cmap", b"head", b"loca"))
    for place in range(cmap + 4, cmap + 4 + 8 * data[cmap + 3], 8):
        font[place : place + 4] = data[place : place + 4].replace(b"\0\1\0\0", b"\0\1\0\xff")
    width = 4 if data[head + 51] else 2
    font[loca : loca + width] = data[loca + width : loca + 2 * width]  # glyph 0 starts where it ends
    return bytes(font)
