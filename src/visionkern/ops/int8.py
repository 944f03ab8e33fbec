"""The private ops under a quantised model's linear layers."""

from typing import Any

import torch
from torch import Tensor

from .. import _C
from ..reference import int8 as reference
from . import backend
from .checks import FLOATS, expect, expect_writable
from .fused import FEW_ROWS, expect_activation
from .processors import Gpu
from .registry import define

MOST_INPUTS = 1 << 16  # a dot product of so many bytes still fits an int32


def linear(
    x: Tensor, weight: Tensor, scale: Tensor, bias: Tensor | None, residual: Tensor | None, activation: str
) -> Tensor:
    """`int8_linear`, with its rows rounded where they are many and the device multiplies bytes."""
    many, (outputs, inputs) = len(x) > FEW_ROWS, weight.shape
    suits_cublas = outputs % 8 == inputs % 16 == 0
    if not (many and suits_cublas and isinstance(backend.processor_for(x.device), Gpu)):
        return int8_linear(x, weight, scale, bias, residual, activation, many and can_round_inputs(x.device))
    steps, affine = round_rows(x)
    out, sums = x.new_empty(len(x), outputs), torch._int_mm(steps, weight.T)
    int8_epilogue(out, sums, affine, scale, bias, residual, activation)
    return out


def can_round_inputs(device: torch.device) -> bool:
    """Whether `int8_linear`'s kernel for this device multiplies bytes."""
    return not backend.on_gpu(device) and _C.has_byte_dot()


def _outputs(
    x: Tensor,
    weight: Tensor,
    scale: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    activation: str,
    round_inputs: bool,
) -> tuple[Tensor]:
    _expect_rows(x)
    expect("weight", weight, ("outputs", x.shape[1]), (torch.int8,))
    out = x.new_empty((x.shape[0], weight.shape[0]))
    _expect_terms(out, scale, bias, residual, activation)
    return (out,)


def _expect_rows(x: Tensor) -> None:
    expect("x", x, ("rows", "inputs"), FLOATS)
    if not 1 <= x.shape[1] <= MOST_INPUTS:
        raise ValueError(f"an int8 layer takes 1 to {MOST_INPUTS} inputs, not {x.shape[1]}")


def _expect_terms(
    out: Tensor, scale: Tensor, bias: Tensor | None, residual: Tensor | None, activation: str
) -> None:
    expect("scale", scale, out.shape[1:], (torch.float32,))
    expect("bias", bias, out.shape[1:], (out.dtype,))
    expect("residual", residual, out.shape, (out.dtype,))
    expect_activation(activation)


# activation(x @ weight.T * scale + bias + residual). With round_inputs, each row of x is first cut to 8 bits.
int8_linear = define(
    "int8_linear(Tensor x, Tensor weight, Tensor scale, Tensor? bias, Tensor? residual, str activation, "
    "bool round_inputs) -> Tensor",
    _outputs,
    reference.int8_linear,
)


def _round_rows_outputs(x: Tensor) -> tuple[Tensor, Tensor]:
    _expect_rows(x)
    rows, inputs = x.shape
    steps = x.new_empty((reference.padded_rows(rows), inputs), dtype=torch.int8)
    return steps, x.new_empty((rows, 2), dtype=torch.float32)


# Each row's levels less 128, and its step and lowest level. Rows of ones follow the levels, so a GEMM with
# them also gives the sum of each output's weights, which the lowest level multiplies.
round_rows = define(
    "round_rows(Tensor x) -> (Tensor, Tensor)", _round_rows_outputs, reference.round_rows, devices=["cuda"]
)


def _int8_epilogue_outputs(out: Tensor, sums: Tensor, affine: Tensor, *terms: Any) -> tuple[()]:
    expect("out", out, ("rows", "outputs"), FLOATS)
    expect_writable(out=out)
    expect("sums", sums, (reference.padded_rows(out.shape[0]), out.shape[1]), (torch.int32,))
    expect("affine", affine, (out.shape[0], 2), (torch.float32,))
    _expect_terms(out, *terms)
    return ()


# The rest of `int8_linear`, from the sums of that GEMM.
int8_epilogue = define(
    "int8_epilogue(Tensor(a!) out, Tensor sums, Tensor affine, Tensor scale, Tensor? bias, Tensor? residual, "
    "str activation) -> ()",
    _int8_epilogue_outputs,
    reference.int8_epilogue,
    devices=["cuda"],
)
