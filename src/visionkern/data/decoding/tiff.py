"""TIFF pages. tifffile finds them, and decodes those that Pillow would misread or refuse."""

import math
import struct
from collections.abc import Iterator
from contextlib import suppress
from typing import IO, Any

import numpy as np
from PIL import Image
from PIL.TiffImagePlugin import TiffImageFile
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC, TiffFile, TiffFileError, TiffPage

from .base import Header, ImageTooLarge, decoding, expect_size
from .pixels import from_samples, orientation_of, to_rgb, upright, upright_size

# What a page's bands, or one tile, may take: for each of its pixels, beside those, and for each of the limit.
_OWN_BYTES, _SPARE_BYTES, _LIMIT_BYTES = 32, 128_000_000, 8
_DAMAGE = TiffFileError, OSError, ValueError, LookupError, TypeError, OverflowError, struct.error
_GREYS = PHOTOMETRIC.MINISWHITE, PHOTOMETRIC.MINISBLACK
_JPEGS = COMPRESSION.JPEG, COMPRESSION.OJPEG
# These are told how much to give. An image codec would take whatever memory its own header asks for.
_BOUNDED = "NONE", "CCITTFAX4", "LZW", "ADOBE_DEFLATE", "DEFLATE", "PACKBITS", "LZMA", "ZSTD"
_MODES = {PHOTOMETRIC.SEPARATED: "CMYK", PHOTOMETRIC.YCBCR: "YCbCr", PHOTOMETRIC.CIELAB: "LAB"}


class Tiff:
    """Thumbnails, a pyramid's levels and masks are no pages. Where the file breaks off is one bad page."""

    def __init__(self, file: IO[bytes]) -> None:
        file.seek(0)
        self._file = file
        self._tiff = TiffFile(file, name="", is_lsm=False, is_ndpi=False, is_scanimage=False)
        self._offsets: list[int | None] = []
        self._coming = self._find_pages()

    def count(self) -> int:
        self._offsets += self._coming
        return len(self._offsets)

    def header(self, index: int, max_pixels: int) -> Header:
        while len(self._offsets) <= index:
            self._offsets.append(next(self._coming, None))
        if (offset := self._offsets[index]) is None:
            raise ValueError("the file is truncated or damaged at this page")
        page = self._page(offset)
        stored = page.imagewidth, page.imagelength
        expect_size(*stored, max_pixels)
        image = self._with_pillow(page) if _is_ordinary(page) else None
        limit = min(_OWN_BYTES * math.prod(stored) + _SPARE_BYTES, _LIMIT_BYTES * max_pixels)
        if max(page.size, math.prod(page.chunks)) * (page.dtype.itemsize if page.dtype else 1) > limit:
            raise ImageTooLarge(f"its bands or tiles take over {limit:,} bytes; save fewer or smaller ones")
        orientation = orientation_of(image) if image else page.tags.valueof("Orientation", 1)
        size = upright_size(_with_square_pixels(page), orientation)

        def decode() -> Image.Image:
            try:
                with decoding(*stored):
                    shown = _load(image, stored) if image else upright(_from_samples(page), orientation)
            finally:
                self._file.seek(0, 2)  # older Pillows let libtiff move the file behind its buffer
            return shown if shown.size == size else shown.resize(size, Image.Resampling.BILINEAR)

        return Header(size, decode)

    def _page(self, offset: int) -> TiffPage:
        if offset == self._tiff.pages.first.offset:
            return self._tiff.pages.first
        self._tiff.filehandle.seek(offset)
        return TiffPage(self._tiff, 0)

    def _find_pages(self) -> Iterator[int | None]:
        """Scanners mark whole pages as reduced too, so the size of an unmarked one decides."""
        layout, seen, areas, full = self._tiff.tiff, set[int](), dict[int, int](), None
        with suppress(*_DAMAGE):
            offset = self._number(8 if self._tiff.is_bigtiff else 4, layout.offsetformat)
            while offset and offset not in seen:
                seen.add(offset)
                page = self._page(offset)
                areas[offset] = 0 if page.is_mask else page.imagewidth * page.imagelength
                reduced = page.is_reduced or page.is_mask or page.tags.valueof("SubfileType") == 2
                if not (reduced or (full and self._tiff.pages.first.is_svs)):  # a slide's levels are unmarked
                    full = areas[offset]
                if full is not None:
                    yield from (place for place, area in areas.items() if 2 * area >= full)
                    areas.clear()
                tags = self._number(offset, layout.tagnoformat)
                offset = self._number(offset + layout.tagnosize + tags * layout.tagsize, layout.offsetformat)
            yield from areas
            return
        yield None

    def _number(self, place: int, form: str) -> int:
        self._file.seek(place)
        return struct.unpack(form, self._file.read(struct.calcsize(form)))[0]

    def _with_pillow(self, page: TiffPage) -> TiffImageFile | None:
        self._file.seek(0)
        start = self._file.read(8 if self._tiff.is_bigtiff else 4)
        self._file.seek(0)
        file: Any = _Starting(self._file, start + struct.pack(self._tiff.tiff.offsetformat, page.offset))
        with suppress(SyntaxError):  # a layout or a compression that it does not know
            return TiffImageFile(file)
        return None


class _Starting:
    """A file with another header, which names one page as the first. Pillow would walk those before it."""

    def __init__(self, file: IO[bytes], header: bytes) -> None:
        self._file, self._header = file, header

    def __getattr__(self, name: str) -> Any:
        return getattr(self._file, name)

    def read(self, count: int = -1) -> bytes:
        ours = self._header[self._file.tell() :]
        data = self._file.read(count)
        return ours[: len(data)] + data[len(ours) :] if ours else data


def _is_ordinary(page: TiffPage) -> bool:
    if page.compression == COMPRESSION.WEBP or (page.parent.is_bigtiff and page.parent.byteorder == ">"):
        return False
    if page.compression in _JPEGS:
        return True
    if not isinstance(page.bitspersample, int) or page.bitspersample > 8 or page.sampleformat != 1:
        return False
    if "PhotometricInterpretation" not in page.tags:  # Pillow takes that for a negative
        return page.bitspersample == 1
    if page.planarconfig == 2 and (page.compression == COMPRESSION.NONE or page.extrasamples):
        return False
    if page.photometric == PHOTOMETRIC.YCBCR:
        return page.compression != COMPRESSION.NONE or page.samplesperpixel == 1
    return page.photometric not in _GREYS or page.samplesperpixel < 3


def _load(image: Any, stored: tuple[int, int]) -> Image.Image:
    """Pillow turns it upright."""
    image.im = Image.new(image.mode, stored, None).im  # where Pillow makes this, it warns of a large one
    image.load()
    rgb, image.im = to_rgb(image), None
    return rgb


def _from_samples(page: TiffPage) -> Image.Image:
    kind, bits = page.photometric, page.bitspersample
    if "PhotometricInterpretation" not in page.tags:
        kind = PHOTOMETRIC.MINISBLACK
    if (compression := getattr(page.compression, "name", page.compression)) not in _BOUNDED:
        raise ValueError(f"its {compression} compression is not read; save it with LZW or Deflate")
    if kind not in (*_GREYS, *_MODES, PHOTOMETRIC.RGB, PHOTOMETRIC.PALETTE):
        raise ValueError(f"its colours are {getattr(kind, 'name', kind)}, which is not read; save it as RGB")
    if not page.dataoffsets or max(*page.dataoffsets, *page.databytecounts) > page.parent.filehandle.size:
        raise ValueError("image file is truncated")
    planes = page.asarray(squeeze=False, maxworkers=1)[:, 0]  # [planes, height, width, samples]
    if planes.dtype.kind == "c":
        planes = np.abs(planes)
    values = planes[0] if len(planes) == 1 else np.moveaxis(planes[..., 0], 0, 2)
    bands, alpha, premultiplied = values.shape[2], None, False
    extras = page.extrasamples or (EXTRASAMPLE.UNASSALPHA,) * (kind == PHOTOMETRIC.RGB and bands == 4)
    for place, extra in enumerate(extras, bands - len(extras)):
        if extra != EXTRASAMPLE.UNSPECIFIED and alpha is None:
            bands, alpha, premultiplied = place, values[..., place], extra == EXTRASAMPLE.ASSOCALPHA
    if kind == PHOTOMETRIC.PALETTE:
        colours = np.asarray(page.colormap).T
        colours = (colours >> 8 if colours.max() > 255 else colours).astype(np.uint8)
        return from_samples(colours[values[..., 0].astype(np.uint16)], alpha=alpha, white=255)
    mode = _MODES.get(kind) or ("RGB" if bands >= 3 else "L")  # GDAL calls deep colour grey
    stated = values.dtype.kind in "ub" and (bits < 16 if isinstance(bits, int) else False)
    edited = mode != "L" and "InterColorProfile" in page.tags
    white = 2**bits - 1 if stated or (values.dtype.kind == "u" and (edited or kind in _MODES)) else None
    values = values[..., : Image.getmodebands(mode)]
    if not white and (no_data := page.tags.valueof("GDAL_NODATA")):
        with suppress(ValueError), np.errstate(over="ignore"):
            black = np.nan if values.dtype.kind == "f" else np.iinfo(values.dtype).min
            values[values == float(no_data)] = black
    if mode == "LAB" and bits == 16:
        values, white = (values >> 8).astype(np.uint8), 255  # a and b are signed, so they are not rounded
    inverted = kind == PHOTOMETRIC.MINISWHITE
    return from_samples(
        values, mode, alpha=alpha, white=white, inverted=inverted, premultiplied=premultiplied
    )


def _with_square_pixels(page: TiffPage) -> tuple[int, int]:
    """A fax has half as many lines to the inch as dots. Other files' resolutions are too often wrong."""
    width, height = page.imagewidth, page.imagelength
    with suppress(TypeError, ValueError, ZeroDivisionError):
        across, down = (a / b for a, b in map(page.tags.valueof, ("XResolution", "YResolution")))
        if page.bitspersample == 1 and 1.8 < across / down < 4.5:
            return width, round(height * across / down)
        if page.bitspersample == 1 and 1.8 < down / across < 4.5:
            return round(width * down / across), height
    return width, height
