"""The linear layer with int8 weights."""

import torch
from torch import Tensor

from .. import int8
from ..fused import FEW_ROWS
from . import Cost, Draw, Samples, Timed, Work, register
from .axes import shape
from .fused import few_row_linear, int8_cost, linear_peers


def _int8_linear(dtype: torch.dtype, rows: int, inputs: int, outputs: int) -> Work:
    # Each value is on a level once it is rotated, so that every side gives the same answer.
    rotated = torch.randint(-127, 128, (rows, inputs)).index_fill_(1, torch.tensor([0]), 127) / 64
    x, rotated = int8.rotate(rotated, inverse=True).to(dtype), rotated.to(dtype)
    weight = torch.randint(-127, 128, (outputs, inputs), dtype=torch.int8)
    scale, whole = torch.full((outputs,), 2.0**-11), int8.rotate(weight * 2.0**-11, inverse=True).to(dtype)
    peers = {f"{name}, unquantised": call for name, call in linear_peers(x, whole, None).items()}
    if x.is_cpu and inputs % 64 == 0:  # it reads whole vectors
        scales = scale.to(dtype)
        peers["torch's int8 matmul"] = lambda: torch._weight_int8pack_mm(rotated, weight, scales)
    return Work(
        lambda: int8.linear(x, weight, scale, None, None, "none"),
        peers,
        2 * rows * weight.numel(),
        weight.nbytes,
    )


def _cost(x: Tensor, weight: Tensor, round_inputs: bool, **_: object) -> Cost:
    flops = 2 * len(x) * weight.numel()
    return int8_cost(flops) if round_inputs and len(x) > FEW_ROWS else Cost(flops, x.dtype, part="GEMV")


@register(
    Timed(_int8_linear, "3x768x51289"), cost=_cost, like=lambda x, weight, **_: shape(*x.shape, len(weight))
)
def int8_linear(draw: Draw) -> Samples:
    for x, weight, bias, activation in few_row_linear(draw):
        steps = (weight * 40).clamp(-127, 127).to(torch.int8)
        yield x, steps, draw.float32(20) / 40, bias, draw(11, 20), activation, False


@register()
def round_rows(draw: Draw) -> Samples:
    for inputs in 136, 7:
        x = (draw(3, inputs) * 40).round().clamp(-127, 127)  # each on a level, so no rounding is in doubt
        x[:, 0] = 127
        yield (x / 64,)


@register()
def int8_epilogue(draw: Draw) -> Samples:
    for outputs in 24, 7:
        sums = (draw.float32(32, outputs) * 100).int()
        terms = draw.float32(outputs), draw(outputs), draw(3, outputs)
        yield draw(3, outputs), sums, draw.float32(3) / 1e2, *terms, "gelu"
