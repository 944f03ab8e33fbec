"""A PDF's pages, drawn by PDFium. It leaves out what it cannot draw without a word, so that is checked."""

import io
import math
import re
import threading
import zlib
from contextlib import closing
from pathlib import Path
from typing import Any

import pypdfium2 as pdfium
from PIL import Image
from pypdfium2 import raw

from .base import MAX_PIXELS, Pages
from .fonts import missing_letters, substitute_fonts

_POINTS_PER_INCH = 72
_SMALL_PAGE = 500  # units; a larger one is legible whatever its unit
_MISSING_LETTERS = 0.01  # the share of a page's letters that may have no glyph
_BLANK = 0.995  # the share of white on a page with just a number or a stamp
_LOCK = threading.Lock()  # PDFium allows one thread at a time, whichever the file


class Pdf(Pages):
    def __init__(self, path: Path, dpi: float) -> None:
        self._path, self._dpi, self._units = path, dpi, dict[tuple[float, float], float]()
        with _LOCK:
            self._file = _open(path)

    def count(self) -> int:
        with _LOCK:
            return len(self._file)

    def read(self, index: int) -> Image.Image:
        with _LOCK:
            with closing(self._file[index]) as page:
                if not missing_letters(page)[0]:
                    return self._draw(page, index)
            # An open file keeps the fonts that it has chosen.
            with substitute_fonts(), closing(_open(self._path)) as file, closing(file[index]) as page:
                letters, share = missing_letters(page)
                if share > _MISSING_LETTERS:
                    raise ValueError(
                        f"no font here draws its text, such as {letters[:8]!r}; save the PDF with its fonts "
                        "embedded. Debian's fonts-liberation draws Latin, Greek and Cyrillic, "
                        "and fonts-noto-cjk draws CJK"
                    )
                return self._draw(page, index)

    def close(self) -> None:
        with _LOCK:
            self._file.close()

    def _draw(self, page: Any, index: int) -> Image.Image:
        # Saving copies a page's resources, which may be those of the whole file.
        if max(size := page.get_size()) < _SMALL_PAGE and size not in self._units:
            self._units[size] = _user_unit(self._saved(index))
        scale = self._dpi / _POINTS_PER_INCH * self._units.get(size, 1)
        if math.prod(math.ceil(side * scale) for side in size) > MAX_PIXELS:
            raise ValueError(f"the page has over {MAX_PIXELS:,} pixels at {self._dpi:g} dpi; lower --dpi")
        with closing(page.render(scale)) as bitmap:
            image = bitmap.to_pil()
        if min(image.histogram()[255::256]) > _BLANK * math.prod(image.size) and self._is_damaged(
            page, index
        ):
            raise ValueError("the page is damaged, and would be blank")
        return image

    def _saved(self, index: int) -> bytes:
        """The page alone, with no encryption and no object streams. PDFium shows some things no other way."""
        with closing(pdfium.PdfDocument.new()) as alone:
            alone.import_pages(self._file, [index])
            alone.save(file := io.BytesIO())
        return file.getvalue()

    def _is_damaged(self, page: Any, index: int) -> bool:
        """Whether it places an image that cannot be decoded or is not there, or cannot be read itself."""
        objects = list(page.get_objects())
        if images := [each for each in objects if each.type == raw.FPDF_PAGEOBJ_IMAGE]:
            return not all(map(_decodes, images))
        forms = sum(each.type == raw.FPDF_PAGEOBJ_FORM for each in objects)
        try:
            return len(re.findall(rb"/[^\s/]+\s+Do\b", _contents(self._saved(index)))) > forms
        except zlib.error:  # PDFium draws what it can of such a stream
            return not objects


def _open(path: Path) -> Any:
    file = pdfium.PdfDocument(path)
    if file.get_formtype() == raw.FORMTYPE_XFA_FULL:
        file.close()
        raise ValueError("it is an XFA form, which only Adobe's viewers draw; print it to a PDF there")
    # Fields are drawn only in a form, and pages that were split off or merged have lost theirs.
    file.get_formtype = lambda: raw.FORMTYPE_ACRO_FORM
    file.init_forms()
    return file


def _decodes(image: Any) -> bool:
    if "JBIG2Decode" not in image.get_filters():  # which fails only once it runs
        return image.get_metadata().bits_per_pixel > 0
    raw.FPDFBitmap_Destroy(bitmap := raw.FPDFImageObj_GetBitmap(image))
    return bool(bitmap)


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
