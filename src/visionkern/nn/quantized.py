"""Layers for inference whose weights take fewer bytes."""

from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.overrides import handle_torch_function, has_torch_function
from torch.utils.weak import WeakIdKeyDictionary

from ..ops import fused, gemm, int8
from ..ops.checks import FLOATS, autocast
from ..ops.memory import empty
from ..reference.fused import activate
from ..reference.int8 import GROUP, load_of
from ..runtime import gate
from ..runtime.scope import bare, note
from . import kinds

QUANTIZE = "int8", "float16"

_PIECE = 1 << 16  # values that are rounded at once, inside the cache
_SETTLED = 16  # of a head's best logits
_MIXED, _LARGEST_HALF = (torch.float32, torch.float16), torch.finfo(torch.float16).max


class Quantized(nn.Module):
    """Made from a layer whose weight has no storage, its buffers have none either."""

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
        return self._infer(*autocast(x))

    def _infer(self, x: Tensor) -> Tensor:
        raise NotImplementedError

    def hollow(self) -> nn.Module:
        """The layer that it was made from, with no storage for the weight that is gone."""
        layer = self._original()
        if self.bias is not None:
            layer.bias = nn.Parameter(self.bias)
        return layer

    def _original(self) -> nn.Module:
        return nn.Linear(self.in_features, self.out_features, False, "meta")

    def _keep_levels(self, given: Tensor, measure: Callable[[Tensor], tuple[Tensor, Tensor]]) -> None:
        """`measure` gives some outputs' rows as they are to be rounded, and the step of each."""
        levels = empty(given.shape, torch.int8, given.device, lasting=True)
        scale = given.new_empty(len(given), dtype=torch.float32)
        rows = max(1, _PIECE // given[0].numel()) if given.is_cpu else len(given)
        pieces = () if given.is_meta else zip(*(x.split(rows) for x in (given, levels, scale)), strict=True)
        for source, target, step in pieces:
            source, step[:] = measure(source.flatten(1).float())
            target.flatten(1).copy_((source / step.clamp(min=1e-30)[:, None]).round_())
        self.register_buffer("levels", levels)
        self.register_buffer("scale", scale)
        self._dtype = given.dtype

    def _as_given(self, weight: Tensor, scale: Tensor) -> Tensor:
        return weight.to(self._dtype if scale.dtype == torch.float32 else scale.dtype)


class QuantizedLinear(Quantized):
    def _infer(self, x: Tensor) -> Tensor:
        if torch.compiler.is_compiling():
            return self.fused(x)
        note(self, self.work)
        return bare(self.fused, x)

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
        if weight.numel() and not weight.is_meta and max(map(abs, layer.weight.aminmax())) > _LARGEST_HALF:
            raise ValueError("a weight is too large for float16; load the model without quantize")

    @property
    def weight(self) -> Tensor:
        return self.stored.float()

    def fused(self, x: Tensor, activation: str = "none", residual: Tensor | None = None) -> Tensor:
        weight = self.stored if (x.dtype, self.stored.dtype) == _MIXED else self.stored.to(x.dtype)
        return gemm.linear(
            x, weight, None if self.bias is None else self.bias.to(x.dtype), activation, residual
        )


class Int8Linear(QuantizedLinear):
    """The weight's rows are rotated, as the input's will be."""

    work = "int8 linear"
    levels: Tensor
    scale: Tensor

    @torch.no_grad()
    def __init__(self, layer: nn.Linear) -> None:
        super().__init__(layer)
        self._keep_levels(layer.weight, lambda rows: (x := int8.rotate(rows), x.abs().amax(1) / 127))

    @property
    def weight(self) -> Tensor:
        """For a host that reads it. It is computed each time."""
        return self._as_given(
            int8.rotate(self.levels * self.scale.float()[:, None], inverse=True), self.scale
        )

    def fused(self, x: Tensor, activation: str = "none", residual: Tensor | None = None) -> Tensor:
        bias = None if self.bias is None else self.bias.to(x.dtype)
        added = None if residual is None else residual.reshape(-1, self.out_features).to(x.dtype)
        y = int8.linear(x.reshape(-1, x.shape[-1]), self.levels, self.scale.float(), bias, added, activation)
        return y.view(*x.shape[:-1], self.out_features)


class Int8Conv(Quantized):
    """Its levels are [outputs, height, width, inputs]."""

    work = "int8 convolution"
    levels: Tensor
    scale: Tensor

    @torch.no_grad()
    def __init__(self, layer: nn.Conv2d) -> None:
        super().__init__(layer)
        self.kernel_size, self.stride, self.padding = layer.weight.shape[2:], layer.stride, layer.padding
        # Rounding may add a half to each of the eight weights of a load.
        self._keep_levels(layer.weight.movedim(1, 3), lambda rows: (rows, load_of(rows) / 124))

    @property
    def weight(self) -> Tensor:
        """For a host that reads it. It is computed each time."""
        return self._as_given((self.levels * self.scale[:, None, None, None]).movedim(3, 1), self.scale)

    def _infer(self, x: Tensor) -> Tensor:
        return int8_conv2d(
            x, self.levels, self.scale.float(), self.bias, self.stride[0], int(self.padding[0])
        )

    def _original(self) -> nn.Module:
        geometry: Any = {name: getattr(self, name) for name in ("kernel_size", "stride", "padding")}
        return nn.Conv2d(self.in_features, self.out_features, bias=False, device="meta", **geometry)


def int8_conv2d(x: Tensor, levels: Tensor, scale: Tensor, bias: Tensor | None, *geometry: int) -> Tensor:
    """With torch's axes and layout. It is a function of its own, so that a scope can start a run with it."""
    if has_torch_function((x,)):
        return handle_torch_function(int8_conv2d, (x,), x, levels, scale, bias, *geometry)
    stride, padding = geometry
    pixels = x.reshape(-1, *x.shape[-3:]).movedim(1, 3).contiguous()
    y = gemm.conv(pixels, levels, scale, bias, stride, padding).movedim(3, 1)
    y = y.contiguous() if x.is_contiguous() else y
    return y[0] if x.ndim == 3 else y


class Int8Head(QuantizedLinear):
    """For a weight that an embedding keeps anyway. Int8 screens the outputs, and the best are then exact."""

    work = "int8 linear, whose best outputs are exact"

    def __init__(self, layer: nn.Linear) -> None:
        super().__init__(layer)
        self.screen, self.weight = Int8Linear(layer), layer.weight

    def _original(self) -> nn.Module:
        layer = super()._original()
        layer.weight = self.weight
        return layer

    def fused(self, x: Tensor, activation: str = "none", residual: Tensor | None = None) -> Tensor:
        y = self.screen.fused(rows := x.reshape(-1, self.in_features))
        best = fused.top_tokens(y, y.new_empty((len(y), 0), dtype=torch.int64), _SETTLED)[1].clamp(min=0)
        exact = (nn.functional.embedding(best, self.weight.detach()).float() * rows[:, None]).sum(2)
        y.scatter_(1, best, (exact if self.bias is None else exact + self.bias[best]).to(y.dtype))
        y = activate(y.view(*x.shape[:-1], self.out_features), activation)
        return y if residual is None else y + residual


def quantize(root: nn.Module, kind: str, wanted: Callable[[str, Any], bool] = lambda *_: True) -> None:
    """Replaces plain linear layers, and in int8 convolutions too, where `wanted(name, layer)`."""
    tables = {id(x.weight) for x in root.modules() if isinstance(x, nn.Embedding)}
    replaced: Any = WeakIdKeyDictionary()  # a layer may be in several places, and is freed with its last

    def replacement(name: str, layer: Any) -> nn.Module:
        linear, conv = (gate.matches(layer, x) for x in (kinds.LINEAR, kinds.CONV))
        if not ((linear or conv) and wanted(name, layer) and layer.weight.dtype in FLOATS):
            return layer
        if kind == "float16":
            return Float16Linear(layer) if linear else layer
        if conv:
            return Int8Conv(layer) if layer.weight.numel() and layer.weight.shape[1] % GROUP == 0 else layer
        if not (layer.weight.numel() and layer.weight.shape[1] <= int8.MOST_INPUTS):
            return layer
        return (Int8Head if id(layer.weight) in tables else Int8Linear)(layer)

    for path, parent in [(path, x) for path, x in root.named_modules() if x._modules]:
        for name, child in parent._modules.items():
            if child is not None and not child._modules:
                if (
                    child not in replaced
                    and (new := replacement(f"{path}.{name}".lstrip("."), child)) is not child
                ):
                    replaced[child] = new
                parent._modules[name] = replaced.get(child, child)


@torch.no_grad()
def fits_float16(layer: nn.Module) -> bool:
    """Whether it would keep every value."""
    pieces = layer.weight.flatten().split(4 * _PIECE) if type(layer) is nn.Linear else ()
    return all(torch.equal(x, x.half().to(x.dtype)) for x in pieces)
