"""The private ops under a quantised model's linear layers."""

import functools
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from ..reference import int8 as reference
from . import backend
from .checks import FLOATS, autocasting, expect, expect_writable
from .fused import FEW_ROWS, expect_activation
from .processors import Gpu
from .registry import define

MOST_INPUTS = 1 << 16  # a dot product of so many bytes still fits an int32


def linear(
    x: Tensor, weight: Tensor, scale: Tensor, bias: Tensor | None, residual: Tensor | None, activation: str
) -> Tensor:
    """Of a weight that was rounded after `rotate`."""
    if can_round_inputs(x.device):
        return int8_linear(x, weight, scale, bias, residual, activation, True)
    return linear_of_rotated(rotate(x), weight, scale, bias, residual, activation)


def linear_of_rotated(
    x: Tensor, weight: Tensor, scale: Tensor, bias: Tensor | None, residual: Tensor | None, activation: str
) -> Tensor:
    """A GPU rounds the rows where they are many."""
    many, (outputs, inputs) = len(x) > FEW_ROWS, weight.shape
    suits_cublas = outputs % 8 == inputs % 16 == 0
    if not (many and suits_cublas and isinstance(backend.processor_for(x.device), Gpu)):
        return int8_linear(x, weight, scale, bias, residual, activation, False)
    levels, steps = round_rows(x)
    out, sums = x.new_empty(len(x), outputs), torch._int_mm(levels, weight.T)
    int8_epilogue(out, sums, steps, scale, bias, residual, activation)
    return out


def rotate(x: Tensor, inverse: bool = False) -> Tensor:
    """`reference.rotate` as one GEMM, in x's dtype."""
    matrix = _rotation(reference.block_of(x.shape[-1]), x.dtype, x.device)
    with torch.autocast(x.device.type, enabled=False) if autocasting(x) else nullcontext():
        return (x.reshape(-1, len(matrix)) @ (matrix.T if inverse else matrix)).view(x.shape)


@functools.cache
def _rotation(block: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    with _disable_current_modes(), torch.inference_mode(False):  # it outlives any recording
        return reference.rotate(torch.eye(block, device="cpu")).to(device, dtype)


def can_round_inputs(device: torch.device) -> bool:
    """Whether `int8_linear`'s kernel for this device multiplies whole numbers."""
    return not backend.on_gpu(device) and backend.current().startswith(("avx", "amx"))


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


# activation(x @ weight.T * scale + bias + residual). With round_inputs, each row of x is first rotated and
# cut to 8 bits.
int8_linear = define(
    "int8_linear(Tensor x, Tensor weight, Tensor scale, Tensor? bias, Tensor? residual, str activation, "
    "bool round_inputs) -> Tensor",
    _outputs,
    reference.int8_linear,
)


def _round_rows_outputs(x: Tensor) -> tuple[Tensor, Tensor]:
    _expect_rows(x)
    rows, inputs = x.shape
    levels = x.new_empty((reference.padded_rows(rows), inputs), dtype=torch.int8)
    return levels, x.new_empty(rows, dtype=torch.float32)


# Each row's levels, with rows of zeros after them, and its step.
round_rows = define(
    "round_rows(Tensor x) -> (Tensor, Tensor)", _round_rows_outputs, reference.round_rows, devices=["cuda"]
)


def _int8_epilogue_outputs(out: Tensor, sums: Tensor, steps: Tensor, *terms: Any) -> tuple[()]:
    expect("out", out, ("rows", "outputs"), FLOATS)
    expect_writable(out=out)
    expect("sums", sums, (reference.padded_rows(out.shape[0]), out.shape[1]), (torch.int32,))
    expect("steps", steps, out.shape[:1], (torch.float32,))
    _expect_terms(out, *terms)
    return ()


# The rest of `int8_linear`, from the sums of that GEMM.
int8_epilogue = define(
    "int8_epilogue(Tensor(a!) out, Tensor sums, Tensor steps, Tensor scale, Tensor? bias, Tensor? residual, "
    "str activation) -> ()",
    _int8_epilogue_outputs,
    reference.int8_epilogue,
    devices=["cuda"],
)
