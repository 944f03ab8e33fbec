"""Large products and convolutions with fused epilogues, for inference, on weights as modules store them.

With AVX2 or AVX-512 they go to our `convolve`. oneDNN takes them on other processors, and cuBLAS and
cuDNN on a GPU. This is the only module that names torch's private oneDNN ops.
"""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor

from ..reference.fused import activate
from . import backend, fused
from .checks import as_float32
from .tape import constant, recording

_ONEDNN_OPS = ("_linear_pointwise", "_convolution_pointwise", "_convolution_pointwise_")
_GPU_FILLED = 128 * 64 * 64  # with fewer results than this, `convolve` has too few tiles for a GPU


@functools.cache
def provider(instruction_set: str, dtype: torch.dtype) -> str:
    """Who computes: "onednn", "ours" or "torch"."""
    if instruction_set.startswith(("avx", "amx")):
        return "ours"
    if torch.backends.mkldnn.is_available() and all(hasattr(torch.ops.mkldnn, op) for op in _ONEDNN_OPS):
        if dtype == torch.float32:
            return "onednn"
        name = "bf16" if dtype == torch.bfloat16 else "fp16"
        if getattr(torch.ops.mkldnn, f"_is_mkldnn_{name}_supported")():
            return "onednn"
    # Without hardware for a narrow dtype, torch's own product is many times slower than widening it.
    return "torch" if dtype == torch.float32 else "ours"


def _provider_for(x: Tensor) -> str:
    if backend.on_gpu(x.device):
        return "ours" if recording() else "torch"  # a tape cannot hold cuBLAS's own allocations
    return provider(backend.current(), x.dtype)


def linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, activation: str, residual: Tensor | None
) -> Tensor:
    """A linear layer, followed by either an activation or the addition of `residual`."""
    chosen = _provider_for(x)
    count = x.numel() // x.shape[-1] * len(weight)
    if chosen == "ours" and backend.on_gpu(x.device) and residual is None and count < _GPU_FILLED:
        return fused.few_row_linear(x.flatten(0, -2), weight, bias, activation).view(*x.shape[:-1], -1)
    if chosen == "ours":
        residual = None if residual is None else residual.reshape(1, 1, -1, len(weight))
        rows, taps = x.reshape(1, 1, -1, x.shape[-1]), constant(weight[:, None, None])
        y = fused.convolve(rows, taps, None, constant(as_float32(bias)), residual, 1, 0, activation)
        return y.view(*x.shape[:-1], -1)
    if chosen == "torch":
        y = activate(F.linear(x, weight, bias), activation)
        return y if residual is None else y.add_(residual)
    if residual is None:
        return torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, *_epilogue(activation))
    return torch.ops.mkldnn._linear_pointwise.binary(x, residual, weight, bias, "add")


def conv(
    x: Tensor,
    weight: Tensor,
    scale: Tensor | None,
    bias: Tensor | None,
    stride: int,
    padding: int,
    activation: str = "none",
    into: Tensor | None = None,
) -> Tensor:
    """`activation(conv(x) * scale + bias + into)` of channels-last [batch, channels, height, width].

    `into` may be overwritten.
    """
    chosen = _provider_for(x)
    if chosen == "ours":
        operands = x.movedim(1, 3), weight.movedim(1, 3), scale, as_float32(bias)
        if into is None:
            return fused.convolve(*operands, None, stride, padding, activation).movedim(3, 1)
        fused.convolve_into(into.movedim(1, 3), *operands, stride, padding, activation)
        return into
    if scale is not None:
        weight = (weight * scale[:, None, None, None]).to(x.dtype)
    bias = None if bias is None else bias.to(x.dtype)
    if chosen == "torch":
        y = F.conv2d(x, weight, bias, stride, padding)
        return activate(y if into is None else y.add_(into), activation)
    args = x, weight, bias, (padding, padding), (stride, stride), (1, 1), 1
    if into is None:
        return torch.ops.mkldnn._convolution_pointwise.default(*args, *_epilogue(activation))
    return torch.ops.mkldnn._convolution_pointwise_.binary(into, *args, "add", None, *_epilogue(activation))


def _epilogue(activation: str) -> tuple[str, list[float], str]:
    # GELU's algorithm "none" is the erf form.
    return "swish" if activation == "silu" else activation, [], "none" if activation == "gelu" else ""
