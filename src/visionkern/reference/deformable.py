from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from . import precision

__all__ = ["deformable_attention"]

MAX_SIDE = 1 << 20


def deformable_attention(
    value: Tensor,
    spatial_shapes: Tensor | Sequence[Sequence[int]],
    sampling_locations: Tensor,
    attention_weights: Tensor,
) -> Tensor:
    shapes = torch.as_tensor(spatial_shapes, device=value.device)
    return sampled(value, shapes, sampling_locations.flatten(3), attention_weights.flatten(3)).flatten(2)


def sampled(value: Tensor, spatial_shapes: Tensor, locations: Tensor, weights: Tensor) -> Tensor:
    """With each head's samples along one axis. Shapes that do not fit the keys give NaN.

    It gathers, since `grid_sample` would need the shapes on the host and has no second derivative.
    """
    samples = _Samples(value, spatial_shapes, locations)
    parts = [
        ((precision.widen(weights) * across * down)[..., None] * samples.rows(keys, inside)).sum(3)
        for keys, inside, across, down in samples.corners()
    ]
    return (parts[0] + parts[1] + parts[2] + parts[3]).where(samples.fit, torch.nan).to(value.dtype)


def sampled_backward(
    grad: Tensor, value: Tensor, spatial_shapes: Tensor, locations: Tensor, weights: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of the values, the locations and the weights."""
    samples, grad, factors = (
        _Samples(value, spatial_shapes, locations),
        *map(precision.widen, (grad, weights)),
    )
    dvalue, dweights, slopes = torch.zeros_like(samples.table), [], []
    for corner, (keys, inside, across, down) in enumerate(samples.corners()):
        terms = (factors * across * down)[..., None] * grad[:, :, :, None]
        dvalue.index_add_(0, keys.flatten(), terms.where(inside, 0).flatten(0, 3).to(dvalue.dtype))
        dots = (samples.rows(keys, inside) * grad[:, :, :, None]).sum(4)
        dweights.append(dots * across * down)
        signed = down if corner % 2 else -down, across if corner // 2 else -across
        slopes.append(torch.stack(signed, 4) * (dots * factors)[..., None] * samples.sides)
    found = dvalue.view(value.shape), torch.stack(slopes).sum(0).flatten(3), torch.stack(dweights).sum(0)
    dvalue, dlocations, dfactors = (x.where(samples.fit, torch.nan) for x in found)
    return dvalue.to(value.dtype), dlocations.to(locations.dtype), dfactors.to(weights.dtype)


class _Samples:
    """Bilinear samples, [batch, queries, heads, samples], between pixel centres and with zeros outside."""

    def __init__(self, value: Tensor, spatial_shapes: Tensor, locations: Tensor) -> None:
        (batch, self._keys, self._heads, _), shapes = value.shape, spatial_shapes.long()
        areas = shapes[:, 0] * shapes[:, 1]
        self.fit = ((shapes >= 1) & (shapes <= MAX_SIDE)).all() & (areas.sum() == self._keys)
        self.table = precision.widen(value).flatten(0, 2)
        points = locations.shape[3] // (2 * shapes.shape[0])
        levels = torch.stack([shapes[:, 1], shapes[:, 0], areas.cumsum(0) - areas], 1).where(self.fit, 0)
        levels = levels[:, None].expand(-1, points, -1).flatten(0, 1)
        self.sides, self._starts = levels[:, :2], levels[:, 2]  # width and height
        places = precision.widen(locations).unflatten(3, (levels.shape[0], 2)) * self.sides - 0.5
        # Whatever lies far outside, or is NaN, is moved to just outside.
        places = places.clamp(min=-2).minimum(self.sides.to(places.dtype) + 1)
        pixels = places.detach().nan_to_num(-2).floor()
        self._pixels, self._fractions = pixels.long(), places - pixels
        images, heads = (torch.arange(n, device=value.device) for n in (batch, self._heads))
        self._first_rows = images[:, None, None, None] * self._keys * self._heads + heads[:, None]

    def corners(self) -> Iterator[tuple[Tensor, Tensor, Tensor, Tensor]]:
        """Of each: its row of the table, whether it is inside, and its weights along x and y."""
        (left, top), (right, down) = self._pixels.unbind(4), self._fractions.unbind(4)
        width, height = self.sides.unbind(1)
        for y, share_y in (top, 1 - down), (top + 1, down):
            for x, share_x in (left, 1 - right), (left + 1, right):
                inside = (x >= 0) & (x < width) & (y >= 0) & (y < height)
                keys = (self._starts + y * width + x).where(inside, 0)
                yield self._first_rows + keys * self._heads, inside[..., None], share_x, share_y

    def rows(self, keys: Tensor, inside: Tensor) -> Tensor:
        return self.table[keys].where(inside, 0)
