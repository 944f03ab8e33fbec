"""What the tests of the image readers share."""

import io
import struct
import zlib

import numpy as np

from visionkern import load_image

# How a camera stores an upright picture under each orientation tag.
STORED = [lambda a: a, np.fliplr, lambda a: a[::-1, ::-1], np.flipud, lambda a: a.swapaxes(0, 1), np.rot90]
STORED += [lambda a: a[::-1, ::-1].swapaxes(0, 1), lambda a: np.rot90(a, -1)]

COLOUR = np.random.default_rng(0).integers(0, 256, (20, 28, 3), np.uint8)


def encoded(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def pixels(image):
    loaded = load_image(image)
    assert loaded.mode == "RGB"
    return np.array(loaded).astype(int)


def widened(values, bits):
    return (values * ((2**bits - 1) / 255)).round().astype(np.uint16)


def chunk(body):
    return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))
