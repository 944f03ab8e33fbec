"""Applies layers, fused with their neighbours where the gate allows it, and otherwise by calling them.

Weights are read from the modules at every call, so there is no packed copy to go stale. Maps are
[batch, height, width, channels].
"""

from collections.abc import Callable
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..ops import detection, falcon, fused, gemm, trained_conv, trained_linear
from ..ops.checks import autocasting
from ..ops.memory import empty
from ..reference import falcon as plain
from ..reference.capture import exporting
from ..reference.fused import activate, upsample
from ..reference.int8 import GROUP
from ..runtime import gate
from ..runtime.gate import Kind
from . import kinds, norms
from .concat import Concat
from .quantized import Int8Conv, QuantizedLinear


class Fusing(nn.Module):
    """A layer that can do some of the options of `call` inside its own kernels."""

    fuses: ClassVar[tuple[str, ...]] = ()

    def fused(self, x: Tensor, *args: Any, **options: Any) -> Tensor:
        return self.forward(x, *args, **options)


_FUSING = Kind(Fusing, any_dtype=True)
_QUANTIZED, _INT8_CONV = Kind(QuantizedLinear, any_dtype=True), Kind(Int8Conv)
_INT8_POINTWISE = Kind(Int8Conv, kernel_size=(1, 1), stride=(1, 1))
_FROZEN_NORM = Kind(norms.FrozenNorm)

is_plain = gate.is_plain


def call(layer: Any, x: Tensor, *args: Any, **options: Any) -> Tensor:
    """`layer(x, *args)` with its neighbours, which a hook or a replacement never sees.

    `residual` is added to the output. `coarse` is a map of half the size, which is upsampled and put before
    the channels of x. `out` is a `Concat` that the output is meant for.
    """
    if gate.allows(x, (layer, _FUSING)) and all(name in layer.fuses for name in options):
        return layer.fused(x, *args, **options)
    return unfused(layer, x, *args, **options)


def unfused(
    layer: Callable[..., Tensor],
    x: Tensor,
    *args: Any,
    residual: Tensor | None = None,
    coarse: Tensor | None = None,
    out: Concat | None = None,
) -> Tensor:
    y = layer(x if coarse is None else torch.cat([upsample(coarse), x], 3), *args)
    return y if residual is None else residual + y


def channels_last(layer: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """Applies a layer that takes [batch, channels, height, width]."""
    return layer(x.movedim(3, 1)).movedim(1, 3)


def linear(module: Any, x: Tensor, activation: str = "none", residual: Tensor | None = None) -> Tensor:
    """`activation(module(x))`, or `module(x) + residual`."""
    if activation in fused.ACTIVATIONS:
        if gate.allows(x, (module, kinds.LINEAR)):
            return gemm.linear(x, module.weight, module.bias, activation, residual)
        if gate.allows(x, (module, _QUANTIZED)):
            return module.fused(x, activation, residual)
    trains = torch.is_grad_enabled() and gate.allows(x, (module, kinds.LINEAR), differentiable=True, cpu=True)
    if trains and trained_linear.suits(x, module.weight):
        y = activate(trained_linear.linear(x, module.weight, module.bias), activation)
    else:
        y = activate(module(x), activation)
    return y if residual is None else y + residual


def matmul(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """`F.linear`."""
    allowed = gate.allows(x) and gate.allows(weight) and x.dtype == weight.dtype
    return gemm.linear(x, weight, bias) if allowed else F.linear(x, weight, bias)


def conv(
    module: Any,
    x: Tensor,
    norm: nn.Module | None = None,
    activation: str = "none",
    *,
    residual: Tensor | None = None,
    overwrite: bool = False,
    shortcut: Tensor | None = None,
    coarse: Tensor | None = None,
    out: Concat | None = None,
) -> Tensor:
    """`activation(norm(module(x)) + residual) + shortcut`. `coarse` and `out` are those of `call`.

    With `overwrite`, the result may take the residual's memory.
    """
    x = x if x.stride(3) == 1 else x.contiguous()
    foldable = activation in fused.ACTIVATIONS and gate.allows(x) and _is_foldable(norm)
    whole, in_int8 = (kinds.CONV, _INT8_CONV) if coarse is None else (kinds.POINTWISE, _INT8_POINTWISE)
    rounded = type(module) is Int8Conv
    foldable = foldable and not (rounded and x.shape[3] % GROUP)
    if foldable and gate.allows(x, (module, in_int8 if rounded else whole)):
        weight = module.levels if rounded else module.weight.movedim(1, 3).contiguous()
        scale, bias = norms.folded(module, norm)
        if rounded:
            scale = module.scale.float() if scale is None else scale * module.scale
        if coarse is not None:  # a 1x1 layer commutes with upsampling, and before it is a quarter of the work
            first, weight = weight.tensor_split([coarse.shape[3]], 3)
            residual = gemm.conv(coarse, first, scale, None, 1, 0)
        geometry = module.stride[0], module.padding[0]
        target = residual if overwrite else None
        if out is not None:
            target = out.reserve(fused.convolved_shape(x, weight, *geometry), x.dtype, x.device)
        return gemm.conv(x, weight, scale, bias, *geometry, activation, residual, shortcut, target)
    if coarse is not None:
        x = torch.cat([upsample(coarse), x], 3)
    if torch.is_grad_enabled() and gate.allows(x, (module, kinds.CONV), differentiable=True, cpu=True):
        if gate.matches(norm, _FROZEN_NORM) and shortcut is None and not autocasting(x):
            return _with_frozen_norm(module, x, norm, activation, residual)
        y = _trained(module, x, module.weight, module.bias).movedim(3, 1)
    else:
        y = module(x.movedim(3, 1))
    y = (y if norm is None else norm(y)).movedim(1, 3)
    y = activate(y if residual is None else y + residual, activation)
    return y if shortcut is None else shortcut + y


def _trained(module: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if trained_conv.suits(x, weight):
        return trained_conv.conv(x, weight, bias, module.stride[0], module.padding[0])
    return F.conv2d(x.movedim(3, 1), weight, bias, module.stride, module.padding).movedim(1, 3)


def _with_frozen_norm(module: Any, x: Tensor, norm: Any, activation: str, residual: Tensor | None) -> Tensor:
    """A frozen norm goes into the weight, so the backward pass keeps one map and not three."""
    scale, shift = norms.folded(module, norm)
    assert scale is not None and shift is not None
    if not any(
        each is not None and each.requires_grad for each in (x, residual, module.weight, scale, shift)
    ):
        with torch.no_grad():
            return conv(module, x, norm, activation, residual=residual)
    y = _trained(module, x, (module.weight * scale[:, None, None, None]).to(x.dtype), shift.to(x.dtype))
    y = y if residual is None else y + residual
    return y.relu_() if activation == "relu" else activate(y, activation)


def _is_foldable(norm: nn.Module | None) -> bool:
    return norm is None or any(
        gate.matches(norm, x) for x in (kinds.BATCH_NORM, _FROZEN_NORM, kinds.IDENTITY)
    )


def max_pool(x: Tensor, size: int, stride: int, out: Concat | None = None) -> Tensor:
    """With a padding of `size // 2`."""
    if not gate.allows(x):
        return F.max_pool2d(x.movedim(3, 1), size, stride, size // 2).movedim(1, 3)
    shape = len(x), *((side - size % 2) // stride + 1 for side in x.shape[1:3]), x.shape[3]
    y = (empty if out is None else out.reserve)(shape, x.dtype, x.device)
    detection.max_pool(y, x, size, stride)
    return y


def adaptive_max_pool(x: Tensor, side: int) -> Tensor:
    if exporting():  # ONNX has no pool of uneven windows
        for axis, n in (1, int(x.shape[1])), (2, int(x.shape[2])):
            spans = ((i * n // side, -(-(i + 1) * n // side)) for i in range(side))
            x = torch.stack([x.narrow(axis, start, end - start).amax(axis) for start, end in spans], axis)
        return x
    if not gate.allows(x):
        return F.adaptive_max_pool2d(x.movedim(3, 1), side).movedim(1, 3)
    detection.max_pool(y := x.new_empty(len(x), side, side, x.shape[3]), x, 0, 1)
    return y


def norm(module: Any, x: Tensor, residual: Tensor | None = None, kind: Kind = kinds.LAYER_NORM) -> Tensor:
    """`module(x + residual)`, for a layer norm."""
    if not (gate.allows(x, (module, kind)) and (residual is None or _are_alike(x, residual))):
        return module(x if residual is None else x + residual)
    if x.ndim == 2:
        return fused.add_norm(x, residual, module.weight, module.bias, module.eps)
    rows = x.flatten(0, -2), None if residual is None else residual.flatten(0, -2)
    return fused.add_norm(*rows, module.weight, module.bias, module.eps).view(x.shape)


def add_rms_norm(module: Any, x: Tensor, residual: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """x + residual, and `module` of that sum, for [rows, channels]. A number is a weightless norm's eps."""
    weightless = isinstance(module, float)
    layers = () if weightless else ((module, kinds.RMS_NORM),)
    if gate.allows(x, *layers) and (residual is None or _are_alike(x, residual)):
        weight, eps = (None, module) if weightless else (module.weight, module.eps)
        return falcon.add_rms_norm(
            x, residual, weight, torch.finfo(torch.float32).eps if eps is None else eps
        )
    if weightless:
        return plain.add_rms_norm(x, residual, None, module)
    x = x if residual is None else x + residual
    return x, module(x)


def squared_relu_gate(x: Tensor) -> Tensor:
    return falcon.squared_relu_gate(x) if gate.allows(x) else plain.squared_relu_gate(x)


def conv_norm(depthwise: Any, module: Any, x: Tensor, kind: Kind = kinds.LAYER_NORM) -> tuple[Tensor, Tensor]:
    """x plus its 3x3 `depthwise` convolution, and the layer norm of that sum."""
    if gate.allows(x, (depthwise, kinds.DEPTHWISE), (module, kind)) and depthwise.groups == x.shape[3]:
        return fused.conv_norm(x, depthwise.weight, depthwise.bias, module.weight, module.bias, module.eps)
    x = x + channels_last(depthwise, x)
    return x, norm(module, x.flatten(1, 2), kind=kind).view(x.shape)


def _are_alike(x: Tensor, other: Tensor) -> bool:
    return (x.shape, x.dtype) == (other.shape, other.dtype)
