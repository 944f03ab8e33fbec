"""The private op under a quantised model's linear layers."""

import torch
from torch import Tensor

from .. import _C
from ..reference import int8 as reference
from . import backend
from .checks import FLOATS, expect
from .fused import expect_activation
from .registry import define

MOST_INPUTS = 1 << 16  # a dot product of so many bytes still fits an int32


def can_round_inputs(device: torch.device) -> bool:
    """Whether the kernel for this device multiplies bytes."""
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
    expect("x", x, ("rows", "inputs"), FLOATS)
    expect("weight", weight, ("outputs", x.shape[1]), (torch.int8,))
    if not 1 <= x.shape[1] <= MOST_INPUTS:
        raise ValueError(f"an int8 layer takes 1 to {MOST_INPUTS} inputs, not {x.shape[1]}")
    shape = x.shape[0], weight.shape[0]
    expect("scale", scale, shape[1:], (torch.float32,))
    expect("bias", bias, shape[1:], (x.dtype,))
    expect("residual", residual, shape, (x.dtype,))
    expect_activation(activation)
    return (x.new_empty(shape),)


# activation(x @ weight.T * scale + bias + residual). With round_inputs, each row of x is first cut to 8 bits.
int8_linear = define(
    "int8_linear(Tensor x, Tensor weight, Tensor scale, Tensor? bias, Tensor? residual, str activation, "
    "bool round_inputs) -> Tensor",
    _outputs,
    reference.int8_linear,
)
