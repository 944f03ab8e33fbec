"""Anchor boxes as positions. An anchor is its centre x, centre y, width and height, from 0 to 1."""

import math

import torch
from torch import Tensor, nn

_SHARPNESS = 2.5  # makes a first view about a tenth of the image wide
_LOWERED = 0.87  # by this share of its peak, a head's logit leaves the text a small part of a first view


def _frequencies(dim: int, device: torch.device) -> Tensor:
    return math.tau / 10000 ** (torch.arange(0, dim, 2, device=device) / dim)


def waves(values: Tensor, dim: int) -> Tensor:
    """From [..., n] to [..., n * dim], with sines and cosines in turn."""
    angles = values[..., None] * _frequencies(dim, values.device)
    return torch.stack([angles.sin(), angles.cos()], -1).flatten(-3)


def cell_centres(height: int, width: int, device: torch.device, cells: Tensor | None = None) -> Tensor:
    """[height * width, 2], as y and x. `cells` are the height and width of an image that the grid pads."""
    sides = zip((height, width), (height, width) if cells is None else cells, strict=True)
    axes = [(torch.arange(n, device=device) + 0.5) / extent for n, extent in sides]
    return torch.stack(torch.meshgrid(*axes, indexing="ij"), 2).flatten(0, 1)


def spread_anchors(count: int) -> Tensor:
    """Centres that cover the image evenly for any count, by steps of the plastic number's powers."""
    centres = (0.5 + torch.arange(count)[:, None] * torch.tensor([0.7548777, 0.5698403])) % 1
    return torch.cat([0.02 + 0.96 * centres, torch.full((count, 2), 0.15)], 1)


@torch.no_grad()
def look_around_anchors(queries: nn.Linear, keys: nn.Linear, heads: int, reach: float) -> None:
    """Starts two maps of waves(y, x) so that each head attends `reach` from its anchor, in its own direction.

    Random maps would spend most of a short run on finding that. A head's logit is a sum of cos(distance)
    less most of its peak, so the text keys, whose position is zero, lie between near and far image keys.
    """
    side, device = keys.in_features // 2, keys.weight.device
    count = (keys.out_features // heads // 2 - 1) // 2
    sines, frequencies = 2 * torch.arange(count, device=device), _frequencies(side, device)[:count]
    for layer in queries, keys:
        layer.weight.zero_()
    query, key = (layer.weight.view(heads, 2, -1, 2, side) for layer in (queries, keys))
    for head in range(heads):
        for axis, share in enumerate((math.sin(math.tau * head / heads), math.cos(math.tau * head / heads))):
            q, k, turn = query[head, axis, :, axis], key[head, axis, :, axis], frequencies * share * reach
            k[sines, sines] = k[sines + 1, sines + 1] = 1
            q[sines, sines] = q[sines + 1, sines + 1] = turn.cos()
            q[sines, sines + 1], q[sines + 1, sines] = turn.sin(), -turn.sin()
            # The slowest cosine is always 1.
            q[-1, -1], k[-1, -1] = -_LOWERED * math.sqrt(count), math.sqrt(count)
    for layer in queries, keys:
        layer.weight.mul_(_SHARPNESS)


@torch.no_grad()
def pass_centres(first: nn.Linear, second: nn.Linear) -> None:
    """Starts two maps around a ReLU so that they give the waves of an anchor's centre unchanged."""
    for layer, shift in (first, 1), (second, -1):
        layer.weight.zero_().diagonal().fill_(1)
        layer.bias.fill_(shift)
