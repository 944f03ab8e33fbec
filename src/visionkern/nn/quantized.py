"""Linear layers for inference whose weights take fewer bytes."""

from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from ..ops import fused, gemm, int8
from ..ops.checks import FLOATS, autocast
from ..ops.memory import empty
from ..reference.fused import activate
from ..runtime import gate
from ..runtime.scope import bare, note
from . import kinds

QUANTIZE = "int8", "float16"

_PIECE = 1 << 16  # values that are rounded at once, inside the cache
_SETTLED = 16  # of a head's best logits


class QuantizedLinear(nn.Module):
    work: ClassVar[str]  # for a report
    bias: Tensor | None

    def __init__(self, layer: nn.Linear | nn.Conv2d) -> None:
        super().__init__()
        self.out_features, self.in_features = layer.weight.shape[:2]
        self.register_buffer("bias", None if layer.bias is None else layer.bias.detach())
        self.train(layer.training)

    def extra_repr(self) -> str:
        return f"{self.in_features}, {self.out_features}"

    def forward(self, x: Tensor) -> Tensor:
        if x.requires_grad and torch.is_grad_enabled():
            raise RuntimeError(
                "a quantised layer has no gradient; call it under torch.no_grad(), or train without quantize"
            )
        if torch.compiler.is_compiling():
            return self.fused(*autocast(x))
        note(self, self.work)
        return bare(self.fused, *autocast(x))

    def fused(self, x: Tensor, activation: str = "none", residual: Tensor | None = None) -> Tensor:
        """With either an activation or a residual."""
        raise NotImplementedError


class Float16Linear(QuantizedLinear):
    """It computes in x's dtype."""

    work = "float16 linear"
    stored: Tensor

    @torch.no_grad()
    def __init__(self, layer: nn.Linear) -> None:
        super().__init__(layer)
        weight = empty(layer.weight.shape, torch.float16, layer.weight.device, lasting=True)
        self.register_buffer("stored", weight.copy_(layer.weight))
        if weight.numel() and max(map(abs, torch.aminmax(layer.weight))) > torch.finfo(torch.float16).max:
            raise ValueError("a weight is too large for float16; load the model without quantize")

    @property
    def weight(self) -> Tensor:
        return self.stored.float()

    def fused(self, x: Tensor, activation: str = "none", residual: Tensor | None = None) -> Tensor:
        weight = self.stored if (x.dtype, self.stored.dtype) == _MIXED else self.stored.to(x.dtype)
        return gemm.linear(
            x, weight, None if self.bias is None else self.bias.to(x.dtype), activation, residual
        )


_MIXED = torch.float32, torch.float16


class Int8Linear(QuantizedLinear):
    """The weight's rows are rotated, as the input's will be, and each has 255 levels and a scale."""

    work = "int8 linear"
    levels: Tensor
    scale: Tensor

    @torch.no_grad()
    def __init__(self, layer: nn.Linear | nn.Conv2d) -> None:
        super().__init__(layer)
        given = layer.weight.flatten(1)
        levels = empty(given.shape, torch.int8, given.device, lasting=True)
        scale = given.new_empty(len(given), dtype=torch.float32)
        rows = max(1, _PIECE // given.shape[1]) if given.is_cpu else len(given)
        for source, target, step in zip(*(x.split(rows) for x in (given, levels, scale)), strict=True):
            source = int8.rotate(source.float())
            step.copy_(source.abs().amax(1) / 127)
            target.copy_((source / step.clamp(min=1e-30)[:, None]).round_())
        self.register_buffer("levels", levels)
        self.register_buffer("scale", scale)
        self._dtype = given.dtype

    @property
    def weight(self) -> Tensor:
        """For a host that reads it. It is computed each time."""
        dtype = self._dtype if self.scale.dtype == torch.float32 else self.scale.dtype
        return int8.rotate(self.levels * self.scale.float()[:, None], inverse=True).to(dtype)

    def fused(
        self,
        x: Tensor,
        activation: str = "none",
        residual: Tensor | None = None,
        affine: tuple[Tensor, Tensor] | None = None,
    ) -> Tensor:
        """`activation(layer(x) * affine[0] + affine[1] + residual)`, over the last axis."""
        rows, scale, bias = x.reshape(-1, x.shape[-1]), self.scale.float(), self.bias
        if affine is not None:
            scale, bias = scale * affine[0], affine[1] if bias is None else bias * affine[0] + affine[1]
        bias = None if bias is None else bias.to(x.dtype)
        added = None if residual is None else residual.reshape(-1, self.out_features).to(x.dtype)
        y = int8.linear(rows, self.levels, scale, bias, added, activation)
        return y.view(*x.shape[:-1], self.out_features)


class Int8Pointwise(Int8Linear):
    """A 1x1 convolution of [batch, channels, height, width]."""

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.movedim(1, 3)).movedim(3, 1)


class Int8Head(QuantizedLinear):
    """For a weight that an embedding keeps anyway. Int8 screens the outputs, and the best are then exact."""

    work = "int8 linear, whose best outputs are exact"

    def __init__(self, layer: nn.Linear) -> None:
        super().__init__(layer)
        self.screen, self.weight = Int8Linear(layer), layer.weight

    def fused(self, x: Tensor, activation: str = "none", residual: Tensor | None = None) -> Tensor:
        y = self.screen.fused(rows := x.reshape(-1, self.in_features))
        best = fused.top_tokens(y, y.new_empty((len(y), 0), dtype=torch.int64), _SETTLED)[1].clamp(min=0)
        exact = (nn.functional.embedding(best, self.weight.detach()).float() * rows[:, None]).sum(2)
        y.scatter_(1, best, (exact if self.bias is None else exact + self.bias[best]).to(y.dtype))
        y = activate(y.view(*x.shape[:-1], self.out_features), activation)
        return y if residual is None else y + residual


def quantize(root: nn.Module, kind: str, wanted: Callable[[nn.Module], bool] = lambda _: True) -> nn.Module:
    """Replaces the plain linear layers in a module, or the module itself; in int8, 1x1 convolutions too."""
    tables = {id(x.weight) for x in root.modules() if isinstance(x, nn.Embedding)}
    replaced: Any = WeakIdKeyDictionary()  # a layer may be in several places, and is freed with its last

    def replacement(layer: Any) -> nn.Module:
        linear, pointwise = (gate.matches(layer, x) for x in (kinds.LINEAR, kinds.POINTWISE))
        if (linear or pointwise) and wanted(layer) and layer.weight.dtype in FLOATS:
            if kind == "float16":
                return Float16Linear(layer) if linear else layer
            if layer.weight.shape[1] <= int8.MOST_INPUTS:
                return (
                    Int8Pointwise if pointwise else Int8Head if id(layer.weight) in tables else Int8Linear
                )(layer)
        return layer

    for parent in [x for x in root.modules() if x._modules]:
        for name, child in parent._modules.items():
            if child is not None and not child._modules:
                if child not in replaced and (new := replacement(child)) is not child:
                    replaced[child] = new
                parent._modules[name] = replaced.get(child, child)
    return replacement(root)


@torch.no_grad()
def fits_float16(root: nn.Module) -> bool:
    """Whether its linear layers would keep every value."""
    pieces = (
        x
        for layer in root.modules()
        if type(layer) is nn.Linear
        for x in layer.weight.flatten().split(4 * _PIECE)
    )
    return all(torch.equal(x, x.half().to(x.dtype)) for x in pieces)
