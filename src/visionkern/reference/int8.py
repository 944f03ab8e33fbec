"""Linear layers whose weights are 8-bit integers."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .fused import activate
from .precision import einsum, widen


def _levels(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Each row on the nearest of 256 even levels, which span its values and zero; their step; the lowest."""
    x = x.to(torch.promote_types(x.dtype, torch.float32))
    low, high = x.amin(1, keepdim=True).clamp(max=0), x.amax(1, keepdim=True).clamp(min=0)
    span = high - low
    return ((x - low) * torch.where(span < 1e-30, 0, 255 / span)).round(), span / 255, low


def rounded_rows(x: Tensor) -> Tensor:
    levels, step, low = _levels(x)
    return levels * step + low


def int8_linear(
    x: Tensor,
    weight: Tensor,
    scale: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    activation: str,
    round_inputs: bool,
) -> Tensor:
    rows = rounded_rows(x) if round_inputs else widen(x)
    sums = einsum("ri,oi->ro", rows, weight.to(rows.dtype))
    return _finished(sums * scale, bias, residual, activation).to(x.dtype)


def _finished(out: Tensor, bias: Tensor | None, residual: Tensor | None, activation: str) -> Tensor:
    for term in bias, residual:
        out = out if term is None else out + term
    return activate(out, activation)


def padded_rows(rows: int) -> int:
    """At least one more, and a count that suits cuBLAS."""
    return rows // 32 * 32 + 32


def round_rows(x: Tensor) -> tuple[Tensor, Tensor]:
    levels, *affine = _levels(x)
    steps = F.pad(levels.nan_to_num(0) - 128, (0, 0, 0, padded_rows(len(x)) - len(x)), value=1)
    return steps.to(torch.int8), torch.cat(affine, 1)


def int8_epilogue(
    out: Tensor,
    sums: Tensor,
    affine: Tensor,
    scale: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    activation: str,
) -> None:
    (step, low), weights = affine.split(1, 1), sums[len(out)]
    y = step * (sums[: len(out)] + 128 * weights) + low * weights
    out.copy_(_finished(y * scale, bias, residual, activation))
