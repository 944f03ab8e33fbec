import math

import torch
from torch import Tensor, nn

from .. import ops
from ..ops.checks import expect
from ..ops.deformable import Shapes, shapes_beside
from ..reference.precision import widen
from . import fusion


class DeformableAttention(nn.Module):
    """Deformable DETR's `MSDeformAttn`, with its constructor, call, parameters and initial values.

    Args:
        d_model: the width of the queries and of the feature maps.
        n_levels: the number of feature maps.
        n_heads: divides `d_model`.
        n_points: how many samples a head takes from each level.
    """

    def __init__(self, d_model: int = 256, n_levels: int = 4, n_heads: int = 8, n_points: int = 4) -> None:
        super().__init__()
        if min(n_levels, n_heads, n_points) < 1 or d_model % n_heads:
            raise ValueError(
                "n_levels, n_heads and n_points must be at least 1, and n_heads must divide d_model, "
                f"but they are {n_levels}, {n_heads}, {n_points} and {d_model}"
            )
        self.d_model, self.n_levels, self.n_heads, self.n_points = d_model, n_levels, n_heads, n_points
        self.sampling_offsets = nn.Linear(d_model, n_heads * n_levels * n_points * 2)
        self.attention_weights = nn.Linear(d_model, n_heads * n_levels * n_points)
        self.value_proj, self.output_proj = nn.Linear(d_model, d_model), nn.Linear(d_model, d_model)
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Each head looks in its own direction, with equal weights, at points that are a pixel apart."""
        angles = torch.arange(self.n_heads) * (2 * math.pi / self.n_heads)
        rays = torch.stack([angles.cos(), angles.sin()], 1)
        steps = (rays / rays.abs().amax(1, keepdim=True))[:, None] * torch.arange(1, self.n_points + 1)[
            :, None
        ]
        self.sampling_offsets.bias.copy_(steps.repeat(1, self.n_levels, 1).flatten())
        for x in self.sampling_offsets.weight, self.attention_weights.weight, self.attention_weights.bias:
            x.zero_()
        for layer in self.value_proj, self.output_proj:
            nn.init.xavier_uniform_(layer.weight)
            layer.bias.zero_()

    def forward(
        self,
        query: Tensor,
        reference_points: Tensor,
        input_flatten: Tensor,
        input_spatial_shapes: Shapes,
        input_level_start_index: Tensor | None = None,
        input_padding_mask: Tensor | None = None,
    ) -> Tensor:
        """Attends from each query to samples of the feature maps around its reference point.

        Args:
            query: `[batch, queries, d_model]`.
            reference_points: `[batch, queries, n_levels or 1, 2]` as x and y in 0..1; or with a last axis of
                4, boxes as centre, width and height.
            input_flatten: `[batch, keys, d_model]`, level by level and row by row.
            input_spatial_shapes: each level's height and width, as `deformable_attention` takes them.
            input_level_start_index: unused, since it follows from the shapes.
            input_padding_mask: bool `[batch, keys]`, True for padding.

        Returns:
            `[batch, queries, d_model]`.
        """
        self._check(query, reference_points, input_flatten, input_padding_mask)
        shapes = shapes_beside(input_flatten, input_spatial_shapes)
        if shapes.shape[0] != self.n_levels:
            raise ValueError(f"input_spatial_shapes must have {self.n_levels} levels, not {shapes.shape[0]}")
        value = fusion.linear(self.value_proj, input_flatten)
        if input_padding_mask is not None:
            value = value.masked_fill(input_padding_mask[..., None], 0)
        samples = self.n_heads, self.n_levels, self.n_points
        logits = fusion.linear(self.attention_weights, query).unflatten(2, (self.n_heads, -1))
        offsets = fusion.linear(self.sampling_offsets, query).unflatten(2, (*samples, 2))
        # In a half type, a location could miss its pixel.
        points = widen(reference_points)[:, :, None, :, None]
        if points.shape[5] == 2:
            units = shapes.flip(1)[:, None].to(points.dtype).reciprocal()
        else:
            units = points[..., 2:] * (0.5 / self.n_points)
        # Spread over the points, the operands have rows that are long enough to vectorise.
        centres, units = (
            x.expand(*x.shape[:-3], *samples[1:], 2).contiguous() for x in (points[..., :2], units)
        )
        locations, weights = (
            torch.addcmul(centres, offsets, units),
            logits.softmax(3).unflatten(3, samples[1:]),
        )
        out = ops.deformable_attention(value.unflatten(2, (self.n_heads, -1)), shapes, locations, weights)
        return fusion.linear(self.output_proj, out)

    def _check(self, query: Tensor, points: Tensor, maps: Tensor, mask: Tensor | None) -> None:
        for name, x, axis in ("query", query, "queries"), ("input_flatten", maps, "keys"):
            if x.ndim != 3 or x.shape[2] != self.d_model or x.shape[0] != query.shape[0]:
                raise ValueError(
                    f"{name} must have shape [batch, {axis}, {self.d_model}], not {list(x.shape)}"
                )
        if points.ndim != 4 or points.shape[2] not in (1, self.n_levels) or points.shape[3] not in (2, 4):
            raise ValueError(
                f"reference_points must have shape [batch, queries, {self.n_levels} or 1, 2 or 4], "
                f"not {list(points.shape)}"
            )
        expect("input_padding_mask", mask, maps.shape[:2], (torch.bool,))
