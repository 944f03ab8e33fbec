"""Scales one image onto a canvas, or four around a point of it."""

import random
from collections.abc import Sequence

import torch
from PIL import Image
from torch import Tensor

from .. import frames
from .framing import LOOK

_SHIFT = 0.2  # of a lone image, as a share of the canvas and of the range of scales
_LEAST_SHARE, _LEAST_SIDE = 0.2, 2  # of a box, for it to count as on the canvas


def composed(
    images: Sequence[Image.Image],
    boxes: Tensor,
    owners: Tensor,
    size: tuple[int, int],
    scale: float,
    chance: random.Random,
) -> tuple[Tensor, Tensor, Tensor]:
    """The canvas [height, width, 3], the boxes on it, and which of them can still be seen.

    `owners` says which image each box is of. An image that fits the canvas is scaled by 1 ± `scale`.
    """
    canvas, zoom = torch.full((size[1], size[0], 3), LOOK.fill), chance.uniform(1 - scale, 1 + scale)
    point, moves = [round(side * chance.uniform(0.15, 0.85)) for side in size], []
    for index, image in enumerate(images):
        ratio = zoom * min(size[0] / image.width, size[1] / image.height)
        width, height = (max(1, round(side * ratio)) for side in image.size)
        if len(images) == 1:
            left = round((size[0] - width) // 2 + size[0] * _SHIFT * chance.uniform(-scale, scale))
            top = round((size[1] - height) // 2 + size[1] * _SHIFT * chance.uniform(-scale, scale))
        else:
            left, top = point[0] - width * (index % 2 == 0), point[1] - height * (index < 2)
        # The resize that prediction uses, since one that antialiases gives softer pixels.
        framed = frames.frame(image, [(width, height)], LOOK, canvas.device)
        tile = frames.canvas([framed], (1, height, width), canvas.dtype, canvas.device)[0]
        seen = tile[max(-top, 0) : max(size[1] - top, 0), max(-left, 0) : max(size[0] - left, 0)]
        canvas[max(top, 0) :, max(left, 0) :][: len(seen), : seen.shape[1]] = seen
        moves.append([[width / image.width, height / image.height] * 2, [left, top] * 2])
    factors, corners = torch.tensor(moves)[owners].unbind(1)
    whole = boxes * factors + corners
    clipped = whole.clamp(min=0).minimum(torch.tensor(size * 2))
    sides, full = (x[:, 2:] - x[:, :2] for x in (clipped, whole))
    return canvas, clipped, (sides.prod(1) >= _LEAST_SHARE * full.prod(1)) & (sides >= _LEAST_SIDE).all(1)
