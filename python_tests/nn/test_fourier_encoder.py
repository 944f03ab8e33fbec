import math

import pytest
import torch
from torch import nn

import visionkern as vk
from visionkern.ops import backend
from visionkern.runtime.graph import Graph


def plain(layer, coords):
    angles = 2 * math.pi * coords.double() @ layer.embed.weight.double().T
    return torch.cat([angles.cos(), angles.sin()], -1) @ layer.transform.weight.double().T


def test_it_trains_like_plain_torch():
    layer, coords = vk.nn.FourierEncoder(2, 12, 5), torch.rand(3, 4, 2)
    shapes = {name: x.shape for name, x in layer.state_dict().items()}
    assert shapes == {"embed.weight": (6, 2), "transform.weight": (5, 12)}
    ours, wanted = (
        (y, *torch.autograd.grad(y.square().sum(), list(layer.parameters())))
        for y in (layer(coords), plain(layer, coords).float())
    )
    torch.testing.assert_close(ours, wanted)


@torch.no_grad()
def test_bfloat16_weights_keep_every_bin_apart():
    layer = vk.nn.FourierEncoder(1, 32, 16).bfloat16()
    layer.embed.weight.mul_(30)
    assert len(layer(torch.arange(1024)[:, None] / 1024).float().unique(dim=0)) == 1024


@pytest.mark.parametrize("name", [backend.current(), "emulated_sm86"])
@torch.no_grad()
def test_a_graph_replays_it(name, dtype):
    layer, boxes = vk.nn.FourierEncoder(2, 16, 8).to(dtype), torch.rand(3, 4)
    with backend.use(name):
        (graph := Graph(boxes.device)).run(lambda x: (layer(x[:, 2:]),), boxes)
        (replayed,) = graph.run(None, boxes.uniform_())
        assert torch.equal(replayed, layer(boxes[:, 2:]))
    assert replayed.dtype == dtype


def test_a_hooked_or_replaced_embed_is_called():
    layer, coords = vk.nn.FourierEncoder(2, 12, 5), torch.rand(3, 2)
    doubled = layer(2 * coords)
    layer.embed.register_forward_hook(lambda module, args, y: 2 * y)
    torch.testing.assert_close(layer(coords), doubled)
    layer.embed = nn.Sequential(layer.embed)
    torch.testing.assert_close(layer(coords), doubled)
    assert layer.bfloat16()(coords).dtype == torch.bfloat16


def test_odd_features_are_refused():
    with pytest.raises(ValueError, match="even"):
        vk.nn.FourierEncoder(2, 7, 5)
