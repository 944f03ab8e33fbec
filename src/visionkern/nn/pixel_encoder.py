"""The upsampler's encoders: a first layer and residual 1x1 convolutions, on [height, width, channels].

Fused, each convolution is one pass over a map. It applies the group norm and SiLU on the way in, and gathers
the next norm's moments on the way out.
"""

from typing import Any

import torch
from torch import Tensor, nn

from ..ops.memory import empty
from ..ops.upsampler import pixel_linear, pixel_pool
from ..reference import upsampler as reference
from ..reference.precision import widen
from ..reference.upsampler import CHANNELS, GROUPS
from ..runtime import gate
from ..runtime.gate import Kind
from . import kinds

Layer = tuple[Any, Any]  # a group norm, and the 1x1 convolution after its SiLU


def conv(inputs: int, taps: int, reflect: bool = False) -> nn.Conv2d:
    return nn.Conv2d(
        inputs, CHANNELS, taps, padding=taps // 2, padding_mode="reflect" if reflect else "zeros", bias=False
    )


def encoder(first: nn.Module) -> nn.Sequential:
    return nn.Sequential(first, Residual(), Residual())


def planes(x: Tensor) -> Tensor:
    return x[None].movedim(3, 1)


def as_map(planes: Tensor) -> Tensor:
    return planes[0].movedim(0, 2)


class Residual(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.block = nn.Sequential()
        for _ in range(2):
            self.block.extend([nn.GroupNorm(GROUPS, CHANNELS), nn.SiLU(), conv(CHANNELS, 1)])

    def forward(self, x: Tensor) -> Tensor:
        return x + self.block(x)


class Rope(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.freqs = nn.Parameter(torch.randn(2, CHANNELS))

    def turns(self, side: int) -> Tensor:
        freqs = widen(self.freqs)
        angles = torch.linspace(0, 1, side, dtype=freqs.dtype, device=freqs.device)[:, None, None] * freqs
        return torch.stack([angles.cos(), angles.sin()], 2)

    def forward(self, x: Tensor) -> Tensor:
        return planes(reference.rotate(as_map(x), self.turns(x.shape[2])))


def _is_pointwise(layer: Any, inputs: int = CHANNELS) -> bool:
    return (
        gate.matches(layer, kinds.POINTWISE)
        and layer.bias is None
        and layer.weight.shape[:2] == (CHANNELS, inputs)
    )


def _is_as_built(residual: Any) -> bool:
    block = residual.block
    return (
        gate.matches(block, kinds.SEQUENTIAL)
        and len(block) == 6
        and all(gate.matches(block[i], _NORM) and gate.matches(block[i + 1], kinds.SILU) for i in (0, 3))
        and all(_is_pointwise(block[i]) for i in (2, 5))
    )


_NORM, _ROPE, _RESIDUAL = (
    kinds.group_norm(GROUPS),
    Kind(Rope, any_dtype=True),
    Kind(Residual, check=_is_as_built),
)
_ENCODER = Kind(
    nn.Sequential,
    check=lambda x: (
        len(x) == 3 and gate.is_plain(x[0]) and all(gate.matches(x[i], _RESIDUAL) for i in (1, 2))
    ),
)


def encode_colours(module: Any, rope: Any, image: Tensor, dtype: torch.dtype, spares: list[Tensor]) -> Tensor:
    """`rope(module(image))`, of float32 colours. `spares` are maps of that size that may be overwritten."""
    if not (gate.allows(image, (module, _ENCODER), (rope, _ROPE)) and _is_pointwise(module[0], 3)):
        return as_map(rope(module(planes(image.to(dtype)))))
    encoded, spare = (_new_map(image, dtype, spares) for _ in range(2))
    # The first layer's output is never stored: both passes that need it make it again from the colours.
    stem, layers = module[0].weight.flatten(1).T.float().contiguous(), _layers(module)
    moments = _apply(layers[0], encoded, image, _stem_moments(image, stem), stem=stem)
    moments = _apply(layers[1], encoded, encoded, moments, residual=image, stem=stem)
    moments = _apply(layers[2], spare, encoded, moments)
    _apply(layers[3], encoded, spare, moments, residual=encoded, turns=rope.turns(len(image)))
    spares.append(spare)
    return encoded


def encode(
    module: Any,
    x: Tensor,
    factor: int = 1,
    crop: tuple[int, int] | None = None,
    spares: list[Tensor] | None = None,
) -> Tensor:
    """`module(x)`, averaged over squares of `factor` pixels, and cut to the width and height of `crop`."""
    columns, rows = crop or (x.shape[1] // factor, len(x) // factor)
    if not gate.allows(x, (module, _ENCODER)):
        return reference.pool(as_map(module(planes(x))), factor)[:rows, :columns]
    spares = [] if spares is None else spares
    if _is_pointwise(module[0]):
        moments = _multiply(module[0], trunk := _new_map(x, x.dtype, spares), x)
    else:
        trunk = as_map(module[0](planes(x))).clone(memory_format=torch.contiguous_format)
        moments = reference.group_moments(trunk)
    spare, (first, second, third, (norm, last)) = _new_map(trunk, x.dtype, spares), _layers(module)
    moments = _apply(first, spare, trunk, moments)
    moments = _apply(second, trunk, spare, moments, residual=trunk)
    moments = _apply(third, spare, trunk, moments)
    # No norm follows, so only the wanted pixels matter, and the last convolution commutes with the mean.
    hidden, out = (whole[: rows * factor, : columns * factor] for whole in (spare, trunk))
    if factor == 1:
        _apply((norm, last), out, hidden, moments, residual=out)
    else:
        hidden, out = pixel_pool(hidden, moments, norm.weight, norm.bias, norm.eps, out, factor)
        _multiply(last, out, hidden, residual=out)
        spares.append(trunk)
    spares.append(spare)
    return out


def _new_map(like: Tensor, dtype: torch.dtype, spares: list[Tensor]) -> Tensor:
    return spares.pop() if spares else empty((*like.shape[:2], CHANNELS), dtype, like.device)


def _stem_moments(image: Tensor, stem: Tensor) -> Tensor:
    """Those of `image @ stem`, from the mean and the covariance of the colours."""
    colours, weights = image.flatten(0, 1).double(), stem.double()
    mean = colours.mean(0)
    colours -= mean
    means = (mean @ weights).view(GROUPS, -1)
    variances = (colours.T @ colours / len(colours) @ weights * weights).sum(0).view(GROUPS, -1)
    return torch.stack([means.mean(1), variances.mean(1) + means.var(1, correction=0)]).float()


def _layers(module: Any) -> list[Layer]:
    return [(module[i].block[j], module[i].block[j + 2]) for i in (1, 2) for j in (0, 3)]


def _apply(
    layer: Layer,
    into: Tensor,
    x: Tensor,
    moments: Tensor,
    *,
    residual: Tensor | None = None,
    stem: Tensor | None = None,
    turns: Tensor | None = None,
) -> Tensor:
    norm, pointwise = layer
    weight = pointwise.weight.flatten(1)
    return pixel_linear(into, x, weight, moments, norm.weight, norm.bias, norm.eps, residual, stem, turns)


def _multiply(pointwise: Any, into: Tensor, x: Tensor, residual: Tensor | None = None) -> Tensor:
    return pixel_linear(into, x, pointwise.weight.flatten(1), None, None, None, 0.0, residual, None, None)
