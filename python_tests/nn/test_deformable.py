import pytest
import torch
import transformers
from transformers.models.deformable_detr import modeling_deformable_detr as peer

import visionkern as vk
from python_tests.nn.test_layers import assert_close, twin

LEVELS = [(6, 5), (3, 3)]


def inputs(coordinates):
    return torch.randn(2, 7, 64), torch.rand(2, 7, 2, coordinates), torch.randn(2, 39, 64)


@pytest.mark.parametrize("coordinates", [2, 4])
def test_it_is_transformers_with_its_gradients(coordinates):
    config = transformers.DeformableDetrConfig(d_model=64, num_feature_levels=2)
    pair = twin(
        vk.nn.DeformableAttention(64, 2, 4, 3), peer.DeformableDetrMultiscaleDeformableAttention(config, 4, 3)
    )
    leaves = query, points, maps = [x.requires_grad_() for x in inputs(coordinates)]
    padding, shapes = torch.rand(2, 39) < 0.3, torch.tensor(LEVELS)
    ours = pair[0](query, points, maps, shapes, None, padding)
    theirs, _ = pair[1](query, ~padding, maps, None, None, points, shapes, LEVELS)
    direction = torch.randn_like(ours)
    found = [
        (out, *torch.autograd.grad(out, [*leaves, *layer.parameters()], direction))
        for out, layer in zip((ours, theirs), pair, strict=True)
    ]
    for got, wanted in zip(*found, strict=True):
        assert_close(got, wanted)
    with torch.no_grad():
        assert_close(pair[0](query, points, maps, LEVELS, input_padding_mask=padding), theirs)


def test_each_head_starts_along_its_own_ray():
    offsets = vk.nn.DeformableAttention(64, 2, 8, 3).sampling_offsets.bias.detach().view(8, 2, 3, 2)
    rays = torch.tensor([[1, 0], [1, 1], [0, 1], [-1, 1], [-1, 0], [-1, -1], [0, -1], [1, -1]])
    assert_close(offsets, (rays[:, None, None] * torch.arange(1.0, 4)[:, None]).expand_as(offsets))


@torch.no_grad()
def test_compiled_autocast_and_narrow_layers_agree():
    layer, (query, points, maps) = vk.nn.DeformableAttention(64, 2, 2), inputs(2)
    wanted = layer(query, points[:, :, :1], maps, LEVELS)
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    assert_close(compiled(query, points[:, :, :1], maps, LEVELS), wanted)
    with torch.autocast("cpu", torch.bfloat16):
        cast = layer(query, points[:, :, :1], maps, LEVELS)
    for narrow in cast, layer.bfloat16()(query.bfloat16(), points[:, :, :1], maps.bfloat16(), LEVELS):
        assert (narrow - wanted).norm() < 4 * torch.finfo(torch.bfloat16).eps * wanted.norm()


def test_mistakes_are_named():
    layer, (query, points, maps) = vk.nn.DeformableAttention(64, 2, 2), inputs(2)
    with pytest.raises(ValueError, match="n_heads must divide d_model"):
        vk.nn.DeformableAttention(64, n_heads=3)
    for message, args in [
        (r"query must have shape \[batch, queries, 64\]", (query[0], points, maps, LEVELS)),
        (
            r"reference_points must have shape \[batch, queries, 2 or 1",
            (query, points[..., :1], maps, LEVELS),
        ),
        ("must have 2 levels, not 1", (query, points, maps, [(3, 13)])),
        (r"mask must have shape \[2, 39\]", (query, points, maps, LEVELS, None, torch.ones(39).bool())),
    ]:
        with pytest.raises(ValueError, match=message):
            layer(*args)
