from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..reference import deformable as reference
from .backend import on_gpu
from .checks import FLOATS, INDICES, autocast, expect, expect_head_size
from .registry import define, recomputed

MAX_LEVELS, MAX_POINTS, MAX_KEYS = 64, 1024, 2**31 - 1

Shapes = Tensor | Sequence[Sequence[int]]


def deformable_attention(
    value: Tensor, spatial_shapes: Shapes, sampling_locations: Tensor, attention_weights: Tensor
) -> Tensor:
    """Deformable DETR's multi-scale deformable attention: a weighted sum of bilinear samples of each level.

    It samples as `grid_sample` does with zero padding and `align_corners=False`. An infinite location is
    outside, and a NaN gives NaN. `value` follows autocast. It accumulates in float32, never synchronises with
    a GPU, and has first and second derivatives.

    Args:
        value: `[batch, keys, heads, dim]` in float32, bfloat16 or float16. `dim` is 1 to 256. The keys are
            the levels' pixels, level by level and row by row.
        spatial_shapes: each level's height and width, as an integer tensor `[levels, 2]` or a list of pairs.
            There are 1 to 64 levels, with sides of 1 to 2²⁰. If they do not fit the keys, a tensor that is on
            a GPU gives NaN, and any other raises ValueError.
        sampling_locations: `[batch, queries, heads, levels, points, 2]` in any of the three dtypes, as x and
            y. 0 and 1 are a level's outer edges. There are 1 to 1024 points.
        attention_weights: `[batch, queries, heads, levels, points]` in any of the three dtypes.

    Returns:
        `[batch, queries, heads * dim]` in the dtype of value.
    """
    (value,) = autocast(value)
    expect("value", value, ("batch", "keys", "heads", "dim"), FLOATS)
    shapes = shapes_beside(value, spatial_shapes)
    axes = value.shape[0], "queries", value.shape[2], shapes.shape[0], "points", 2
    expect("sampling_locations", sampling_locations, axes, FLOATS)
    expect("attention_weights", attention_weights, sampling_locations.shape[:5], FLOATS)
    return _op(value, shapes, sampling_locations.flatten(3), attention_weights.flatten(3)).flatten(2)


def shapes_beside(value: Tensor, spatial_shapes: Shapes) -> Tensor:
    """As a tensor on the device of `value` [batch, keys, ...]. Those that the host holds are checked here."""
    if isinstance(spatial_shapes, Tensor):
        expect("spatial_shapes", spatial_shapes, ("levels", 2), INDICES)
        if value.is_cpu or not spatial_shapes.is_cpu:
            return spatial_shapes
        spatial_shapes = spatial_shapes.tolist()
    if not all(isinstance(pair, Sequence) and len(pair) == 2 for pair in spatial_shapes):
        raise ValueError(f"spatial_shapes must be pairs of a height and a width, not {spatial_shapes}")
    sides = [side for pair in spatial_shapes for side in pair]
    if not sides or not all(1 <= side <= reference.MAX_SIDE for side in sides):
        raise ValueError(
            f"spatial_shapes needs levels with sides of 1 to {reference.MAX_SIDE}, not {spatial_shapes}"
        )
    if (keys := sum(height * width for height, width in spatial_shapes)) != value.shape[1]:
        raise ValueError(f"spatial_shapes hold {keys} keys, but value has {value.shape[1]}")
    if not on_gpu(value.device):
        return torch.tensor(sides, device=value.device).view(-1, 2)
    # A copy would wait for the GPU, and a CUDA graph could not hold it.
    return torch.stack([torch.full((), side, device=value.device) for side in sides]).view(-1, 2)


def _outputs(value: Tensor, spatial_shapes: Tensor, locations: Tensor, weights: Tensor) -> tuple[Tensor]:
    expect("value", value, ("batch", "keys", "heads", "dim"), FLOATS)
    expect_head_size("value", value)
    expect("spatial_shapes", spatial_shapes, ("levels", 2), INDICES)
    (batch, keys, heads, dim), levels = value.shape, spatial_shapes.shape[0]
    expect("weights", weights, (batch, "queries", heads, "samples"), FLOATS)
    _, queries, _, samples = weights.shape
    expect("locations", locations, (batch, queries, heads, 2 * samples), FLOATS)
    if not 1 <= levels <= MAX_LEVELS:
        raise ValueError(f"there must be 1 to {MAX_LEVELS} levels, not {levels}")
    if samples % levels or not 1 <= samples // levels <= MAX_POINTS:
        raise ValueError(f"each level must have 1 to {MAX_POINTS} points, not {samples / levels:g}")
    if not 1 <= keys <= MAX_KEYS:
        raise ValueError(f"value must have 1 to {MAX_KEYS} keys, not {keys}")
    return (value.new_empty((batch, queries, heads, dim)),)


def _backward_outputs(
    grad: Tensor, value: Tensor, spatial_shapes: Tensor, locations: Tensor, weights: Tensor
) -> tuple[Tensor, ...]:
    _outputs(value, spatial_shapes, locations, weights)
    expect("grad", grad, (*weights.shape[:3], value.shape[3]), (value.dtype,))
    return tuple(x.new_empty(x.shape) for x in (value, locations, weights))


def _gradient(grads: Sequence[Tensor], args: dict[str, Any]) -> dict[str, Tensor | None]:
    if torch.is_grad_enabled():  # a second derivative is wanted
        return recomputed(reference.sampled)(grads, args)
    return dict(zip(("value", "locations", "weights"), _backward(*grads, **args), strict=True))


_op = define(
    "deformable_attention(Tensor value, Tensor spatial_shapes, Tensor locations, Tensor weights) -> Tensor",
    _outputs,
    reference.sampled,
    _gradient,
)
_backward = define(
    "deformable_attention_backward(Tensor grad, Tensor value, Tensor spatial_shapes, Tensor locations, "
    "Tensor weights) -> (Tensor, Tensor, Tensor)",
    _backward_outputs,
    reference.sampled_backward,
)
