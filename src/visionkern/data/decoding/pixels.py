"""From stored pixels to those shown: upright, 8 bits deep, on white. Large pictures go by bands of rows."""

import math
from collections.abc import Callable
from contextlib import suppress
from functools import reduce
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image

_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_BAND_PIXELS = 1 << 18
_SAMPLED_PIXELS = 1 << 20
_OUTLIERS = 200  # one pixel in so many may be hot, or dead
_PATCH = 3  # a square of this side is no hot pixel, nor a hot column
# Files seldom say how many bits they use: 8-bit values and sensors of 10 to 14 bits all come in 16.
_WHITES = 255, 1023, 4095, 16383, 65535
_FLOAT_WHITES = 1, 4, 16, 64, *_WHITES
_FLOAT_OVERSHOOT = 1.25  # as resampling leaves


def orientation_of(image: Image.Image) -> int:
    """As far as the file is read. PNG's own getexif would decode it."""
    with suppress(Exception):  # no orientation, or a damaged block
        if (orientation := Image.Image.getexif(image)[ExifTags.Base.Orientation]) in _TURNS:
            return orientation
    return 1


def upright_size(size: tuple[int, int], orientation: int) -> tuple[int, int]:
    return size[::-1] if orientation in range(5, 9) else size


def upright(image: Image.Image, orientation: int) -> Image.Image:
    return image.transpose(_TURNS[orientation]) if orientation in _TURNS else image


def to_rgb(image: Image.Image) -> Image.Image:
    """Without metadata. An RGB image's pixels are shared, not copied."""
    if image.mode.startswith("I") or image.mode == "F":
        values = np.asarray(image)[..., None]
        key = image.info.get("transparency")
        return from_samples(values, alpha=None if key is None else values[..., 0] != key)
    if image.has_transparency_data:
        return _by_bands(image.size, lambda top, bottom: image.crop((0, top, image.width, bottom)))
    image.load()
    bare = image._new(image.im) if image.mode == "RGB" else image.convert("RGB")
    bare.info = {}
    return bare


def from_samples(
    values: NDArray[Any],
    mode: str | None = None,
    *,
    alpha: NDArray[Any] | None = None,
    white: float | None = None,
    inverted: bool = False,
    premultiplied: bool = False,
) -> Image.Image:
    """RGB from [height, width, channels] of any depth. Without `white`, the values say where it is."""
    mode = mode or ("L" if values.shape[2] == 1 else "RGB")
    black, top = (0.0, white) if white else _levels(values)
    opaque = 1.0 if alpha is None else _opaque(alpha, top)

    def band(start: int, stop: int) -> Image.Image:
        rows = _to_bytes(values[start:stop], black, top)
        image = Image.frombytes(mode, (rows.shape[1], len(rows)), (~rows if inverted else rows).tobytes())
        if alpha is None:
            return image
        cover = Image.fromarray(_to_bytes(alpha[start:stop], 0, opaque))
        return Image.merge("RGBa" if premultiplied else "RGBA", [*image.convert("RGB").split(), cover])

    return _by_bands((values.shape[1], len(values)), band)


def _by_bands(size: tuple[int, int], band: Callable[[int, int], Image.Image]) -> Image.Image:
    whole, rows = Image.new("RGB", size, None), max(1, _BAND_PIXELS // size[0])
    for top in range(0, size[1], rows):
        part = band(top, min(top + rows, size[1]))
        if part.has_transparency_data:
            part = (part.convert("LA") if part.mode == "La" else part).convert("RGBA")
            part = Image.alpha_composite(Image.new("RGBA", part.size, "white"), part)
        whole.paste(part.convert("RGB"), (0, top))
    return whole


def _to_bytes(values: NDArray[Any], black: float, white: float) -> NDArray[np.uint8]:
    scaled = (values.clip(black, white) - np.float64(black)) * (255 / (white - black))
    return np.nan_to_num(scaled, copy=False).round().astype(np.uint8)


def _levels(values: NDArray[Any]) -> tuple[float, float]:
    """The values that are shown as black and as white."""
    step = math.ceil(math.sqrt(values.shape[0] * values.shape[1] / _SAMPLED_PIXELS))
    sample = values[::step, ::step].max(axis=2)
    sample = np.sort(sample[np.isfinite(sample)])
    if not sample.any():  # thin lines may lie between the samples
        return 0, _white(float(values.max(initial=0, where=np.isfinite(values))), values.dtype)
    if values.dtype.str[1:] == "u2" and not (sample % 257).any():  # 8 bits, widened as editors do
        return 0, 65535
    # The lowest value is the background, or stands for no data.
    sample = sample[min(int(sample.searchsorted(sample[0], "right")), sample.size - 1) :]
    outliers = min(math.ceil(sample.size / _OUTLIERS), sample.size // 3)
    low, high = float(sample[outliers]), _brightest_patch(values, step, sample[-1 - outliers])
    if low < min(high, -high / 4):  # signed data, such as CT or decibels
        return low, high
    return 0, _white(high, values.dtype)


def _brightest_patch(values: NDArray[Any], step: int, at_least: Any) -> float:
    """The level of a small subject in the dark, such as the moon or a cell."""
    rows, columns = (max(side - _PATCH + 1, 0) for side in values.shape[:2])
    shifted = (values[y : y + rows : step, x : x + columns : step] for y, x in np.ndindex(_PATCH, _PATCH))
    patches = reduce(np.minimum, shifted)
    return float(patches.max(initial=at_least, where=np.isfinite(patches)))


def _white(peak: float, dtype: np.dtype[Any]) -> float:
    if dtype.kind == "f":
        return next((white for white in _FLOAT_WHITES if peak <= white * _FLOAT_OVERSHOOT), peak)
    return next((white for white in _WHITES if peak <= white + 1), peak)


def _opaque(alpha: NDArray[Any], white: float) -> float:
    return 1 if alpha.dtype.kind in "bf" else max(white, _white(float(alpha.max()), alpha.dtype))
