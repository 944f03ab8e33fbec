"""All the torch functions that a `Scope` replaces. Those here stand alone, and `runs.py` has the others."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..ops import fused
from ..ops.sdpa import try_attention
from ..runtime import gate
from ..runtime.scope import Rule, Scope, is_channels_last, note
from . import fusion, runs

_PASS = 40  # the multiply-adds that take as long as torch's pass over an element
_VIEWS: tuple[Any, ...] = Tensor.view, Tensor.view_as, torch.view_as_complex
_STRIDED: tuple[Any, ...] = Tensor.stride, Tensor.as_strided, torch.as_strided


def _layer_norm(
    scope: Scope,
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Any = None,
    bias: Any = None,
    eps: float = 1e-5,
) -> Tensor | str:
    scope.settle(x := input, weight, bias)
    reason = ""
    if not gate.allows(x, cpu=True):
        reason = "gradients are on" if torch.is_grad_enabled() else "its input is not a plain float tensor"
    elif runs.is_small(_PASS * x.numel()):
        reason = "it is too small to gain"
    elif not all(runs.is_like(y, x) and y.shape == x.shape[-1:] == normalized_shape for y in (weight, bias)):
        reason = "it lacks a weight or a bias, or covers several axes"
    note(weight, "layer norm", reason)
    return (
        reason or fused.add_norm(x.reshape(-1, x.shape[-1]), None, weight, bias, eps).view(x.shape).detach()
    )


def _max_pool(
    scope: Scope,
    input: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Tensor | str:
    scope.settle(x := input)
    size, step = runs.square(kernel_size), runs.square(stride or kernel_size)
    usual = size and step and runs.square(padding) == size // 2 and runs.square(dilation) == 1
    if not usual or ceil_mode or return_indices or not gate.allows(x, cpu=True):
        return "our kernel lacks its settings"
    if x.ndim != 4 or x.stride(1) != 1 or runs.is_small(_PASS * x.numel()):
        return "it would not gain"
    note(None, "max pool")
    return fusion.max_pool(x.movedim(1, 3), size, step).movedim(3, 1).detach()  # type: ignore[arg-type]


def _attend(scope: Scope, *args: Any, **named: Any) -> Any:
    scope.settle(*args, *named.values())
    trains = torch.is_grad_enabled() and runs.is_checkpointing()
    result = runs.CHECKPOINTED if trains else try_attention(*args, **named)
    note(None, "attention", result if isinstance(result, str) else "")
    if not isinstance(result, str):
        runs.credit(
            scope,
            "attention",
            2 * result.numel() * (args[1] if len(args) > 1 else named["key"]).shape[-2],
            result,
        )
    return result


def _view(function: Any, scope: Scope, input: Tensor, *args: Any, **named: Any) -> Tensor | str:
    """The host counts on a contiguous map, where ours may have its channels last."""
    if not scope.relaid:
        return "no layout has changed"
    scope.settle(x := input, *args, *named.values())
    try:
        return function(x, *args, **named)
    except RuntimeError:
        scope.settle_all()
        x.data = x.contiguous()  # so that the view still shares its memory
        return function(x, *args, **named)


def _by_strides(scope: Scope, input: Tensor, *_: Any, **__: Any) -> str:
    """A host that reads or assumes a map's strides gets its own."""
    scope.settle(x := input)
    if scope.relaid and is_channels_last(x) and x.is_contiguous(memory_format=torch.channels_last):
        scope.settle_all()
        x.data = x.contiguous()
    return "it needs no kernel"


RULES: dict[Any, Rule] = runs.RULES | {
    F.layer_norm: _layer_norm,
    F.max_pool2d: _max_pool,
    F.scaled_dot_product_attention: _attend,
    **{view: partial(_view, view) for view in _VIEWS},
    **dict.fromkeys(_STRIDED, _by_strides),
}
