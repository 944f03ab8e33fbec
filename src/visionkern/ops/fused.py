"""Private ops: GEMMs with their epilogues, and fused ops between them. A call's tensors share a dtype."""

from typing import Any

import torch
from torch import Tensor

from ..reference import fused as reference
from ..reference.int8 import GROUP
from .checks import FLOATS, INDICES, as_float32, expect, expect_writable
from .processors import Cpu
from .registry import KERNELS, define, recomputed

ACTIVATIONS = ("none", "relu", "gelu", "silu")
FEW_ROWS = 32  # up to here, streaming the weight beats a blocked GEMM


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


def _weight_dtypes(x: Tensor) -> tuple[torch.dtype, ...]:
    """A CPU widens a float16 weight as it reads it."""
    return (x.dtype, torch.float16) if x.dtype == torch.float32 and x.is_cpu else (x.dtype,)


def _linear_outputs(x: Tensor, weight: Tensor, bias: Tensor | None, activation: str) -> tuple[Tensor]:
    expect("x", x, ("rows", "inputs"), FLOATS)
    rows, inputs = x.shape
    dtype = (x.dtype,)
    expect("weight", weight, ("outputs", inputs), _weight_dtypes(x))
    outputs = weight.shape[0]
    expect("bias", bias, (outputs,), dtype)
    expect_activation(activation)
    return (x.new_empty((rows, outputs)),)


# A GEMV with its epilogue: a linear layer and its activation, of so few rows that it is memory-bound.
few_row_linear = define(
    "few_row_linear(Tensor x, Tensor weight, Tensor? bias, str activation) -> Tensor",
    _linear_outputs,
    reference.few_row_linear,
    recomputed(reference.few_row_linear),
)


def _convolve_outputs(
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
) -> tuple[()]:
    expect("x", x, ("batch", "height", "width", "inputs"), FLOATS)
    expect("weight", weight, ("outputs", "height", "width", x.shape[3]), (*_weight_dtypes(x), torch.int8))
    if weight.dtype == torch.int8 and x.shape[3] % GROUP:
        raise ValueError(f"an int8 convolution takes a multiple of {GROUP} channels, not {x.shape[3]}")
    expect("out", out, convolved_shape(x, weight, stride, padding), (x.dtype,))
    return _epilogue_outputs(out, out, scale, bias, residual, shortcut, activation)


def _epilogue_outputs(
    out: Tensor,
    y: Tensor,
    scale: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
    shortcut: Tensor | None,
    activation: str,
) -> tuple[()]:
    expect("y", y, ("batch", "height", "width", "outputs"), FLOATS)
    batch, height, width, outputs = shape = y.shape
    expect("out", out, shape, (y.dtype,))
    expect_writable(out=out)
    expect("scale", scale, (outputs,), (torch.float32,))
    expect("bias", bias, (outputs,), (torch.float32,))
    halved = residual is not None and tuple(2 * side for side in residual.shape[1:3]) == (height, width)
    expect("residual", residual, (batch, height // 2, width // 2, outputs) if halved else shape, (y.dtype,))
    expect("shortcut", shortcut, shape, (y.dtype,))
    expect_activation(activation)
    return ()


def convolved_shape(x: Tensor, weight: Tensor, stride: int, padding: int) -> tuple[int, int, int, int]:
    (batch, height, width, inputs), (outputs, down, across, _) = x.shape, weight.shape
    if not (1 <= stride < 2**16 and 0 <= padding < min(down, across) and inputs):
        raise ValueError(
            f"a weight of {list(weight.shape)} cannot take stride {stride} and padding {padding}"
        )
    height, width = (height + 2 * padding - down) // stride + 1, (width + 2 * padding - across) // stride + 1
    if height < 1 or width < 1:
        raise ValueError(f"x of {list(x.shape)} is smaller than the weight of {list(weight.shape)}")
    return batch, height, width, outputs


# out = activation(y * scale + bias + residual) + shortcut, channels last. `out` may be a view, y itself or
# the residual. A residual of half the height and width is upsampled.
epilogue = define(
    "epilogue(Tensor(a!) out, Tensor y, Tensor? scale, Tensor? bias, Tensor? residual, Tensor? shortcut, "
    "str activation) -> ()",
    _epilogue_outputs,
    reference.epilogue,
)

# The same, of y = conv(x). A GEMM is its 1x1 case. A GPU has cuDNN and cuBLAS instead.
# With an int8 weight, which needs AVX2 and must keep to `reference.int8.load_of`, x is first cut to 8 bits.
convolve = define(
    "convolve(Tensor(a!) out, Tensor x, Tensor weight, Tensor? scale, Tensor? bias, Tensor? residual, "
    "Tensor? shortcut, int stride, int padding, str activation) -> ()",
    _convolve_outputs,
    reference.convolve,
    devices=["cpu"],
    strided=["weight"],
)


def convolve_checked(*args: Any) -> None:
    """`convolve` on a CPU, for a caller that has checked all that it would. Its bias may have x's dtype."""
    if torch._C._autograd._profiler_enabled() or torch._C._len_torch_dispatch_stack():
        convolve(*args[:4], as_float32(args[4]), *args[5:])
    else:
        KERNELS["convolve"].launch(Cpu(), args, ())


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
