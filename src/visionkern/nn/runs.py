"""Finds runs of torch's functions that one GEMM or convolution can do: the rules of a `Scope`.

A run is a linear layer or a convolution, and then any of these in order: scales and shifts by channel, such
as a batch norm; a residual; an activation; a shortcut.
"""

from collections.abc import Iterable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from ..ops import backend, fused, gemm, int8, trained_linear
from ..ops.checks import as_float32
from ..ops.memory import empty
from ..runtime import gate
from ..runtime.scope import Rule, Scope, listener, note
from . import norms
from .quantized import int8_conv2d

# Multiply-adds for each thread, below which a call of ours costs more Python than it saves.
_LEAST_WORK = 2_000_000
# What a multiply-add gains over torch's, where float32 gains 1. Where the processor multiplies bfloat16,
# torch's GEMM is as fast as ours. It is slow in any half type that must be widened.
_BFLOAT16_GAINS, _WIDENED_GAIN = {"linear": 0.1, "convolution": 0.4, "attention": 3.0}, 4.0
_STREAMED_ROWS = 4  # fewer take as long, waiting for the weight
_ENDED = "it does not continue a run"
CHECKPOINTED = "a checkpoint must compute it again in the same way"
# Weights of the layers whose output was wanted both alone and in a run, which computes it twice.
# By storage, as torch cannot swap a tensor that has a weak reference.
_shared: Any = WeakIdKeyDictionary()


class Run(NamedTuple):
    x: Tensor
    weight: Tensor
    shape: tuple[int, ...]  # of the result, as torch has it
    geometry: tuple[int, int] | None  # a convolution's stride and padding
    computed: list[None]  # one list for all the stages of a run
    bias: Tensor | None
    scale: Tensor | None = None
    residual: Tensor | None = None
    activation: str = "none"
    shortcut: Tensor | None = None

    def reads(self) -> Iterable[Tensor | None]:
        return self.x, self.weight, self.bias, self.scale, self.residual, self.shortcut

    def is_affine(self) -> bool:
        return self.residual is None and self.activation == "none"

    def compute(self) -> Tensor:
        if self.computed:
            _shared[self.weight.untyped_storage()] = True
        self.computed.append(None)
        if listener.get():
            note(self.weight._base if self.weight.dtype == torch.int8 else self.weight, self._described())
        x, shape = self.x, self.shape
        if self.geometry:
            laid, weight = _as_map, _as_map(self.weight)
            rows = empty((shape[0], shape[2], shape[3], shape[1]), x.dtype, x.device)
            out = rows.permute(0, 3, 1, 2).detach()  # a view could not be changed under autograd
        else:
            laid, weight = _as_line, self.weight.view(shape[-1], 1, 1, -1)
            rows = laid(out := empty(shape, x.dtype, x.device))
        terms = self.scale, self.bias, laid(self.residual), laid(self.shortcut)
        fused.convolve_checked(rows, laid(x), weight, *terms, *(self.geometry or (1, 0)), self.activation)
        return out

    def _described(self) -> str:
        rounded = self.weight.dtype == torch.int8
        terms = {"scale or norm": None if rounded else self.scale, "residual": self.residual}
        stages = [name for name, x in terms.items() if x is not None]
        stages += [self.activation] * (self.activation != "none") + ["shortcut"] * (self.shortcut is not None)
        return " + ".join(("int8 " * rounded + ("convolution" if self.geometry else "linear"), *stages))


def _as_map(x: Any) -> Any:
    return None if x is None else x.permute(0, 2, 3, 1)


def _as_line(x: Any) -> Any:
    return None if x is None else x.reshape(1, 1, -1, x.shape[-1])


def is_like(y: Any, x: Tensor) -> bool:
    """Whether y may go to a kernel with x, which the gate has allowed."""
    return gate.is_plain_tensor(y) and y.dtype == x.dtype and y.is_cpu


def _refusal(x: Any, weight: Any, bias: Any, *, differentiable: bool = False) -> str:
    if not gate.allows(x, differentiable=differentiable, cpu=True):
        return "gradients are on" if torch.is_grad_enabled() else "its input is not a plain float tensor"
    if not (is_like(weight, x) and (bias is None or is_like(bias, x))):
        return "its weights are not plain tensors of the input's dtype"
    fits = weight.ndim > 1 and weight.numel() and (bias is None or bias.shape == weight.shape[:1])
    return "" if fits else "its weights have an unusual shape"


def is_small(work: int) -> bool:
    return work < _LEAST_WORK * torch.get_num_threads()


def credit(scope: Scope, kind: str, work: int, x: Tensor) -> None:
    native = x.dtype == torch.bfloat16 and backend.multiplies_bfloat16()
    scope.work += work * (
        _BFLOAT16_GAINS[kind] if native else 1 if x.dtype == torch.float32 else _WIDENED_GAIN
    )


def _start(scope: Scope, run: Run) -> Tensor:
    waits = scope.may_defer() and not (_shared and run.weight.untyped_storage() in _shared)
    return scope.defer(run, run.x) if waits else run.compute()


def _left(weight: Tensor, work: str, reason: str) -> str:
    note(weight, work, reason)
    return reason


def _linear(
    scope: Scope, input: Tensor, weight: Tensor, bias: Tensor | None = None, **named: Any
) -> Tensor | str:
    if named:
        return _left(weight, "linear", "it is given its output")
    scope.settle(x := input, weight, bias)
    trains = torch.is_grad_enabled()
    if reason := _refusal(x, weight, bias, differentiable=trains):
        return _left(weight, "linear", reason)
    if weight.ndim != 2 or x.shape[-1:] != weight.shape[1:]:
        return _left(weight, "linear", "its weights have an unusual shape")
    if is_small(work := max(x.numel(), _STREAMED_ROWS * x.shape[-1]) * weight.shape[0]):
        return _left(weight, "linear", "it is too small to gain")
    if trains and not trained_linear.suits(x, weight):
        return _left(weight, "linear", "torch trains it as fast at this size and precision")
    if trains and is_checkpointing():
        return _left(weight, "linear", CHECKPOINTED)
    credit(scope, "linear", work, x)
    if trains or x.numel() <= fused.FEW_ROWS * x.shape[-1]:
        note(weight, "linear")
        return (trained_linear.linear if trains else gemm.linear)(x, weight, bias)
    return _start(scope, Run(x, weight, (*x.shape[:-1], weight.shape[0]), None, [], bias))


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
    (batch, _, height, width), (outputs, _, down, across) = x.shape, weight.shape
    height, width = (height + 2 * padding - down) // stride + 1, (width + 2 * padding - across) // stride + 1
    if min(height, width) < 1 or padding >= min(down, across) or stride >= 2**16:
        return _left(weight, "convolution", "its padding or its input has an unusual size")
    if is_small(work := batch * height * width * weight.numel()):
        return _left(weight, "convolution", "it is too small to gain")
    credit(scope, "convolution", work, x)
    return _start_conv(scope, Run(x, weight, (batch, outputs, height, width), (stride, padding), [], bias))


def _start_conv(scope: Scope, run: Run) -> Tensor:
    scope.relaid |= run.x.stride(1) != 1 or run.x.shape[1] == 1
    return _start(scope, run)


def _int8_conv(
    scope: Scope, x: Tensor, levels: Tensor, scale: Tensor, bias: Tensor | None, stride: int, padding: int
) -> Tensor | str:
    scope.settle(x)
    fits = gate.allows(x, cpu=True) and levels.is_cpu and x.ndim == 4 and x.shape[1] == levels.shape[3]
    if not (fits and int8.can_round_inputs(x.device)):
        note(levels, "int8 convolution")
        return _ENDED
    batch, height, width, outputs = fused.convolved_shape(_as_map(x), levels, stride, padding)
    scope.work += batch * height * width * levels.numel()
    terms = as_float32(bias), scale
    return _start_conv(
        scope, Run(x, levels.movedim(3, 1), (batch, outputs, height, width), (stride, padding), [], *terms)
    )


def square(setting: Any) -> int | None:
    """The one value of a setting for both axes."""
    if isinstance(setting, (tuple, list)) and 0 < len(setting) <= 2 and setting[0] == setting[-1]:
        setting = setting[0]
    return setting if type(setting) is int and setting >= 0 else None


def _open_run(scope: Scope, x: Any) -> Run | None:
    """The run that x stands for, if more may join it."""
    run = scope.work_of(x)
    return None if run is None or run.shortcut is not None or torch.is_grad_enabled() else run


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
    run, given = _open_run(scope, input), (running_mean, running_var, weight, bias)
    if not (run and run.geometry and run.is_affine()) or training:
        return _ENDED
    scope.settle(*given)
    for x in given:
        if not (is_like(x, input) and x.shape == run.shape[1:2]):  # type: ignore[union-attr]
            return _ENDED
    return scope.defer(_scaled(run, *norms.affine_of(*given, eps)), input)


def _scaled(run: Run, scale: Tensor, shift: Tensor | None = None) -> Run:
    if run.bias is not None:
        shift = run.bias * scale if shift is None else torch.addcmul(shift, run.bias, scale)
    return run._replace(scale=scale if run.scale is None else run.scale * scale, bias=shift)


def _combine(
    operation: str, in_place: bool, scope: Scope, x: Any = None, y: Any = None, *rest: Any, **named: Any
) -> Tensor | str:
    """An addition or a multiplication, of which either side may be the run."""
    if not in_place and scope.work_of(x) is None:
        x, y = y, x
    if rest or named or x is y or (run := _open_run(scope, x)) is None:
        return _ENDED
    if type(y) is float and operation == "mul" and run.is_affine():
        factors = torch.full(run.weight.shape[:1], y, dtype=torch.float32, device=run.x.device)
        return scope.defer(_scaled(run, factors), x, x if in_place else None)
    scope.settle(y)
    if not is_like(y, x):
        return _ENDED
    vector = _by_channel(run, y) if run.is_affine() else None
    if vector is not None and operation == "mul":
        run = _scaled(run, vector)
    elif vector is not None:
        run = run._replace(bias=vector if run.bias is None else run.bias + vector)
    elif operation == "add" and y.shape == run.shape and _is_laid_alike(run, y):
        run = run._replace(residual=y) if run.is_affine() else run._replace(shortcut=y)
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
    run = _open_run(scope, input)
    if run is None or run.activation != "none" or approximate != "none" or named:
        return _ENDED
    return scope.defer(run._replace(activation=activation), input, input if inplace else None)


def _dropout(
    scope: Scope, input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Tensor | str:
    return input if 0 <= p <= 1 and not training and scope.work_of(input) else _ENDED


RULES: dict[Any, Rule] = {
    F.linear: _linear,
    F.conv2d: _conv,
    int8_conv2d: _int8_conv,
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
