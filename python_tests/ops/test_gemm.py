"""Each provider gives torch's answer, whichever of them this processor would choose."""

import pytest
import torch
import torch.nn.functional as F

from visionkern.nn import fusion
from visionkern.ops import gemm
from visionkern.reference.fused import activate


@pytest.fixture(params=["ours", "onednn", "torch"], autouse=True)
def provider(request, monkeypatch):
    dtype = request.node.callspec.params.get("dtype", torch.float32)
    if request.param == "onednn" and gemm.provider("baseline", dtype) != "onednn":
        pytest.skip("this torch or this processor has no oneDNN for that dtype")
    monkeypatch.setattr(gemm, "provider", lambda *_: request.param)


@pytest.mark.parametrize("biased", [False, True])
def test_linear(biased):
    x, weight, residual = torch.randn(2, 5, 7, 24), torch.randn(40, 24) / 5, torch.randn(2, 5, 7, 40)
    bias = torch.randn(40) if biased else None
    wanted = F.linear(x, weight, bias)
    torch.testing.assert_close(gemm.linear(x, weight, bias, "none", residual), wanted + residual)
    for activation in "none", "relu", "gelu":
        torch.testing.assert_close(
            gemm.linear(x, weight, bias, activation, None), activate(wanted, activation)
        )


@pytest.mark.parametrize(("taps", "stride", "side"), [(1, 1, 9), (3, 2, 9), (3, 1, 1)])
def test_conv(taps, stride, side):
    x, weight = torch.randn(2, side, side, 6), torch.randn(10, taps, taps, 6) / 5
    (scale, bias), settings = torch.randn(2, 10), (stride, taps // 2, "relu")
    plain = F.conv2d(x.movedim(3, 1), weight.movedim(3, 1), None, stride, taps // 2).movedim(1, 3)
    torch.testing.assert_close(gemm.conv(x, weight, None, None, stride, taps // 2), plain)
    residual, shortcut = torch.randn(2, *plain.shape)
    wanted, wider = (plain * scale + bias + residual).relu(), torch.empty(*plain.shape[:3], 30)
    gemm.conv(x, weight, scale, bias, *settings, residual, shortcut, wider[..., 8:18])
    torch.testing.assert_close(wider[..., 8:18], wanted + shortcut)
    assert gemm.conv(x, weight, scale, bias, *settings, residual, None, residual) is residual
    torch.testing.assert_close(residual, wanted)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("taps", "stride", "inputs"), [(3, 1, 19), (3, 1, 32), (3, 2, 130), (3, 2, 272), (2, 2, 48), (7, 2, 3)]
)
def test_a_weight_as_torch_stores_it_gives_the_same(cpu_backend, dtype, taps, stride, inputs):
    x, weight = torch.randn(1, 11, 12, inputs).to(dtype), torch.randn(35, inputs, taps, taps).to(dtype)
    planar, dense = (
        gemm.conv(x, w, None, None, stride, 1)
        for w in (weight.movedim(1, 3), weight.movedim(1, 3).contiguous())
    )
    torch.testing.assert_close(
        planar, dense, rtol=1e-2 if dtype == torch.bfloat16 else 1e-5, atol=1e-5 * taps * inputs**0.5
    )


@pytest.mark.parametrize("rows", [1, 9, 50])
def test_a_float16_weight_gives_float32s_bits(cpu_backend, rows):
    x, weight, bias = torch.randn(rows, 1100), torch.randn(37, 1100).half(), torch.randn(37)
    assert torch.equal(*(gemm.linear(x, w, bias, "gelu") for w in (weight, weight.float())))


def test_a_coarse_residual_is_upsampled():
    x, weight, coarse = torch.randn(1, 4, 6, 5), torch.randn(7, 1, 1, 5), torch.randn(1, 2, 3, 7)
    wanted = x @ weight.flatten(1).T + F.interpolate(coarse.movedim(3, 1), scale_factor=2).movedim(1, 3)
    torch.testing.assert_close(gemm.conv(x, weight, None, None, 1, 0, "none", coarse), wanted)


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

    for ours, theirs in zip(derivatives(fusion.linear(layer, x)), derivatives(layer(x)), strict=True):
        assert (ours - theirs).abs().max() <= 1e-5 * theirs.abs().max()
