"""Any image that a user gives, as upright 8-bit RGB."""

import io
import os
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError
from torch import Tensor

ImageLike = str | os.PathLike[str] | bytes | Image.Image | NDArray[np.generic] | Tensor

MAX_PIXELS = 178_000_000  # just under where Pillow refuses a file

# By Pillow's names. Its other readers include one that runs Ghostscript, and some that call any reader.
_FORMATS = {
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
    "PCX": ".pcx",
    "SGI": ".sgi",
    "SUN": ".ras",
    "TGA": ".tga",
}
IMAGE_SUFFIXES = tuple(" ".join(_FORMATS.values()).split())


class ImageTooLarge(ValueError):
    """An image has more pixels than the limit."""


def load_image(image: ImageLike, *, max_pixels: int = MAX_PIXELS) -> Image.Image:
    """The upright 8-bit RGB image that `predict` sees. Transparent parts are white.

    Takes a path, a file's bytes, a PIL image, an RGB array [height, width, 3] or a tensor [3, height, width].
    Arrays and tensors are uint8, or floats from 0 to 1.
    A file of over `max_pixels` is refused before it is decoded.
    """
    if isinstance(image, np.ndarray | Tensor):
        return _from_array(image, max_pixels)
    if not isinstance(image, str | os.PathLike | bytes | Image.Image):
        raise TypeError(
            f"an image is a path, bytes, a PIL image, an array or a tensor, not {type(image).__name__}"
        )
    with _named_errors(image, max_pixels):
        if isinstance(image, Image.Image):
            return _to_rgb(image, max_pixels)
        with open_image(io.BytesIO(image) if isinstance(image, bytes) else image) as opened:
            return _to_rgb(opened, max_pixels)


def shown_size(path: str | os.PathLike[str] | bytes) -> tuple[int, int]:
    """The width and height that `load_image` would give, without decoding. It raises the same errors."""
    with (
        _named_errors(path, MAX_PIXELS),
        open_image(io.BytesIO(path) if isinstance(path, bytes) else path) as image,
    ):
        _expect_size(*image.size, MAX_PIXELS)
        with suppress(Exception):  # no orientation, or a damaged block
            # PNG's own getexif decodes the pixels, and Pillow has turned a TIFF's size already.
            if image.format != "TIFF" and Image.Image.getexif(image)[ExifTags.Base.Orientation] in range(
                5, 9
            ):
                return image.height, image.width
        return image.size


@contextmanager
def _named_errors(image: object, max_pixels: int) -> Iterator[None]:
    name = source_of(image) or "the image"
    try:
        yield
    except MemoryError:
        raise
    except ImageTooLarge as error:
        raise ImageTooLarge(f"{name}: {error}") from None
    except UnidentifiedImageError:
        empty = not (len(image) if isinstance(image, bytes) else os.path.getsize(name))
        if empty:
            raise ValueError(f"{name}: the file is empty") from None
        raise ValueError(f"{name}: not an image that Pillow reads, such as JPEG, PNG, WebP or TIFF") from None
    except Image.DecompressionBombError:
        raise ImageTooLarge(f"{name}: too large; the limit is {max_pixels:,} pixels") from None
    except Exception as error:  # Pillow's decoders raise every kind
        if isinstance(error, OSError) and error.errno:
            raise type(error)(f"{name}: {error.strerror}") from None
        raise ValueError(f"{name}: {str(error) or type(error).__name__}") from None


def open_image(file: str | os.PathLike[str] | io.BytesIO) -> Image.Image:
    Image.init()
    formats = [name for name in _FORMATS if name in Image.OPEN]
    if threading.current_thread() is not threading.main_thread():
        return Image.open(
            file, formats=formats
        )  # the filters are the whole process's, and restoring them would race
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", Image.DecompressionBombWarning)  # MAX_PIXELS is the limit here
        return Image.open(file, formats=formats)


def source_of(image: object) -> str | None:
    return os.fspath(image) if isinstance(image, str | os.PathLike) else None


def to_tensor(
    image: Image.Image, size: tuple[int, int], resample: Image.Resampling, mean: list[float], std: list[float]
) -> Tensor:
    """An RGB image resized and normalised, as float32 [1, 3, height, width], channels-last in memory."""
    pixels = torch.from_numpy(np.array(image.resize(size, resample))).float()
    # Whole rows of constants let torch vectorise, which an axis of 3 does not.
    shift, scale = (torch.tensor(values * size[0]).view(-1, 3) for values in (mean, std))
    return pixels.div_(255).sub_(shift).div_(scale)[None].movedim(3, 1)


def _expect_size(width: int, height: int, max_pixels: int) -> None:
    if not 1 <= width * height <= max_pixels:
        error = ImageTooLarge if width * height > 0 else ValueError
        raise error(f"its size is {width} x {height}, but an image needs 1 to {max_pixels:,} pixels")


def _to_rgb(image: Image.Image, max_pixels: int) -> Image.Image:
    _expect_size(*image.size, max_pixels)
    image = _upright(image)
    if image.mode.startswith("I") or image.mode == "F":
        image = _from_deep_grey(image)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _upright(image: Image.Image) -> Image.Image:
    # Pillow rewrites the metadata of what it turns, and fails on the odd tags that cameras write.
    bare = image.copy()
    bare.info = {key: value for key, value in image.info.items() if key == "transparency"}
    with suppress(Exception):  # no orientation, or a damaged block
        bare.getexif()[ExifTags.Base.Orientation] = image.getexif()[ExifTags.Base.Orientation]
    ImageOps.exif_transpose(bare, in_place=True)
    return bare


def _from_deep_grey(image: Image.Image) -> Image.Image:
    """Pillow's own conversion clips at 255, which turns a 16-bit picture white."""
    values = np.nan_to_num(np.asarray(image, dtype=np.float32))
    peak = float(values.max())
    # Files seldom say how many bits they use: 8-bit values and 12-bit sensors both come in 16.
    white = next((top for top in (1 if image.mode == "F" else 255, 255, 4095, 65535) if peak <= top), peak)
    grey = (values.clip(0) * (255 / white)).round().astype(np.uint8)
    if "transparency" in image.info:
        grey[values == image.info["transparency"]] = 255
    return Image.fromarray(grey)


def _from_array(image: NDArray[np.generic] | Tensor, max_pixels: int) -> Image.Image:
    planar = isinstance(image, Tensor)
    if image.ndim != 3 or image.shape[0 if planar else 2] != 3:
        wanted = "tensor must be [3, height, width]" if planar else "array must be [height, width, 3]"
        raise ValueError(f"an image {wanted}, not {list(image.shape)}")
    if isinstance(image, Tensor):
        image = (image.float() if image.is_floating_point() else image).permute(1, 2, 0).numpy(force=True)
    _expect_size(image.shape[1], image.shape[0], max_pixels)
    if image.dtype.kind == "f":
        values = np.asarray(image, dtype=np.float32)
        low, high = values.min(), values.max()
        # Resampling overshoots a little; values far outside are on another scale, or normalised.
        if not (low >= -0.25 and high <= 1.25):
            raise ValueError(f"a float image must hold 0 to 1, but this one holds {low:g} to {high:g}")
        image = (values.clip(0, 1) * 255).round().astype(np.uint8)
    if image.dtype != np.uint8:
        raise TypeError(f"an image must be uint8 or floats from 0 to 1, not {image.dtype}")
    return Image.fromarray(image)
