"""The visual prompt: which regions share a copy of the image, and how they are tinted."""

from collections.abc import Sequence

import numpy as np
from PIL import Image
from torch import Tensor

from .regions import Regions, box_iou
from .settings import RGB, Settings

_Pixels = tuple[int, int, int, int]


def group(boxes: Tensor, colors: int, iou_threshold: float) -> list[list[int]]:
    """Each box joins the first group that has a colour free and no member at `iou_threshold` or more."""
    clashes = (box_iou(boxes, boxes) >= iou_threshold).numpy()
    groups: list[list[int]] = []
    for index, clash in enumerate(clashes):
        home = next((each for each in groups if len(each) < colors and not clash[each].any()), None)
        if home is None:
            groups.append([index])
        else:
            home.append(index)
    return groups


def paint(image: Image.Image, regions: Regions, shades: Sequence[RGB], alpha: float) -> Image.Image:
    """A copy with each region in its shade. Where they overlap, the smallest alone shows."""
    layers = [
        (*_stencil(regions, index, image.size), shade)
        for index, shade in zip(range(len(regions)), shades, strict=True)
    ]
    tinted = image.copy()
    for box, stencil, shade in sorted(layers, key=lambda layer: -np.asarray(layer[1]).sum()):
        # From the plain image, as blue over red would look purple.
        patch = image.crop(box)
        patch.paste(shade, mask=Image.new("L", patch.size, round(alpha * 255)))
        tinted.paste(patch, box, stencil)
    return tinted


def groups_of(regions: Regions, settings: Settings) -> list[list[int]]:
    return group(regions.boxes, len(settings.palette), settings.iou_threshold)


def tinted_copy(image: Image.Image, members: Regions, settings: Settings) -> Image.Image:
    """A group's members take the colours in order."""
    shown = members if settings.fill == "mask" else Regions(members.boxes)
    return paint(image, shown, list(settings.palette.values())[: len(members)], settings.alpha)


def _stencil(regions: Regions, index: int, size: tuple[int, int]) -> tuple[_Pixels, Image.Image]:
    if regions.masks is not None:
        mask = Image.fromarray(regions.masks[index].numpy())
        if bounds := mask.getbbox():  # a model may pair a box with an empty mask
            return bounds, mask.crop(bounds)
    x1, y1, x2, y2 = (
        int(min(max(value, 0), side))
        for value, side in zip(regions.boxes[index].tolist(), size * 2, strict=True)
    )
    x2, y2 = max(x2, x1 + 1), max(y2, y1 + 1)  # a sliver still shows
    return (x1, y1, x2, y2), Image.new("1", (x2 - x1, y2 - y1), 1)
