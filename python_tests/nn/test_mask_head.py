import pytest
import torch

import visionkern as vk
from visionkern.ops import backend
from visionkern.runtime.graph import Graph


def plain(head, hidden):
    for layer in head.layers:
        hidden = layer(hidden).relu().square()
    return head.pixel_layer(hidden)


def test_its_parameters_are_named_as_falcons():
    layers = [f"layers.{i}.{name}" for i in range(2) for name in ("weight", "bias")]
    assert list(vk.nn.MaskHead(8, 4).state_dict()) == [*layers, "pixel_layer.weight"]
    with pytest.raises(ValueError, match="at least 1"):
        vk.nn.MaskHead(8, 4, 0)


@pytest.mark.parametrize("num_layers", [1, 3])
def test_it_trains_like_plain_torch(num_layers):
    head, hidden = vk.nn.MaskHead(12, 5, num_layers), torch.randn(3, 12)
    features = torch.randn(4, 6, 5, requires_grad=True)
    ours, wanted = (
        (y, *torch.autograd.grad(y.square().sum(), [features, *head.parameters()]))
        for y in (head(hidden, features), (features @ plain(head, hidden).T).movedim(2, 0))
    )
    torch.testing.assert_close(ours, wanted)


@pytest.mark.parametrize("count", [0, 3, 40])
@torch.no_grad()
def test_inference_equals_plain_torch(count):
    head, hidden = vk.nn.MaskHead(12, 5), torch.randn(count, 12)
    torch.testing.assert_close(head(hidden), plain(head, hidden))


@pytest.mark.parametrize("name", [backend.current(), "emulated_sm86"])
@torch.no_grad()
def test_a_graph_replays_it(name, dtype):
    head, hidden = vk.nn.MaskHead(16, 8).to(dtype), torch.randn(3, 16).to(dtype)
    with backend.use(name):
        (graph := Graph(hidden.device)).run(lambda x: (head(x),), hidden)
        assert torch.equal(graph.run(None, hidden.normal_())[0], head(hidden))
