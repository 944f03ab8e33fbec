"""Image files, known by their content. Pillow decodes those of 8 bits."""

import io
import re
import struct
from contextlib import nullcontext, suppress
from itertools import dropwhile
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

import numpy as np
from PIL import Image, ImageChops

from .base import MAX_PIXELS, Header, Pages, decoding, expect_size, open_file
from .mending import JPEG_SIGNATURE, PNG_SIGNATURE, expect_few_scans, plain_jpegs, plain_png, png_chunks
from .pixels import from_samples, orientation_of, to_rgb, upright, upright_size

if TYPE_CHECKING:
    from .tiff import Tiff

# By Pillow's names. Its other readers include one that runs Ghostscript, and some that call any reader.
FORMATS = {
    "JPEG": ".jpg .jpeg .jpe .jfif .jif .mpo",
    "PNG": ".png .apng",
    "BMP": ".bmp",
    "GIF": ".gif",
    "PPM": ".ppm .pgm .pbm .pnm .pfm",
    "TIFF": ".tif .tiff",
    "WEBP": ".webp",
    "AVIF": ".avif",
    "HEIF": ".heic .heif .hif",
    "JPEG2000": ".jp2 .j2k .j2c .jpc .jpf .jpx",
    "PSD": ".psd",
    "QOI": ".qoi",
    "DDS": ".dds",
    "DIB": ".dib",
    "ICO": ".ico",
    "PCX": ".pcx",
    "SGI": ".sgi",
    "SUN": ".ras",
    "TGA": ".tga",
}
_TIFF_SIGNATURES = b"II*\0", b"MM\0*", b"II+\0", b"MM\0+"
_PROFILES = {"icc_profile", "srgb", "gamma", "chromaticity"}  # an editor's file, which uses all its bits
# The start of a JPEG 2000 codestream: its width and height, its channels, and their bits less one.
_CODESTREAM = re.compile(rb"\xff\x4f\xff\x51.{4}(.{8}).{24}(.{3})", re.DOTALL)


class Stills(Pages):
    """A TIFF's pages. Any other image under a TIFF's name is one page."""

    def __init__(self, path: Path) -> None:
        self._file = open_file(path)
        try:
            self._tiff = _as_tiff(self._file)
            if not self._tiff:
                read_header(self._file, MAX_PIXELS)
        except BaseException:
            self.close()
            raise

    def count(self) -> int:
        return self._tiff.count() if self._tiff else 1

    def read(self, index: int) -> Image.Image:
        header = self._tiff.header(index, MAX_PIXELS) if self._tiff else read_header(self._file, MAX_PIXELS)
        expect_size(*header.size)
        return header.decode()

    def close(self) -> None:
        self._file.close()


def read_header(file: IO[bytes], max_pixels: int) -> Header:
    if not _read(file, 1):
        raise ValueError("the file is empty")
    if tiff := _as_tiff(file):
        return tiff.header(0, max_pixels)
    if _read(file, 3) == JPEG_SIGNATURE and _ends_in_zeros(file):
        file = io.BytesIO(_read(file).rstrip(b"\0"))
    try:
        header = _header(file)
    except MemoryError:
        raise
    except Exception as error:  # Pillow's readers raise every kind
        return _mended(file, error)

    def decode() -> Image.Image:
        try:
            return header.decode()
        except MemoryError:
            raise
        except Exception as error:
            if sorted((mended := _mended(file, error)).size) != sorted(header.size):
                raise
        return mended.decode()

    return Header(header.size, decode)


def _read(file: IO[bytes], count: int = -1) -> bytes:
    file.seek(0)
    return file.read(count)


def _ends_in_zeros(file: IO[bytes]) -> bool:
    """As a copy that broke off does. A JPEG's decoder would take them for pixels."""
    file.seek(-2, io.SEEK_END)
    return not any(file.read())


def _as_tiff(file: IO[bytes]) -> "Tiff | None":
    if _read(file, 4) not in _TIFF_SIGNATURES:
        return None
    from .tiff import Tiff

    return Tiff(file)


def _mended(file: IO[bytes], error: Exception) -> Header:
    """The picture without what Pillow stumbled on, or else the error."""
    start, versions = _read(file, 8), []
    with suppress(OSError, ValueError, IndexError, SyntaxError):
        if start == PNG_SIGNATURE:
            versions = [_header(io.BytesIO(plain_png(file)))]
        elif start.startswith(JPEG_SIGNATURE):
            versions = [_header(io.BytesIO(data)) for data in plain_jpegs(_read(file))]
    if not versions:
        raise error

    def decode() -> Image.Image:
        image, *others = (version.decode() for version in versions)
        if any(ImageChops.difference(image, other).getbbox() for other in others):
            raise ValueError("image file is truncated")
        return image

    return Header(versions[0].size, decode)


def _header(file: IO[bytes]) -> Header:
    image = open_with_pillow(file)
    if image.format == "PNG" and "exif" not in image.info:
        _read_late_exif(image, file)
    orientation = orientation_of(image)

    def decode() -> Image.Image:
        if image.format in ("JPEG", "MPO"):
            expect_few_scans(_read(file))
        with decoding(*image.size):
            rgb = _deep_colour(image, file) or to_rgb(image)
        image.im = None  # its memory is free before the turn takes more
        return upright(rgb, orientation)

    return Header(upright_size(image.size, orientation), decode)


def open_with_pillow(file: IO[bytes]) -> Any:
    """`Image.open` would warn of a large picture, and only a filter of the whole process could stop that."""
    Image.preinit()
    start = _read(file, 32)
    for name in FORMATS:
        if name not in Image.OPEN:
            Image.init()
        file.seek(0)
        with suppress(SyntaxError, IndexError, TypeError, struct.error):  # a reader's ways to say no
            if image := _open_as(name, file, start):
                return image
    raise ValueError("not an image that can be read, such as JPEG, PNG, WebP, HEIC or TIFF")


def _open_as(name: str, file: IO[bytes], start: bytes) -> Image.Image | None:
    if name == "HEIF" and start[4:8] == b"ftyp":
        from pi_heif import HeifImageFile  # not registered, which would change the caller's Pillow

        return HeifImageFile(file)
    factory, accepts = Image.OPEN.get(name, (None, None))
    if not factory or (accepts and accepts(start) is not True):
        return None
    if name == "ICO":
        from PIL.IcoImagePlugin import IcoFile  # Pillow's own reader decodes as it opens

        return IcoFile(file).frame(0)
    with decoding(*_webp_size(start)) if name == "WEBP" else nullcontext():
        return factory(file, "")


def _webp_size(start: bytes) -> tuple[int, int]:
    """Its decoder takes the picture's memory before it tells the size."""
    place, bits, stride = {b"X": (24, 24, 24), b"L": (21, 14, 14)}.get(start[15:16], (26, 14, 16))
    sides = int.from_bytes(start[place:], "little")
    return sides % (1 << bits) + 1, (sides >> stride) % (1 << bits) + 1


def _read_late_exif(image: Any, file: IO[bytes]) -> None:
    """A PNG's orientation may follow its pixels, where Pillow sees it only by decoding them."""
    for kind, length in dropwhile(lambda chunk: chunk[0] != b"IDAT", png_chunks(file)):
        if kind in (b"eXIf", b"iTXt", b"tEXt", b"zTXt"):
            image.png.call(kind, file.tell(), length)


def _deep_colour(image: Any, file: IO[bytes]) -> Image.Image | None:
    """Pillow keeps the top 8 of 16 bits, which are nearly empty in a sensor's file."""
    if image.mode not in ("RGB", "RGBA", "LA") or not _PROFILES.isdisjoint(image.info):
        return None
    if image.format == "PNG" and _read(file, 25)[24] == 16:
        import imagecodecs

        values = imagecodecs.png_decode(plain_png(file))
    elif image.format == "JPEG2000" and _CODESTREAM.findall(_read(file)) == [
        (struct.pack(">2I", *image.size), bytes([0, len(image.mode), 15]))
    ]:
        import imagecodecs

        values = imagecodecs.jpeg2k_decode(_read(file))
    elif image.format == "PPM" and image.tile[0][::3] == ("ppm", ("RGB", 65535)):
        values = np.frombuffer(_read(file), ">u2", 3 * image.width * image.height, image.tile[0][2])
    else:
        return None
    values = values.reshape(image.height, image.width, -1)
    colours = 3 if values.shape[2] > 2 else 1
    return from_samples(values[..., :colours], alpha=values[..., -1] if values.shape[2] > colours else None)
