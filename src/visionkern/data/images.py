"""Any image that a user gives, as upright 8-bit RGB."""

import errno
import io
import os
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from .decoding.base import MAX_PIXELS, Header, ImageTooLarge, decoding, expect_size, open_file
from .decoding.pixels import orientation_of, to_rgb, upright
from .decoding.stills import FORMATS, open_with_pillow, read_header

__all__ = [
    "IMAGE_SUFFIXES",
    "MAX_PIXELS",
    "DeviceImage",
    "ImageLike",
    "ImageTooLarge",
    "load_image",
    "open_image",
    "shown_size",
    "snapshot",
    "source_of",
    "to_tensor",
]

ImageLike = str | os.PathLike[str] | bytes | Image.Image | NDArray[np.generic] | Tensor

IMAGE_SUFFIXES = tuple(" ".join(FORMATS.values()).split())


def load_image(image: ImageLike, *, max_pixels: int = MAX_PIXELS) -> Image.Image:
    """The upright 8-bit RGB image that `predict` sees. Transparent parts are white.

    Takes a path, a file's bytes, a PIL image, an RGB array [height, width, 3] or a tensor [3, height, width].
    Arrays and tensors are uint8, or floats from 0 to 1.
    A file of over `max_pixels` is refused before it is decoded.
    """
    if isinstance(image, np.ndarray | Tensor):
        return _from_array(image, max_pixels)
    if isinstance(image, Image.Image):
        with _named_errors("the image", max_pixels):
            return _from_pillow(image, max_pixels)
    if not isinstance(image, str | os.PathLike | bytes):
        raise TypeError(
            f"an image is a path, bytes, a PIL image, an array or a tensor, not {type(image).__name__}"
        )
    with _opened(image, max_pixels) as header:
        return header.decode()


class DeviceImage(NamedTuple):
    """What `load_image` would give of a tensor, left on its device."""

    pixels: Tensor  # uint8 [height, width, 3]

    @classmethod
    def of(cls, image: Tensor, max_pixels: int = MAX_PIXELS) -> "DeviceImage":
        """Floats cost a wait for the device, which checks their range."""
        _expect_array(image, max_pixels)
        if image.is_floating_point():
            _expect_range(*torch.stack((image := image.detach().float()).aminmax()).tolist())
            image = image.clamp(0, 1).mul_(255).round_().byte()
        return cls(image.movedim(0, 2))

    @property
    def size(self) -> tuple[int, int]:
        return self.pixels.shape[1], self.pixels.shape[0]

    def on_host(self) -> Image.Image:
        return Image.fromarray(self.pixels.numpy(force=True))


class _Snapshot(bytes):
    name: str


def snapshot(path: str | os.PathLike[str], most: float) -> bytes | None:
    """A file as it is now, for `load_image`. None if it has over `most` bytes, or is no regular file."""
    if not os.path.isfile(path) or os.path.getsize(path) > most:
        return None
    with _named_errors(os.fspath(path), MAX_PIXELS), open_file(path) as file:
        content = _Snapshot(file.read())
    content.name = os.fspath(path)
    return content


def shown_size(path: str | os.PathLike[str] | bytes) -> tuple[int, int]:
    """The width and height that `load_image` would give, from the file's header."""
    with _opened(path, MAX_PIXELS) as header:
        return header.size


def open_image(path: str | os.PathLike[str]) -> Image.Image:
    """Pillow's own view of a file, as it is stored and not yet decoded. The caller closes it."""
    with ExitStack() as unless_opened:
        image = open_with_pillow(unless_opened.enter_context(open_file(path)))
        unless_opened.pop_all()
    image._exclusive_fp = True
    return image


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


@contextmanager
def _opened(source: str | os.PathLike[str] | bytes, max_pixels: int) -> Iterator[Header]:
    with (
        _named_errors(source_of(source) or getattr(source, "name", "the image"), max_pixels),
        io.BytesIO(source) if isinstance(source, bytes) else open_file(source) as file,
    ):
        header = read_header(file, max_pixels)
        expect_size(*header.size, max_pixels)
        yield header


@contextmanager
def _named_errors(name: str, max_pixels: int) -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise
    except Image.DecompressionBombError:
        raise ImageTooLarge(f"{name}: too large; the limit is {max_pixels:,} pixels") from None
    except Exception as error:  # the decoders raise every kind
        if isinstance(error, OSError) and error.errno and error.errno != errno.EINVAL:  # a seek to nowhere
            raise type(error)(f"{name}: {error.strerror}") from None
        kind = ImageTooLarge if isinstance(error, ImageTooLarge) else ValueError
        raise kind(f"{name}: {str(error) or type(error).__name__}") from None


def _from_pillow(image: Image.Image, max_pixels: int) -> Image.Image:
    expect_size(*image.size, max_pixels)
    # It may be given twice, and Pillow reads its file on first use, without a lock.
    with vars(image).setdefault("_visionkern_lock", threading.Lock()), decoding(*image.size):
        image.load()
        orientation = orientation_of(image)
    shown = upright(to_rgb(image), orientation)
    return shown.copy() if shown.im is image.im else shown


def _from_array(image: NDArray[np.generic] | Tensor, max_pixels: int) -> Image.Image:
    if isinstance(image, Tensor):
        _expect_array(image, max_pixels)
        image = (image.float() if image.is_floating_point() else image).permute(1, 2, 0).numpy(force=True)
    _expect_array(image, max_pixels)
    if image.dtype.kind == "f":
        values = np.asarray(image, dtype=np.float32)
        _expect_range(values.min(), values.max())
        values = values.clip(0, 1)
        values *= 255
        image = values.round(out=values).astype(np.uint8)
    return Image.fromarray(image)


def _expect_array(image: NDArray[np.generic] | Tensor, max_pixels: int) -> None:
    planar = isinstance(image, Tensor)
    if image.ndim != 3 or image.shape[0 if planar else 2] != 3:
        wanted = "tensor must be [3, height, width]" if planar else "array must be [height, width, 3]"
        raise ValueError(f"an image {wanted}, not {list(image.shape)}")
    expect_size(image.shape[1 + planar], image.shape[planar], max_pixels)
    floats = image.is_floating_point() if isinstance(image, Tensor) else image.dtype.kind == "f"
    if not floats and (kind := str(image.dtype).removeprefix("torch.")) != "uint8":
        raise TypeError(f"an image must be uint8 or floats from 0 to 1, not {kind}")


def _expect_range(low: float, high: float) -> None:
    """Resampling overshoots a little; values far outside are on another scale, or normalised."""
    if not (low >= -0.25 and high <= 1.25):
        raise ValueError(f"a float image must hold 0 to 1, but this one holds {low:g} to {high:g}")
