"""GEMMs and convolutions with fused epilogues, for inference, on weights as modules store them.

With AVX2 or AVX-512 they go to our `convolve`. oneDNN takes them on other processors, and cuBLAS and
cuDNN on a GPU. This is the only module that names torch's private GEMMs and convolutions.
"""

import functools
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ..reference.fused import activate
from . import backend, fused, int8
from .checks import as_float32
from .memory import empty

_ONEDNN_OPS = ("_linear_pointwise", "_convolution_pointwise", "_convolution_pointwise_")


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
    # Without hardware for a narrow dtype, torch's own GEMM is many times slower than widening it.
    return "torch" if dtype == torch.float32 else "ours"


def _provider_for(x: Tensor) -> str:
    return "torch" if backend.on_gpu(x.device) else provider(backend.current(), x.dtype)


def _is_plain_gemv(x: Tensor, outputs: int, activation: str) -> bool:
    """Whether cuBLAS has one kernel for it. Its fast ones need rows that are aligned to 16 bytes."""
    return backend.on_gpu(x.device) and activation in ("none", "relu") and outputs % 8 == 0


def linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str = "none",
    residual: Tensor | None = None,
) -> Tensor:
    """A linear layer, followed by either an activation or the addition of `residual`."""
    (*rows, inputs), outputs = x.shape, len(weight)
    if weight.dtype != x.dtype and _provider_for(x) != "ours":  # only our kernels widen it as they go
        weight = weight.to(x.dtype)
    if x.numel() <= fused.FEW_ROWS * inputs and not _is_plain_gemv(x, outputs, activation):
        y = fused.few_row_linear(x if x.ndim == 2 else x.reshape(-1, inputs), weight, bias, activation)
        y = y if x.ndim == 2 else y.view(*rows, -1)
        return y if residual is None else y + residual
    chosen = _provider_for(x)
    if chosen == "ours":
        y = empty((*rows, outputs), x.dtype, x.device)
        operands = x.reshape(1, 1, -1, inputs), weight[:, None, None], None, as_float32(bias)
        residual = None if residual is None else residual.reshape(1, 1, -1, outputs)
        fused.convolve(y.view(1, 1, -1, outputs), *operands, residual, None, 1, 0, activation)
        return y
    if chosen == "torch" and activation == "relu" and bias is not None and residual is None and not x.is_mps:
        # cuBLAS has this epilogue. Its GELU is the tanh form, which our models do not use.
        return torch._addmm_activation(bias, x.reshape(-1, inputs), weight.T).view(*rows, outputs)
    if chosen == "torch":
        y = activate(F.linear(x, weight, bias), activation)
        return y if residual is None else y.add_(residual)
    if residual is None:
        return torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, *_post_op(activation))
    return torch.ops.mkldnn._linear_pointwise.binary(x, residual, weight, bias, "add")


def conv(
    x: Tensor,
    weight: Tensor,
    scale: Tensor | None,
    bias: Tensor | None,
    stride: int,
    padding: int,
    activation: str = "none",
    residual: Tensor | None = None,
    shortcut: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """What `convolve` computes, by whoever is fastest. x and the weight have their channels last."""
    chosen, shape = _provider_for(x), fused.convolved_shape(x, weight, stride, padding)
    if weight.dtype == torch.int8 and not int8.can_round_inputs(x.device):
        weight, scale = (weight if scale is None else weight * scale[:, None, None, None]).to(x.dtype), None
    if chosen == "ours":
        out = empty(shape, x.dtype, x.device) if out is None else out
        fused.convolve(
            out, x, weight, scale, as_float32(bias), residual, shortcut, stride, padding, activation
        )
        return out
    if chosen == "onednn" and (residual is None or (out is residual and activation == "relu")):
        y = _onednn_conv(x, weight, scale, bias, stride, padding, activation, residual)
        scale, bias, residual, activation = None, None, None, "none"
    else:
        y = _bare_conv(x, weight, stride, padding, shape)
    out = y if out is None else out
    if out is not y or activation != "none" or any(t is not None for t in (scale, bias, residual, shortcut)):
        fused.epilogue(out, y, scale, as_float32(bias), residual, shortcut, activation)
    return out


def _bare_conv(x: Tensor, weight: Tensor, stride: int, padding: int, shape: Sequence[int]) -> Tensor:
    """torch hands cuDNN only dense tensors. cuBLAS reads a slice of the channels where it lies.

    By default only cuDNN takes TF32, so it keeps float32. It pads an image's three channels itself.
    """
    pointwise = weight.shape[1] == weight.shape[2] == stride == 1
    if pointwise and (x.dtype != torch.float32 or not weight.is_contiguous()):
        return torch.mm(x.flatten(0, 2), weight[:, 0, 0].T).view(shape)
    y = F.conv2d(x.contiguous().movedim(3, 1), weight.movedim(3, 1), None, stride, padding)
    return y.movedim(1, 3).contiguous()


def _onednn_conv(
    x: Tensor,
    weight: Tensor,
    scale: Tensor | None,
    bias: Tensor | None,
    stride: int,
    padding: int,
    activation: str,
    residual: Tensor | None,
) -> Tensor:
    """Writes over the residual, if there is one."""
    if scale is not None:
        weight = (weight * scale[:, None, None, None]).to(x.dtype)
    operands = x.movedim(3, 1), weight.movedim(3, 1), None if bias is None else bias.to(x.dtype)
    settings = (padding, padding), (stride, stride), (1, 1), 1
    if residual is None:
        y = torch.ops.mkldnn._convolution_pointwise.default(*operands, *settings, *_post_op(activation))
        return y.movedim(1, 3).contiguous()
    adding = "add", None, *_post_op(activation)
    torch.ops.mkldnn._convolution_pointwise_.binary(residual.movedim(3, 1), *operands, *settings, *adding)
    return residual


def _post_op(activation: str) -> tuple[str, list[float], str]:
    # GELU's algorithm "none" is the erf form.
    return "swish" if activation == "silu" else activation, [], "none" if activation == "gelu" else ""
