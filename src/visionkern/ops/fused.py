"""Private ops that fuse the work between a model's large products. Tensors of one call share a dtype."""

from typing import Any

import torch
from torch import Tensor

from ..reference import fused as reference
from .checks import FLOATS, INDICES, expect, expect_writable
from .registry import define, recomputed

ACTIVATIONS = ("none", "relu", "gelu", "silu")
FEW_ROWS = 32  # up to here, streaming the weight beats a blocked product


def _expect_channels(x: Tensor, **vectors: Tensor) -> None:
    for name, vector in vectors.items():
        expect(name, vector, (x.shape[-1],), (x.dtype,))


def expect_activation(activation: str) -> None:
    if activation not in ACTIVATIONS:
        raise ValueError(f"activation must be one of {', '.join(ACTIVATIONS)}, not {activation!r}")


def _add_norm_outputs(
    x: Tensor, residual: Tensor | None, weight: Tensor, bias: Tensor, eps: float
) -> tuple[Tensor]:
    expect("x", x, ("rows", "channels"), FLOATS)
    expect("residual", residual, x.shape, (x.dtype,))
    _expect_channels(x, weight=weight, bias=bias)
    return (x.new_empty(x.shape),)


# The layer norm of x + residual.
add_norm = define(
    "add_norm(Tensor x, Tensor? residual, Tensor weight, Tensor bias, float eps) -> Tensor",
    _add_norm_outputs,
    reference.add_norm,
    recomputed(reference.add_norm),
)


def _conv_norm_outputs(
    x: Tensor, kernel: Tensor, conv_bias: Tensor, weight: Tensor, bias: Tensor, eps: float
) -> tuple[Tensor, Tensor]:
    expect("x", x, ("batch", "height", "width", "channels"), FLOATS)
    expect("kernel", kernel, (x.shape[3], 1, 3, 3), (x.dtype,))
    _expect_channels(x, conv_bias=conv_bias, weight=weight, bias=bias)
    return x.new_empty(x.shape), x.new_empty(x.shape)


# x plus its zero-padded depthwise convolution, and the layer norm of that sum.
conv_norm = define(
    "conv_norm(Tensor x, Tensor kernel, Tensor conv_bias, Tensor weight, Tensor bias, float eps) "
    "-> (Tensor, Tensor)",
    _conv_norm_outputs,
    reference.conv_norm,
    recomputed(reference.conv_norm),
)


def _linear_outputs(x: Tensor, weight: Tensor, bias: Tensor | None, activation: str) -> tuple[Tensor]:
    expect("x", x, ("rows", "inputs"), FLOATS)
    rows, inputs = x.shape
    dtype = (x.dtype,)
    expect("weight", weight, ("outputs", inputs), dtype)
    outputs = weight.shape[0]
    expect("bias", bias, (outputs,), dtype)
    expect_activation(activation)
    return (x.new_empty((rows, outputs)),)


# A linear layer and its activation, for so few rows that reading the weight is the cost.
few_row_linear = define(
    "few_row_linear(Tensor x, Tensor weight, Tensor? bias, str activation) -> Tensor",
    _linear_outputs,
    reference.few_row_linear,
    recomputed(reference.few_row_linear),
)


def _convolved_shape(
    x: Tensor,
    weight: Tensor,
    scale: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
    stride: int,
    padding: int,
    activation: str,
) -> tuple[int, ...]:
    expect("x", x, ("batch", "height", "width", "inputs"), FLOATS)
    expect("weight", weight, ("outputs", "height", "width", x.shape[3]), (x.dtype,))
    if not (1 <= stride < 2**16 and 0 <= padding < min(weight.shape[1], weight.shape[2]) and x.shape[3]):
        raise ValueError(
            f"a weight of {list(weight.shape)} cannot take stride {stride} and padding {padding}"
        )
    height, width = ((x.shape[axis] + 2 * padding - weight.shape[axis]) // stride + 1 for axis in (1, 2))
    if height < 1 or width < 1:
        raise ValueError(f"x of {list(x.shape)} is smaller than the weight of {list(weight.shape)}")
    shape = x.shape[0], height, width, weight.shape[0]
    expect("scale", scale, shape[3:], (torch.float32,))
    expect("bias", bias, shape[3:], (torch.float32,))
    expect("residual", residual, shape, (x.dtype,))
    expect_activation(activation)
    return shape


def _convolve_into_outputs(
    into: Tensor, x: Tensor, weight: Tensor, scale: Tensor | None, bias: Tensor | None, *settings: Any
) -> tuple[()]:
    _convolved_shape(x, weight, scale, bias, into, *settings)
    if not into.is_contiguous():
        raise ValueError("into is written in place, so it must be contiguous")
    return ()


# activation(conv(x) * scale + bias + residual), channels last. A linear layer is its 1x1 case.
convolve = define(
    "convolve(Tensor x, Tensor weight, Tensor? scale, Tensor? bias, Tensor? residual, int stride, "
    "int padding, str activation) -> Tensor",
    lambda x, *rest: (x.new_empty(_convolved_shape(x, *rest)),),
    reference.convolve,
    recomputed(reference.convolve),
)
# The same, over its residual. Where the layer is narrow, writing fresh memory is most of the cost.
convolve_into = define(
    "convolve_into(Tensor(a!) into, Tensor x, Tensor weight, Tensor? scale, Tensor? bias, int stride, "
    "int padding, str activation) -> ()",
    _convolve_into_outputs,
    reference.convolve_into,
)


def _convolve_to_outputs(
    out: Tensor,
    x: Tensor,
    weight: Tensor,
    scale: Tensor | None,
    bias: Tensor | None,
    coarse: Tensor | None,
    shortcut: Tensor | None,
    *settings: Any,
) -> tuple[()]:
    batch, height, width, outputs = shape = _convolved_shape(x, weight, scale, bias, shortcut, *settings)
    expect("out", out, shape, (x.dtype,))
    expect_writable(out=out)
    if coarse is not None and (height % 2 or width % 2):
        raise ValueError(f"coarse is doubled, so the sides of out must be even, not {height} and {width}")
    expect("coarse", coarse, (batch, height // 2, width // 2, outputs), (x.dtype,))
    return ()


# activation(conv(x) * scale + bias + coarse at twice its size) + shortcut, into a view apart from its inputs.
convolve_to = define(
    "convolve_to(Tensor(a!) out, Tensor x, Tensor weight, Tensor? scale, Tensor? bias, Tensor? coarse, "
    "Tensor? shortcut, int stride, int padding, str activation) -> ()",
    _convolve_to_outputs,
    reference.convolve_to,
)


def _top_tokens_outputs(logits: Tensor, banned: Tensor, count: int) -> tuple[Tensor, Tensor]:
    expect("logits", logits, ("rows", "vocabulary"), FLOATS)
    expect("banned", banned, (logits.shape[0], "tokens"), INDICES)
    if count < 1:
        raise ValueError(f"count must be at least 1, not {count}")
    shape = logits.shape[0], count
    return logits.new_empty(shape, dtype=torch.float32), logits.new_empty(shape, dtype=torch.int64)


# Each row's best tokens that are not banned, as log-probabilities and ids. The softmax covers the banned
# ones too. Ties go to the lower id, and -inf with id -1 fills a list that comes up short.
top_tokens = define(
    "top_tokens(Tensor logits, Tensor banned, int count) -> (Tensor, Tensor)",
    _top_tokens_outputs,
    reference.top_tokens,
)
