"""The resize of a batch of images."""

import torch

from ..checks import FLOATS
from . import Draw, Samples, register


@register(dtypes=[*FLOATS, torch.uint8])
def resize(draw: Draw) -> Samples:
    pixels = (draw.float32(3 * 45 * 40).sigmoid() * 255).byte()
    # Interleaved and wide; planar and tall, which goes down first; and nothing.
    places = [0, 135, 3, 1, 45, 40, 1, 0, 2, 7], [5, 6, 1, 300, 5, 40, 0, 2, 9, 4], [0] * 10
    for filter in "bicubic", "opencv":
        levels = (draw.float32(3, 256).sigmoid() * 255).round()
        yield draw(3, 8, 9, 3), pixels, torch.tensor(places, device="cpu"), filter, levels, 7.0, 2
