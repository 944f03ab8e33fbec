"""Each provider gives torch's answer, whichever of them this processor would choose."""

import pytest
import torch
import torch.nn.functional as F

from visionkern.nn import glue
from visionkern.ops import products
from visionkern.reference.fused import activate


@pytest.fixture(params=["ours", "onednn", "torch"], autouse=True)
def provider(request, monkeypatch):
    if request.param == "onednn" and products.provider("baseline", torch.float32) != "onednn":
        pytest.skip("this torch has no oneDNN")
    monkeypatch.setattr(products, "provider", lambda *_: request.param)


@pytest.mark.parametrize("biased", [False, True])
def test_linear(biased):
    x, weight, residual = torch.randn(2, 5, 7, 24), torch.randn(40, 24) / 5, torch.randn(2, 5, 7, 40)
    bias = torch.randn(40) if biased else None
    wanted = F.linear(x, weight, bias)
    torch.testing.assert_close(products.linear(x, weight, bias, "none", residual), wanted + residual)
    for activation in "none", "relu", "gelu":
        torch.testing.assert_close(
            products.linear(x, weight, bias, activation, None), activate(wanted, activation)
        )


@pytest.mark.parametrize(("taps", "stride", "side"), [(1, 1, 9), (3, 2, 9), (3, 1, 1)])
def test_conv(taps, stride, side):
    x, weight = torch.randn(2, side, side, 6).movedim(3, 1), torch.randn(10, taps, taps, 6).movedim(3, 1) / 5
    scale, bias = torch.randn(2, 10)
    plain = F.conv2d(x, weight, None, stride, taps // 2)
    torch.testing.assert_close(products.conv(x, weight, None, None, stride, taps // 2), plain)
    into = torch.randn_like(plain, memory_format=torch.channels_last)
    wanted = (plain * scale[:, None, None] + bias[:, None, None] + into).relu()
    torch.testing.assert_close(products.conv(x, weight, scale, bias, stride, taps // 2, "relu", into), wanted)


@pytest.mark.parametrize("frozen", [False, True])
def test_a_long_linear_layer_has_torchs_gradients(cpu_backend, frozen):
    layer, x = torch.nn.Linear(24, 40), torch.randn(2, 600, 24, requires_grad=True)
    wanted = [x, layer.bias, *[layer.weight] * (not frozen)]
    layer.weight.requires_grad_(not frozen)

    def derivatives(y):
        loss = y.mul_(2).sin().mean()
        (slope,) = torch.autograd.grad(loss, x, create_graph=True)
        return *torch.autograd.grad(loss, wanted, retain_graph=True), *torch.autograd.grad(
            slope.norm(), wanted
        )

    for ours, theirs in zip(derivatives(glue.linear(layer, x)), derivatives(layer(x)), strict=True):
        assert (ours - theirs).abs().max() <= 1e-5 * theirs.abs().max()
