"""Layers whose weights are 8-bit integers."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .fused import activate
from .precision import einsum, widen

GROUP = 16  # of a convolution's channels


def load_of(rows: Tensor) -> Tensor:
    """How far each output's weights fill a 16-bit sum, in which a CPU without VNNI adds eight products.

    The first two of every four channels of a group share one sum, and the last two another. With a load of at
    most 128, no bytes can overflow it.
    """
    sums = (x.clamp(min=0).unflatten(1, (-1, GROUP // 4, 2, 2)).sum((2, 4)) for x in (rows, -rows))
    return torch.maximum(*sums).amax((1, 2))


def block_of(inputs: int) -> int:
    """A power of four, so that the rotation's factor is exact."""
    return next(block for block in (256, 64, 16, 1) if inputs % block == 0)


def rotate(x: Tensor) -> Tensor:
    """Each block of the last axis by a Hadamard matrix, after fixed flips of sign, in float32.

    It spreads an outlier over its block, and keeps dot products as they are.
    """
    block = block_of(x.shape[-1])
    signs = [-1.0 if i * i * 2654435761 >> 31 & 1 else 1.0 for i in range(block)]
    y = x.float().unflatten(-1, (-1, block)) * torch.tensor(signs, dtype=torch.float32, device=x.device)
    for size in (2**stage for stage in range(block.bit_length() - 1)):
        a, b = y.unflatten(-1, (-1, 2, size)).unbind(-2)
        y = torch.stack([a + b, a - b], -2).flatten(-3)
    return y.flatten(-2) / block**0.5


def _levels(x: Tensor) -> tuple[Tensor, Tensor]:
    """Each row on the nearest of the levels from -127 to 127, and their step."""
    peak = (x := x.float()).abs().amax(1, keepdim=True)
    peak = peak + peak * 0  # NaN, if any value is not finite
    return (x * torch.where(peak < 1e-30, 0, torch.full_like(peak, 127) / peak)).round(), peak / 127


def rounded_rows(x: Tensor) -> Tensor:
    levels, step = _levels(x)
    return levels.to(widen(x).dtype) * step


def int8_linear(
    x: Tensor,
    weight: Tensor,
    scale: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    activation: str,
    round_inputs: bool,
) -> Tensor:
    rows = rounded_rows(rotate(x).to(widen(x).dtype)) if round_inputs else widen(x)
    sums = einsum("ri,oi->ro", rows, weight.to(rows.dtype))
    return _finished(sums * scale, bias, residual, activation).to(x.dtype)


def _finished(out: Tensor, bias: Tensor | None, residual: Tensor | None, activation: str) -> Tensor:
    for term in bias, residual:
        out = out if term is None else out + term
    return activate(out, activation)


def padded_rows(rows: int) -> int:
    """A count that suits cuBLAS."""
    return rows + -rows % 32


def round_rows(x: Tensor) -> tuple[Tensor, Tensor]:
    levels, step = _levels(x)
    return F.pad(levels.nan_to_num(0), (0, 0, 0, padded_rows(len(x)) - len(x))).to(torch.int8), step[:, 0]


def int8_epilogue(
    out: Tensor,
    sums: Tensor,
    steps: Tensor,
    scale: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    activation: str,
) -> None:
    out.copy_(_finished(sums[: len(out)] * widen(steps)[:, None] * scale, bias, residual, activation))
