"""Pixel coordinates to location bins and back."""

from functools import partial

import torch

from ... import ops
from . import Draw, Samples, Timed, Work, register


def _quantize(boxes: int, dtype: torch.dtype) -> Work:
    coords = (torch.rand(boxes, 4) * 480).to(dtype)
    steps = torch.tensor([0.64, 0.48] * 2)
    return Work(
        lambda: ops.quantize_coords(coords, (640, 480)),
        lambda: (coords / steps).floor().clamp(0, 999).long(),
        0,
        coords.nbytes + 8 * coords.numel(),
    )


@register(Timed("100000x4", "torch ops", partial(_quantize, 100_000)), dtypes=[torch.float32])
def quantize_coords(draw: Draw) -> Samples:
    for rule in "florence", "pix2seq":
        yield draw.float32(300) * 300, 640.0, 480.0, 1000, rule


def _dequantize(boxes: int, dtype: torch.dtype) -> Work:
    tokens = torch.randint(1000, (boxes, 4))
    steps = torch.tensor([0.64, 0.48] * 2)
    return Work(
        lambda: ops.dequantize_coords(tokens, (640, 480)),
        lambda: (tokens + 0.5) * steps,
        0,
        12 * tokens.numel(),
    )


@register(Timed("100000x4", "torch ops", partial(_dequantize, 100_000)), dtypes=[torch.int64])
def dequantize_coords(draw: Draw) -> Samples:
    for rule in "florence", "pix2seq":
        yield (draw.float32(300) * 500).long(), 640.0, 480.0, 1000, rule
