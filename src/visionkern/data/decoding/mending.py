"""PNGs and JPEGs that hold all their pixels, but that Pillow refuses for what lies around them."""

import re
import struct
import zlib
from collections.abc import Iterator
from itertools import islice
from typing import IO

PNG_SIGNATURE, JPEG_SIGNATURE = b"\x89PNG\r\n\x1a\n", b"\xff\xd8\xff"
_END_OF_JPEG = b"\xff\xd9"
# Bits that a decoder would take for pixels, before and after any restart marker that it is waiting for.
_NOISE = b"".join(bytes(range(0xB5 + marker, 0, -3)) + bytes([0xFF, 0xD0 + marker]) for marker in range(8))
_METADATA = {*range(0xE2, 0xEE), 0xEF, 0xFE}  # not JFIF, EXIF or Adobe's, which say how to show the pixels
_SEGMENT = re.compile(rb"\xff([\xc0-\xcf\xd9-\xfe])")
_MAX_CHUNKS, _MAX_SEGMENTS = 1_000_000, 2000  # they are walked in Python
_MAX_SCANS = 100  # as in libtiff; encoders write about 10


def png_chunks(file: IO[bytes]) -> Iterator[tuple[bytes, int]]:
    """Each chunk's kind and length, with the file at its data."""
    place = len(PNG_SIGNATURE)
    for _ in range(_MAX_CHUNKS):
        file.seek(place)
        if len(start := file.read(8)) < 8 or start.endswith(b"IEND"):
            return
        length, kind = struct.unpack(">I4s", start)
        yield kind, length
        place += length + 12


def plain_png(file: IO[bytes]) -> bytes:
    """Without profiles and texts, which may be huge or damaged."""
    parts, end = [PNG_SIGNATURE], file.seek(0, 2)
    for kind, length in png_chunks(file):
        if kind in (b"IHDR", b"PLTE", b"IDAT", b"tRNS", b"eXIf"):
            data = file.read(min(length + 4, end))
            if len(data) < length and kind != b"eXIf":
                raise ValueError("image file is truncated")
            if kind != b"eXIf" or data[length:] == struct.pack(">I", zlib.crc32(kind + data[:length])):
                parts += struct.pack(">I4s", length, kind), data.ljust(length + 4)
    return b"".join([*parts, b"\0\0\0\0IEND\xaeB`\x82"])


def _jpeg_segments(data: bytes) -> Iterator[tuple[int, int, int]]:
    """Each one's marker, start and end, up to the end marker."""
    end = 2
    for _ in range(_MAX_SEGMENTS):
        if not (found := _SEGMENT.search(data, end)):
            return
        end = found.end() + int.from_bytes(data[found.end() : found.end() + 2], "big")
        yield found[1][0], found.start(), end
        if found[0] == _END_OF_JPEG:
            return
    raise ValueError(f"it has over {_MAX_SEGMENTS:,} segments; save it as a baseline JPEG")


def expect_few_scans(data: bytes) -> None:
    """A scan of a few bytes costs a pass over the whole picture."""
    scans = (marker for marker, _, _ in _jpeg_segments(data) if marker == 0xDA)
    if any(islice(scans, _MAX_SCANS, None)):
        raise ValueError(f"it has over {_MAX_SCANS} scans; save it as a baseline JPEG")


def plain_jpegs(data: bytes) -> list[bytes]:
    """Without profiles and comments. One that lacks its end marker gets two different ends.

    It is whole if both give the same pixels, since then the decoder needed neither.
    """
    parts, kept, components, finished = list[bytes](), 0, 0, set[tuple[int, int]]()
    for marker, start, end in _jpeg_segments(data):
        if marker == 0xD9:
            return [b"".join([*parts, data[kept:]])]
        segment = data[start + 4 : end]
        if marker in _METADATA:
            parts.append(data[kept:start])
            kept = end
        elif marker in (0xC0, 0xC1, 0xC2, 0xC9, 0xCA):  # the frame
            components = segment[5]
        elif marker == 0xDA and not segment[-1] & 15:  # a scan that gives its coefficients' last bit
            finished |= {(x, k) for x in segment[1:-3:2][:4] for k in range(segment[-3], segment[-2] + 1)}
    if len(finished) < 64 * components:
        raise ValueError("image file is truncated")
    plain = b"".join([*parts, data[kept:]]).rstrip(b"\xff")
    return [plain + _END_OF_JPEG, plain + _NOISE + _END_OF_JPEG]
