"""A PDF's pages, drawn by PDFium. It leaves out what it cannot draw without a word, so that is checked."""

import ctypes
import io
import math
import re
import threading
import zlib
from contextlib import closing
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import pypdfium2 as pdfium
from noto_cjk_sans_jp_regular import FONT_PATH  # which has Chinese and Korean too
from PIL import Image
from pypdfium2 import PdfSysfontBase, raw

from .base import MAX_PIXELS, Pages

_POINTS_PER_INCH = 72
_CJK = (
    raw.FXFONT_SHIFTJIS_CHARSET,
    raw.FXFONT_HANGEUL_CHARSET,
    raw.FXFONT_GB2312_CHARSET,
    raw.FXFONT_CHINESEBIG5_CHARSET,
)
_LAST_LATIN = "\u024f"  # PDFium has fonts of its own up to here
_MISSING_LETTERS = 0.1  # the share of a page's letters that may have no glyph
_LOCK = threading.Lock()  # PDFium allows one thread at a time, whichever the file


class Pdf(Pages):
    def __init__(self, path: Path, dpi: float) -> None:
        with _LOCK:
            _add_cjk_font()
            self._file, self._dpi = pdfium.PdfDocument(path), dpi
            if self._file.get_formtype() == raw.FORMTYPE_XFA_FULL:
                self._file.close()
                raise ValueError(
                    "it is an XFA form, which only Adobe's viewers draw; print it to a PDF there"
                )
            # Fields are drawn only in a form, and pages that were split off or merged have lost theirs.
            self._file.get_formtype = lambda: raw.FORMTYPE_ACRO_FORM
            self._file.init_forms()

    def count(self) -> int:
        with _LOCK:
            return len(self._file)

    def read(self, index: int) -> Image.Image:
        with _LOCK, closing(self._file[index]) as page:
            unit = _user_unit(self._saved(index)) if self._has_user_units else 1
            scale = self._dpi / _POINTS_PER_INCH * unit
            if math.prod(math.ceil(side * scale) for side in page.get_size()) > MAX_PIXELS:
                raise ValueError(f"the page has over {MAX_PIXELS:,} pixels at {self._dpi:g} dpi; lower --dpi")
            _expect_glyphs(page)
            with closing(page.render(scale)) as bitmap:
                image = bitmap.to_pil()
            if image.getextrema() == ((255, 255),) * 3 and not self._is_empty(page, index):
                raise ValueError("the page is damaged, and would be blank")
            return image

    def close(self) -> None:
        with _LOCK:
            self._file.close()

    @cached_property
    def _has_user_units(self) -> bool:
        """PDFium ignores that key, and gives no way to read it but in what it saves."""
        self._file.save(seeker := _Seeker(b"UserUnit"))
        return seeker.found

    def _saved(self, index: int) -> bytes:
        """The page alone, with no encryption and no object streams."""
        with closing(pdfium.PdfDocument.new()) as alone:
            alone.import_pages(self._file, [index])
            alone.save(file := io.BytesIO())
        return file.getvalue()

    def _is_empty(self, page: Any, index: int) -> bool:
        objects = list(page.get_objects())
        try:
            for each in objects:
                if each.type == raw.FPDF_PAGEOBJ_IMAGE:
                    each.get_bitmap().close()
            return bool(objects) or not re.search(rb"\b(Do|Tj|TJ)\b", _contents(self._saved(index)))
        except (pdfium.PdfiumError, zlib.error):
            return False


class _Seeker(io.RawIOBase):
    """A file that keeps only whether a word was written to it."""

    def __init__(self, word: bytes) -> None:
        self._word, self._tail, self.found = word, b"", False

    def write(self, data: Any) -> int:
        text = self._tail + bytes(data)
        self._tail, self.found = text[-len(self._word) :], self.found or self._word in text
        return len(data)


def _user_unit(saved: bytes) -> float:
    """How many points make a unit of a page that PDFium saved."""
    found = re.search(rb"/UserUnit\s+([\d.]+)( 0 R)?", saved)
    if found and found[2]:
        found = re.search(rb"\n%b 0 obj\s+([\d.]+)" % found[1], saved)
    return (float(found[1]) if found else 0) or 1


def _contents(saved: bytes) -> bytes:
    """The start of each content stream of a page that PDFium saved."""
    listed, contents = re.search(rb"/Contents\s*(\[[^\]]*|\d+ 0 R)", saved), b""
    for number in re.findall(rb"(\d+) 0 R", listed[1] if listed else b""):
        found = re.search(
            rb"\n%b 0 obj\s*<<([^\n]*)>>stream\r\n(.*?)\r\nendstream" % number, saved, re.DOTALL
        )
        if found and re.search(rb"/Filter\W*FlateDecode", found[1]):
            contents += zlib.decompressobj().decompress(found[2], 1 << 16)
    return contents


def _expect_glyphs(page: Any) -> None:
    with closing(page.get_textpage()) as text:
        letters = [
            (place, letter)
            for place in range(text.count_chars())
            if (letter := chr(min(raw.FPDFText_GetUnicode(text, place), 0x10FFFF))).isalpha()
        ]
        missing = [x for place, x in letters if x > _LAST_LATIN and _lacks_glyph(text, place, x)]
    if len(missing) > _MISSING_LETTERS * len(letters):
        raise ValueError(
            f"no font here draws its text, such as {''.join(missing[:8])!r}; "
            "install the font that the PDF names, or save the PDF with its fonts embedded"
        )


def _lacks_glyph(text: Any, place: int, letter: str) -> bool:
    drawn = raw.FPDFText_GetTextObject(text, place)
    if not drawn or raw.FPDFTextObj_GetTextRenderMode(drawn) == raw.FPDF_TEXTRENDERMODE_INVISIBLE:  # OCR's
        return False
    font = raw.FPDFTextObj_GetFont(drawn)
    return not (raw.FPDFFont_GetIsEmbedded(font) or raw.FPDFFont_GetGlyphPath(font, ord(letter), 1.0))


class _Fonts(PdfSysfontBase):  # type: ignore[misc]
    """The system's fonts, and Noto where it has none for Chinese, Japanese or Korean."""

    _NOTO = 1  # a handle that is no address

    def MapFont(self, _: Any, weight: int, italic: int, charset: int, *more: Any) -> Any:
        return super().MapFont(_, weight, italic, charset, *more) or (self._NOTO if charset in _CJK else None)

    def GetFontData(self, _: Any, font: int, table: int, buffer: Any, size: int) -> int:
        if font != self._NOTO:
            return super().GetFontData(_, font, table, buffer, size)
        data = b"" if table else _noto()
        if buffer and size >= len(data):
            ctypes.memmove(buffer, data, len(data))
        return len(data)

    def GetFaceName(self, _: Any, font: int, *more: Any) -> int:
        return 0 if font == self._NOTO else super().GetFaceName(_, font, *more)

    def GetFontCharset(self, _: Any, font: int) -> int:
        return raw.FXFONT_DEFAULT_CHARSET if font == self._NOTO else super().GetFontCharset(_, font)

    def DeleteFont(self, _: Any, font: int) -> None:
        if font != self._NOTO:
            super().DeleteFont(_, font)


@cache
def _noto() -> bytes:
    return FONT_PATH.read_bytes()


def _add_cjk_font() -> None:
    if PdfSysfontBase.SINGLETON is None:  # or it is there, or the program has fonts of its own
        _Fonts().setup()
