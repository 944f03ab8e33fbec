"""A batch of 8-bit images onto canvases, with every rounding where Pillow or OpenCV has it."""

import math
from enum import IntEnum

import torch
from torch import Tensor

MOST_PIXELS = 1 << 30  # of a source, and of a canvas

_WEIGHT_BITS = 22


class Order(IntEnum):
    """Which of Pillow's two passes goes first. It changes the rounding."""

    ACROSS_FIRST = 0  # before Pillow 12.2
    DOWN_IF_VERY_TALL = 1
    DOWN_IF_IT_SHRINKS_MORE = 2  # from Pillow 13 on


def resize(
    out: Tensor, pixels: Tensor, layout: Tensor, filter: str, levels: Tensor, fill: float, order: int
) -> None:
    rows = layout.tolist()
    sources = [_source(pixels, out, index, row) for index, row in enumerate(rows)]
    canvases = levels.new_full(out.shape, fill)
    for canvas, source, (*_, left, top, width, height) in zip(canvases, sources, rows, strict=True):
        if source is not None:
            size = width, height
            image = _opencv(source, *size) if filter == "opencv" else _pillow(source, *size, filter, order)
            channels = torch.arange(3, device=out.device)
            canvas[top : top + height, left : left + width] = levels[channels, image.long()]
    out.copy_(canvases if out.is_floating_point() else canvases.nan_to_num(0).clamp(0, 255).round())


def _source(pixels: Tensor, out: Tensor, index: int, row: list[int]) -> Tensor | None:
    """[height, width, 3], or None for an empty place."""
    (offset, *strides), (columns, rows), (left, top, width, height) = row[:4], row[4:6], row[6:]
    if min(row[6:]) < 0 or left + width > out.shape[2] or top + height > out.shape[1]:
        raise ValueError(
            f"layout[{index}]'s place must lie inside the canvas of ({out.shape[2]}, {out.shape[1]}), "
            f"but its size is ({width}, {height}) at ({left}, {top})"
        )
    if not (width and height):
        return None
    shape = rows, columns, 3
    last = offset + sum((side - 1) * stride for side, stride in zip(shape, strides, strict=True))
    if min(row[:4]) < 0 or min(shape) < 1 or rows * columns > MOST_PIXELS or last >= len(pixels):
        raise ValueError(
            f"layout[{index}]'s source must have 1 to 2^30 pixels, inside the {len(pixels)} bytes given"
        )
    strides = [stride if side > 1 else 0 for side, stride in zip(shape, strides, strict=True)]
    return pixels.contiguous()[offset:].as_strided(shape, strides)


def _pillow(image: Tensor, width: int, height: int, filter: str, order: int) -> Tensor:
    rows, columns, _ = image.shape
    down_first = rows > height and (False, rows > 100 * columns, rows - height > 2 * (columns - width))[order]
    for axis in (0, 1) if down_first else (1, 0):
        if image.shape[axis] != (target := (height, width)[axis]):
            lines = image.movedim(axis, 0)
            places, weights = (x.to(image.device) for x in _pillow_taps(len(lines), target, filter))
            sums = (lines[places] * weights[..., None, None]).sum(1) + (1 << _WEIGHT_BITS - 1)
            image = (sums >> _WEIGHT_BITS).clamp(0, 255).byte().movedim(0, axis)
    return image


def _pillow_taps(source: int, target: int, filter: str) -> tuple[Tensor, Tensor]:
    """The pixels that each of `target` mixes, and their weights. On the CPU, whose `cumsum` goes in order."""
    step = float(torch.tensor(source, dtype=torch.float32, device="cpu")) / target
    radius = max(step, 1) * (1 if filter == "bilinear" else 2)
    centres = (torch.arange(target, dtype=torch.float64, device="cpu")[:, None] + 0.5) * step
    taps = torch.arange(2 * math.ceil(radius) + 1, device="cpu")
    places = (centres - radius + 0.5).long().clamp(min=0) + taps
    d = ((places - centres + 0.5) * (1 / max(step, 1))).abs()
    if filter == "bilinear":
        curve = (1 - d).clamp(min=0)
    else:
        outer = (((d - 5) * d + 8) * d - 4) * -0.5 * (d < 2)
        curve = torch.where(d < 1, (1.5 * d - 2.5) * d * d + 1, outer)
    curve = curve * (places < (centres + radius + 0.5).long().clamp(max=source))
    totals = curve.cumsum(1)[:, -1:]
    shares = curve / totals.masked_fill(totals == 0, 1)
    return places.clamp(max=source - 1), (shares * 2**_WEIGHT_BITS + 0.5 * shares.sign()).int()


def _opencv(image: Tensor, width: int, height: int) -> Tensor:
    if image.shape[:2] == (height, width):
        return image
    rows, down = _opencv_taps(image.shape[0], height, image.device, snap=False)
    columns, across = _opencv_taps(image.shape[1], width, image.device, snap=True)
    corners = image[rows[:, :, None, None], columns].int()  # [2, height, 2, width, 3]
    lines = (corners * across[..., None]).sum(2) >> 4
    return ((lines * down[..., None, None] >> 16).sum(0) + 2) >> 2


def _opencv_taps(source: int, target: int, device: torch.device, snap: bool) -> tuple[Tensor, Tensor]:
    """The two pixels that each of `target` mixes, and their weights out of 2048, both as [2, target].

    Beyond the outer centres both pixels are the same. With `snap`, the first then gets all the weight.
    """
    centres = torch.arange(target, dtype=torch.float64, device=device) + 0.5
    places = (centres * (1 / (target / source)) - 0.5).float()
    first = places.floor().long()
    part = places - places.floor()
    if snap:
        part = part.masked_fill((first < 0) | (first >= source - 1), 0)
    weights = (torch.stack([1 - part, part]) * 2048).round().int()
    return torch.stack([first, first + 1]).clamp(0, source - 1), weights
