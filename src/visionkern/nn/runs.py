"""Finds runs of torch's functions that one GEMM or convolution can do: the rules of a `Scope`.

A run is a linear layer or a convolution, and then any of these in order: scales and shifts by channel, such
as a batch norm; a residual; an activation; a shortcut.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from ..ops import fused, gemm, trained_linear
from ..ops.checks import as_float32
from ..ops.memory import empty
from ..runtime import gate
from ..runtime.scope import Rule, Scope, note
from . import norms

# Multiply-adds, below which a call of ours costs more Python than it saves.
_LEAST_WORK = 4_000_000
_ENDED = "it does not continue a run"
CHECKPOINTED = "a checkpoint must compute it again in the same way"
# Weights of the layers whose output was wanted both alone and in a run, which computes it twice.
_shared: Any = WeakIdKeyDictionary()


@dataclass(frozen=True, slots=True)
class Run:
    x: Tensor
    weight: Tensor
    shape: tuple[int, ...]  # of the result, as torch has it
    geometry: tuple[int, int] | None  # a convolution's stride and padding
    bias: Tensor | None
    scale: Tensor | None = None
    residual: Tensor | None = None
    activation: str = "none"
    shortcut: Tensor | None = None
    computed: list[None] = field(default_factory=list)  # one list for all the stages of a run

    def reads(self) -> Iterable[Tensor | None]:
        return self.x, self.weight, self.bias, self.scale, self.residual, self.shortcut

    def is_affine(self) -> bool:
        return self.residual is None and self.activation == "none"

    def compute(self) -> Tensor:
        if self.computed:
            _shared[self.weight] = True
        self.computed.append(None)
        parts = {"scale or norm": self.scale, "residual": self.residual, "shortcut": self.shortcut}
        joined = [name for name, x in parts.items() if x is not None] + [self.activation]
        kind = "convolution" if self.geometry else "linear"
        note(self.weight, " + ".join(name for name in (kind, *joined) if name != "none"))
        x, weight, residual, shortcut = map(self._as_map, (self.x, self.weight, self.residual, self.shortcut))
        if self.geometry:
            batch, channels, height, width = self.shape
            out = empty((batch, height, width, channels), x.dtype, x.device).movedim(3, 1)
        else:
            out, weight = empty(self.shape, x.dtype, x.device), self.weight[:, None, None]
        settings = *(self.geometry or (1, 0)), self.activation
        gemm.conv(x, weight, self.scale, self.bias, *settings, residual, shortcut, self._as_map(out))
        return out.detach()

    def _as_map(self, x: Any) -> Any:
        if x is None:
            return None
        return x.movedim(1, 3) if self.geometry else x.reshape(1, 1, -1, x.shape[-1])


def _refusal(x: Any, weight: Any, bias: Any, *, differentiable: bool = False) -> str:
    if not gate.allows(x, differentiable=differentiable, cpu=True):
        return "gradients are on" if torch.is_grad_enabled() else "its input is not a plain float tensor"
    for each in weight, bias:
        if each is not None and not (gate.is_plain_tensor(each) and each.dtype == x.dtype and each.is_cpu):
            return "its weights are not plain tensors of the input's dtype"
    fits = weight.ndim > 1 and weight.numel() and (bias is None or bias.shape == weight.shape[:1])
    return "" if fits else "its weights have an unusual shape"


def _start(scope: Scope, run: Run) -> Tensor:
    waits = scope.may_defer() and not (_shared and run.weight in _shared)
    return scope.defer(run, run.x) if waits else run.compute()


def _left(weight: Tensor, work: str, reason: str) -> str:
    note(weight, work, reason)
    return reason


def _linear(scope: Scope, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor | str:
    scope.settle(x := input, weight, bias)
    trains = torch.is_grad_enabled()
    if reason := _refusal(x, weight, bias, differentiable=trains):
        return _left(weight, "linear", reason)
    if weight.ndim != 2 or x.shape[-1:] != weight.shape[1:]:
        return _left(weight, "linear", "its weights have an unusual shape")
    if x.numel() * len(weight) < _LEAST_WORK:
        return _left(weight, "linear", "it is too small to gain")
    if trains and not trained_linear.suits(x, weight):
        return _left(weight, "linear", "torch trains it as fast at this size and precision")
    if trains and is_checkpointing():
        return _left(weight, "linear", CHECKPOINTED)
    if trains or x.numel() <= fused.FEW_ROWS * x.shape[-1]:
        note(weight, "linear")
        return (trained_linear.linear if trains else gemm.linear)(x, weight, bias)
    return _start(scope, Run(x, weight, (*x.shape[:-1], len(weight)), None, bias))


def is_checkpointing() -> bool:
    """The backward pass may then run a part of the model outside any scope."""
    try:
        with torch.autograd.graph.disable_saved_tensors_hooks(""):
            return False
    except RuntimeError:
        return True


def _conv(
    scope: Scope,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Tensor | str:
    scope.settle(x := input, weight, bias)
    if reason := _refusal(x, weight, bias):
        return _left(weight, "convolution", reason)
    stride, padding = square(stride), square(padding)
    if groups != 1 or square(dilation) != 1 or not stride or padding is None:
        return _left(weight, "convolution", "it is grouped, dilated or not square")
    if not (x.ndim == weight.ndim == 4 and x.shape[1] == weight.shape[1]):
        return _left(weight, "convolution", "its input has an unusual shape")
    try:
        batch, height, width, outputs = fused.convolved_shape(
            x.movedim(1, 3), weight.movedim(1, 3), stride, padding
        )
    except ValueError:
        return _left(weight, "convolution", "its padding or its input has an unusual size")
    if batch * height * width * weight.numel() < _LEAST_WORK:
        return _left(weight, "convolution", "it is too small to gain")
    scope.relaid |= x.stride(1) != 1 or x.shape[1] == 1
    return _start(scope, Run(x, weight, (batch, outputs, height, width), (stride, padding), bias))


def square(setting: Any) -> int | None:
    """The one value of a setting for both axes."""
    values = setting if isinstance(setting, list | tuple) and 0 < len(setting) <= 2 else (setting,)
    return values[0] if all(type(x) is int and x == values[0] >= 0 for x in values) else None


def _batch_norm(
    scope: Scope,
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor | str:
    run, given = scope.work_of(input), (running_mean, running_var, weight, bias)
    if not (run and run.geometry and run.is_affine()) or training:
        return _ENDED
    scope.settle(*given)
    if not all(gate.allows(x, cpu=True) and x.shape == run.shape[1:2] for x in given):  # type: ignore[arg-type, union-attr]
        return _ENDED
    return scope.defer(_scaled(run, *norms.affine_of(*given, eps)), input)


def _scaled(run: Run, scale: Tensor, shift: Tensor | None = None) -> Run:
    if run.bias is not None:
        shift = run.bias * scale if shift is None else torch.addcmul(shift, run.bias, scale)
    return replace(run, scale=scale if run.scale is None else run.scale * scale, bias=shift)


def _combine(
    operation: str, in_place: bool, scope: Scope, x: Any = None, y: Any = None, *rest: Any, **named: Any
) -> Tensor | str:
    """An addition or a multiplication, of which either side may be the run."""
    if not in_place and scope.work_of(x) is None:
        x, y = y, x
    if rest or named or x is y or (run := scope.work_of(x)) is None or run.shortcut is not None:
        return _ENDED
    if type(y) is float and operation == "mul" and run.is_affine():
        factors = torch.full(run.weight.shape[:1], y, dtype=torch.float32)
        return scope.defer(_scaled(run, factors), x, x if in_place else None)
    scope.settle(y)
    if not (gate.allows(y, cpu=True) and y.dtype == x.dtype):
        return _ENDED
    vector = _by_channel(run, y) if run.is_affine() else None
    if vector is not None and operation == "mul":
        run = _scaled(run, vector)
    elif vector is not None:
        run = replace(run, bias=vector if run.bias is None else run.bias + vector)
    elif operation == "add" and y.shape == run.shape and _is_laid_alike(run, y):
        run = replace(run, residual=y) if run.is_affine() else replace(run, shortcut=y)
    else:
        return _ENDED
    return scope.defer(run, x, x if in_place else None)


def _by_channel(run: Run, y: Tensor) -> Tensor | None:
    """As a float32 vector, if it has one value for each channel."""
    trailing = (run.shape[1], 1, 1) if run.geometry else run.shape[-1:]
    fits = y.ndim <= len(run.shape) and y.shape[-len(trailing) :] == trailing and y.numel() == trailing[0]
    return as_float32(y.reshape(-1)) if fits else None


def _is_laid_alike(run: Run, y: Tensor) -> bool:
    """Or else torch's sum might take the other's layout."""
    return y.stride(1) == 1 if run.geometry else y.is_contiguous()


def _activate(
    activation: str,
    scope: Scope,
    input: Tensor,
    inplace: bool = False,
    approximate: str = "none",
    **named: Any,
) -> Tensor | str:
    run = scope.work_of(input)
    if run is None or run.activation != "none" or run.shortcut is not None or approximate != "none" or named:
        return _ENDED
    return scope.defer(replace(run, activation=activation), input, input if inplace else None)


def _dropout(
    scope: Scope, input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Tensor | str:
    return input if 0 <= p <= 1 and not training and scope.work_of(input) else _ENDED


RULES: dict[Any, Rule] = {
    F.linear: _linear,
    F.conv2d: _conv,
    F.batch_norm: _batch_norm,
    F.dropout: _dropout,
    F.gelu: partial(_activate, "gelu"),
    F.silu: partial(_activate, "silu"),
    **dict.fromkeys((F.relu, torch.relu, Tensor.relu), partial(_activate, "relu")),
    **dict.fromkeys((torch.relu_, Tensor.relu_), partial(_activate, "relu", inplace=True)),
    **{
        getattr(home, name): partial(_combine, name, False)
        for home in (torch, Tensor)
        for name in ("add", "mul")
    },
    **{getattr(Tensor, f"{name}_"): partial(_combine, name, True) for name in ("add", "mul")},
}
