"""From pictures to a batch of normalised pixels. A GPU resizes them itself, to the same values."""

import functools
import hashlib
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from ..data.images import DeviceImage
from ..ops.backend import on_gpu
from ..ops.memory import empty
from ..ops.resize import resize
from ..runtime.device import staging, upload

Size = tuple[int, int]
Picture = Image.Image | DeviceImage

_FILTERS = {Image.Resampling.BILINEAR: "bilinear", Image.Resampling.BICUBIC: "bicubic"}
_MOST_SHRINKING = 4  # in area. A larger picture is resized on the host, so that a batch stays small


class Look(NamedTuple):
    """How a model sees bytes: as (byte / 255 - mean) / std, with `fill` around the picture."""

    filter: Image.Resampling | str  # or the name of one that only `resize` has
    mean: tuple[float, ...] = (0, 0, 0)
    std: tuple[float, ...] = (1, 1, 1)
    fill: float = 0


class Framed(NamedTuple):
    pixels: NDArray[np.uint8] | Tensor  # [height, width, 3 or 4]; a tensor is on a GPU
    sizes: tuple[Size, ...]  # to which they are resized in turn
    look: Look
    key: Hashable = None

    @property
    def size(self) -> Size:
        return self.sizes[-1]

    def keyed(self) -> "Framed":
        """Equal pictures get equal keys, unless they are on a GPU: to read those would be to wait for it."""
        digest = object() if isinstance(self.pixels, Tensor) else hashlib.sha256(self.pixels.data).digest()
        return self._replace(key=(digest, tuple(self.pixels.shape), self.sizes, self.look))


def frame(picture: Picture, sizes: Sequence[Size], look: Look, device: torch.device) -> Framed:
    """The part that may run on a reader's thread."""
    if isinstance(picture, DeviceImage):
        if isinstance(look.filter, str) or look.filter in _FILTERS:
            return Framed(picture.pixels, tuple(sizes), look)
        picture = picture.on_host()
    large = picture.width * picture.height > _MOST_SHRINKING * sizes[0][0] * sizes[0][1]
    if not isinstance(look.filter, str) and (large or look.filter not in _FILTERS or not on_gpu(device)):
        for size in sizes:
            picture = picture.resize(size, look.filter) if picture.size != size else picture
        sizes = sizes[-1:]
    return Framed(_as_stored(picture) if on_gpu(device) else np.array(picture), tuple(sizes), look)


def _as_stored(picture: Image.Image) -> NDArray[np.uint8]:
    """With Pillow's unused fourth byte. `np.array` makes three copies under the GIL."""
    pixels = np.empty((picture.height, picture.width, 4), np.uint8)
    picture.load()
    Image.frombuffer("RGBX", picture.size, pixels, "raw", "RGBX", 0, 1).im.paste(
        picture.im, (0, 0, *picture.size)
    )
    return pixels


def canvas(
    frames: Sequence[Framed],
    shape: Sequence[int],
    dtype: torch.dtype,
    device: torch.device,
    corners: Sequence[Size] | None = None,
) -> Tensor:
    """Frames of one look on canvases [count, height, width, 3]. The last is repeated up to the count."""
    frames, look = [_before_last(each, device) for each in frames], frames[0].look
    out = empty((*shape, 3), dtype, device)
    _draw(out, frames, corners or [(0, 0)] * len(frames), _levels(look.mean, look.std))
    return out


def _before_last(framed: Framed, device: torch.device) -> Framed:
    """After each of its resizes but the last."""
    for size in framed.sizes[:-1]:
        if size not in (framed.pixels.shape[1::-1], framed.size):
            out = torch.empty(1, *size[::-1], 3, dtype=torch.uint8, device=device)
            _draw(out, [framed._replace(sizes=(size,))], [(0, 0)], _BYTES)
            framed = framed._replace(pixels=out[0])
    return framed


def _draw(
    out: Tensor, frames: Sequence[Framed], corners: Sequence[Size], levels: NDArray[np.float32]
) -> None:
    """One upload has the layout, the levels and the host's pixels."""
    device, look = out.device, frames[0].look
    layout = np.empty((len(out), 10), np.int64)
    start = end = layout.nbytes + levels.nbytes
    hosted, resident = list[NDArray[np.uint8]](), list[Tensor]()
    for index in sorted(range(len(frames)), key=lambda i: isinstance(frames[i].pixels, Tensor)):
        pixels = frames[index].pixels
        height, width, channels = pixels.shape
        strides = channels * width, channels, 1
        if not isinstance(pixels, Tensor):
            hosted.append(pixels.reshape(-1))
        elif pixels.is_contiguous():
            resident.append(pixels.to(device).view(-1))
        else:
            resident.append(pixels.to(device).movedim(2, 0).reshape(-1))
            strides = width, 1, height * width
        layout[index] = end - start, *strides, width, height, *corners[index], *frames[index].size
        end += channels * height * width
    layout[len(frames) :] = layout[len(frames) - 1]
    if not on_gpu(device) and len(hosted) == 1:  # there is nothing to copy
        resident.insert(0, torch.from_numpy(hosted.pop()))
    packet = staging([start + sum(map(len, hosted))], torch.uint8, device)
    np.concatenate(
        [layout.ravel().view(np.uint8), levels.ravel().view(np.uint8), *hosted], out=packet.numpy()
    )
    table, values, sent = upload(packet, device, aside=True).tensor_split([layout.nbytes, start])
    parts = [sent, *resident] if hosted else resident
    resize(
        out,
        parts[0] if len(parts) == 1 else torch.cat(parts),
        table.view(torch.int64).view(-1, 10),
        look.filter if isinstance(look.filter, str) else _FILTERS.get(look.filter, "bilinear"),
        values.view(torch.float32).view(3, -1),
        look.fill,
    )


_BYTES = np.tile(np.arange(256, dtype=np.float32), (3, 1))


@functools.lru_cache(16)
def _levels(mean: tuple[float, ...], std: tuple[float, ...]) -> NDArray[np.float32]:
    shift, scale = (np.array(values, np.float32)[:, None] for values in (mean, std))
    return np.asarray((_BYTES / np.float32(255) - shift) / scale, np.float32)
