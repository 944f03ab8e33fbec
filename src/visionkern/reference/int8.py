"""Linear layers whose weights are 8-bit integers."""

import torch
from torch import Tensor

from .fused import activate
from .precision import einsum, widen


def rounded_rows(x: Tensor) -> Tensor:
    """Each row on the nearest of 256 even levels, which span its values and zero."""
    x = widen(x)
    low, high = x.amin(1, keepdim=True).clamp(max=0), x.amax(1, keepdim=True).clamp(min=0)
    span = high - low
    return ((x - low) * torch.where(span < 1e-30, 0, 255 / span)).round() * (span / 255) + low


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
    out = einsum("ri,oi->ro", rows, weight.to(rows.dtype)) * scale
    for term in bias, residual:
        out = out if term is None else out + term
    return activate(out, activation).to(x.dtype)
