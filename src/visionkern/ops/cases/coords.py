"""Pixel coordinates to location bins and back."""

import torch

from ... import ops
from . import Draw, Samples, Timed, Work, register
from .axes import need


def _steps(coords: int) -> torch.Tensor:
    need(coords % 2 == 0, "coords must be even, as they are pairs of x and y")
    return torch.tensor([0.64, 0.48]).repeat(coords // 2)


def _quantize(dtype: torch.dtype, rows: int, coords: int) -> Work:
    pixels, steps = (torch.rand(rows, coords) * 480).to(dtype), _steps(coords)
    return Work(
        lambda: ops.quantize_coords(pixels, (640, 480)),
        {"torch ops": lambda: (pixels / steps).floor().clamp(0, 999).long()},
        0,
        pixels.nbytes + 8 * pixels.numel(),
    )


@register(Timed(_quantize, "100000x4"), dtypes=[torch.float32])
def quantize_coords(draw: Draw) -> Samples:
    for rule in "florence", "pix2seq":
        yield draw.float32(300) * 300, 640.0, 480.0, 1000, rule


def _dequantize(dtype: torch.dtype, rows: int, coords: int) -> Work:
    tokens, steps = torch.randint(1000, (rows, coords)), _steps(coords)
    return Work(
        lambda: ops.dequantize_coords(tokens, (640, 480)),
        {"torch ops": lambda: (tokens + 0.5) * steps},
        0,
        12 * tokens.numel(),
    )


@register(Timed(_dequantize, "100000x4"), dtypes=[torch.int64])
def dequantize_coords(draw: Draw) -> Samples:
    for rule in "florence", "pix2seq":
        yield (draw.float32(300) * 500).long(), 640.0, 480.0, 1000, rule
