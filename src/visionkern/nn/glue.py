"""Applies torch's own layers, fused with their neighbours where nothing could tell the difference.

Weights are read from the modules at every call, so there is no packed copy to go stale. A module that is
being compiled or hooked, or that was replaced (by LoRA, say), is simply called.
"""

from typing import cast

import torch
from torch import Tensor, nn
from torch.nn.modules import module as every_module

from ..ops import backend, falcon, fused, products, trained_linear
from ..ops.checks import FLOATS, autocasting
from ..ops.tape import constant, repeatable
from ..reference import falcon as plain
from ..reference.fused import activate
from .int8 import Int8Linear


def inferring(x: Tensor) -> bool:
    """Whether kernels without gradients, casts or tracing rules may work on x."""
    return not torch.is_grad_enabled() and _eager(x)


def _eager(x: Tensor) -> bool:
    return (
        not torch.compiler.is_compiling()
        and x.dtype in FLOATS
        and x.numel() > 0
        and not autocasting(x)
        and backend.processor_for(x.device) is not None
    )


def inferring_on_cpu(x: Tensor) -> bool:
    return inferring(x) and not backend.on_gpu(x.device)


def is_plain(module: nn.Module, kind: type[nn.Module]) -> bool:
    """Whether calling the module would do just what `kind.forward` does, on ordinary tensors."""
    return type(module) is kind and "forward" not in vars(module) and is_unhooked(module)


def is_unhooked(module: nn.Module) -> bool:
    return (
        not (module._forward_hooks or module._forward_pre_hooks)
        and not (every_module._global_forward_hooks or every_module._global_forward_pre_hooks)
        and all(p is None or type(p) is nn.Parameter for p in module._parameters.values())
    )


def linear(module: nn.Linear, x: Tensor, activation: str = "none", residual: Tensor | None = None) -> Tensor:
    """`activation(module(x))`, or `module(x) + residual`."""
    if is_plain(module, Int8Linear):
        return cast(Int8Linear, module).fused(x, activation, residual)
    if torch.is_grad_enabled() and _eager(x) and _trains_faster(module, x):
        y = activate(trained_linear.linear(x, module.weight, module.bias), activation)
    elif not (inferring(x) and is_plain(module, nn.Linear)):
        y = activate(module(x), activation)
    elif x.numel() > fused.FEW_ROWS * x.shape[-1]:
        return products.linear(x, module.weight, module.bias, activation, residual)
    elif x.ndim == 2:
        y = fused.few_row_linear(x, module.weight, module.bias, activation)
    else:
        y = linear(module, x.reshape(-1, x.shape[-1]), activation).view(*x.shape[:-1], -1)
    return y if residual is None else y + residual


def _trains_faster(module: nn.Linear, x: Tensor) -> bool:
    return (
        not backend.on_gpu(x.device)
        and trained_linear.suits(x)
        and is_plain(module, nn.Linear)
        and not (module._backward_hooks or module._backward_pre_hooks)
    )


def embed(module: nn.Embedding, ids: Tensor, offset: int = 0) -> Tensor:
    """`module(ids + offset)`."""
    if is_plain(module, nn.Embedding) and inferring(module.weight) and ids.ndim == 1:
        return repeatable(torch.index_select, constant(module.weight[offset:]), 0, ids)
    return module(ids + offset if offset else ids)


def norm(module: nn.LayerNorm, x: Tensor, residual: Tensor | None = None) -> Tensor:
    """`module(x + residual)`."""
    if not (inferring(x) and is_plain(module, nn.LayerNorm)):
        return module(x if residual is None else x + residual)
    if x.ndim == 2:
        return fused.add_norm(x, residual, module.weight, module.bias, module.eps)
    return norm(module, x.flatten(0, -2), None if residual is None else residual.flatten(0, -2)).view(x.shape)


def add_rms_norm(
    module: nn.RMSNorm | None, x: Tensor, residual: Tensor | None, eps: float
) -> tuple[Tensor, Tensor]:
    """x + residual, and `module` of that sum. Without a module, the norm has no weight."""
    if module is not None and not is_plain(module, nn.RMSNorm):
        x = x if residual is None else x + residual
        return x, module(x)
    function = falcon.add_rms_norm if inferring(x) else plain.add_rms_norm
    return function(x, residual, None if module is None else module.weight, eps)


def squared_relu_gate(x: Tensor) -> Tensor:
    return falcon.squared_relu_gate(x) if inferring(x) else plain.squared_relu_gate(x)


def conv_norm(conv: nn.Conv2d, module: nn.LayerNorm, x: Tensor) -> tuple[Tensor, Tensor]:
    """x [batch, height, width, channels] plus its 3x3 depthwise `conv`, and the norm of that sum."""
    if inferring(x) and is_plain(conv, nn.Conv2d) and is_plain(module, nn.LayerNorm):
        return fused.conv_norm(x, conv.weight, conv.bias, module.weight, module.bias, module.eps)
    x = x + conv(x.movedim(3, 1)).movedim(1, 3)
    return x, module(x)


def conv(module: nn.Conv2d, x: Tensor) -> Tensor:
    """`module(x)` for an ungrouped, undilated convolution, channels-last in memory."""
    x = x.contiguous(memory_format=torch.channels_last)
    if inferring(x) and is_plain(module, nn.Conv2d):
        return products.conv(x, module.weight, None, module.bias, module.stride[0], int(module.padding[0]))
    return module(x)
