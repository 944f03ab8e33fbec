"""Private ops: GEMMs with their epilogues, and the fused ops between them."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from .precision import einsum, widen


def activate(x: Tensor, activation: str) -> Tensor:
    return x if activation == "none" else getattr(F, activation)(x)


def add_norm(x: Tensor, residual: Tensor | None, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    total = widen(x) if residual is None else widen(x) + widen(residual)
    return F.layer_norm(total, weight.shape, widen(weight), widen(bias), eps).to(x.dtype)


def conv_norm(
    x: Tensor, kernel: Tensor, conv_bias: Tensor, weight: Tensor, bias: Tensor, eps: float
) -> tuple[Tensor, Tensor]:
    with torch.autocast(x.device.type, enabled=False):
        planes = widen(x).permute(0, 3, 1, 2)
        mixed = planes + F.conv2d(planes, widen(kernel), widen(conv_bias), padding=1, groups=x.shape[3])
    mixed = mixed.permute(0, 2, 3, 1)
    return mixed.to(x.dtype), add_norm(mixed, None, weight, bias, eps).to(x.dtype)


def few_row_linear(x: Tensor, weight: Tensor, bias: Tensor | None, activation: str) -> Tensor:
    out = einsum("ri,oi->ro", x, weight)
    return activate(out if bias is None else out + bias, activation).to(x.dtype)


def upsample(x: Tensor) -> Tensor:
    """[batch, height, width, channels] at twice the size, by the nearest pixel."""
    return x.repeat_interleave(2, 1).repeat_interleave(2, 2)


def rounded(x: Tensor, axes: tuple[int, ...]) -> Tensor:
    """To whole steps, of which 254 span the values along these axes and zero."""
    given = x.float()
    step = given.amax(axes, True).clamp(min=0) / 254 - given.amin(axes, True).clamp(max=0) / 254
    return (given * torch.where(step < 1e-30, 0, 1 / step)).round().to(x.dtype) * (step + step * 0)


def convolve(
    out: Tensor,
    x: Tensor,
    weight: Tensor,
    scale: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
    shortcut: Tensor | None,
    stride: int,
    padding: int,
    activation: str,
) -> None:
    x = widen(x)
    if weight.dtype == torch.int8 and weight.shape[1:3] == (1, 1):
        x, stride = rounded(x[:, ::stride, ::stride], (2, 3)), 1
    elif weight.dtype == torch.int8:
        x = rounded(x, (1, 2, 3))
    with torch.autocast(x.device.type, enabled=False):
        y = F.conv2d(x.movedim(3, 1), weight.to(x.dtype).movedim(3, 1), None, stride, padding).movedim(1, 3)
    epilogue(out, y, scale, bias, residual, shortcut, activation)


def epilogue(
    out: Tensor,
    y: Tensor,
    scale: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
    shortcut: Tensor | None,
    activation: str,
) -> None:
    y = widen(y) if scale is None else widen(y) * scale
    y = y if bias is None else y + bias
    if residual is not None:
        y = y + (residual if residual.shape == y.shape else upsample(residual))
    y = activate(y, activation)
    out.copy_(y if shortcut is None else y + shortcut)


def top_tokens(logits: Tensor, banned: Tensor, count: int) -> tuple[Tensor, Tensor]:
    columns = banned.long().masked_fill((banned < 0) | (banned >= logits.shape[1]), logits.shape[1])
    allowed = F.pad(logits, (0, count), value=-math.inf).scatter(1, columns, -math.inf)
    best, tokens = (t[:, :count] for t in allowed.sort(descending=True, stable=True))
    return widen(best) - widen(logits).logsumexp(1, keepdim=True), tokens.masked_fill(best.isneginf(), -1)
