"""On a GPU, a layer is a vendor's kernel and our epilogue, and no weight is scaled, widened or copied."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from visionkern.nn.quantized import Int8Linear
from visionkern.ops import gemm
from visionkern.reference import fused as reference
from visionkern.runtime.recorder import record


class Work(TorchDispatchMode):
    """The names of the ops that are not views."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.names += [op._opname] * (not op.is_view and op._opname != "_unsafe_view")
        return op(*args, **kwargs or {})


def whole(*shape, device, dtype=torch.float16):
    """Small whole numbers, whose sums are exact in any order."""
    return torch.randint(-2, 3, shape).to(device, dtype)


@pytest.mark.parametrize(
    ("taps", "stride", "sliced", "dtype", "first"),
    [
        (3, 2, False, torch.float16, ["convolution"]),
        (3, 1, True, torch.float16, ["clone", "convolution"]),
        (1, 2, False, torch.float16, ["convolution"]),
        (1, 1, True, torch.float16, ["mm"]),
        (1, 1, False, torch.float32, ["convolution"]),
        (1, 1, True, torch.float32, ["mm"]),
    ],
)
def test_conv(gpu, taps, stride, sliced, dtype, first):
    there, side = {"device": gpu, "dtype": dtype}, 8 // stride
    x = whole(2, 8, 8, 16 if sliced else 8, **there)[..., -8:]
    weight = whole(16, taps, taps, 16 if sliced and taps == 1 else 8, **there)[..., -8:]
    affine, coarse = whole(2, 16, device=gpu).float(), whole(2, side // 2, side // 2, 16, **there)
    shortcut, wanted = whole(2, 2, side, side, 16, **there)
    out = whole(2, side, side, 32, **there)[..., 8:24]
    with Work() as work:
        assert gemm.conv(x, weight, *affine.unbind(), stride, taps // 2, "relu", coarse, shortcut, out) is out
    reference.convolve(wanted, x, weight, *affine, coarse, shortcut, stride, taps // 2, "relu")
    assert work.names == [*first, "epilogue"]
    torch.testing.assert_close(out, wanted, rtol=1e-3, atol=1e-3)  # cuDNN may take Winograd's way
    with Work() as work:
        gemm.conv(x, weight, None, None, stride, taps // 2)
    assert work.names == first


@pytest.mark.parametrize(
    ("rows", "outputs", "activation", "names"),
    [
        (40, 16, "relu", ["_addmm_activation"]),
        (40, 16, "gelu", ["addmm", "gelu"]),
        (3, 16, "none", ["addmm"]),
        (3, 16, "gelu", ["few_row_linear"]),
        (3, 17, "none", ["few_row_linear"]),
    ],
)
def test_linear(gpu, rows, outputs, activation, names):
    x, weight, bias = (whole(*shape, device=gpu) for shape in ((1, rows, 8), (outputs, 8), (outputs,)))
    with Work() as work:
        y = gemm.linear(x, weight, bias, activation)
    assert work.names == names
    torch.testing.assert_close(y, reference.activate(F.linear(x, weight, bias), activation))


@pytest.mark.parametrize(
    ("rows", "outputs", "names"),
    [
        (40, 16, ["mm", "round_rows", "_int_mm", "int8_epilogue"]),
        (40, 17, ["mm", "int8_linear"]),
        (3, 16, ["mm", "int8_linear"]),
    ],
)
def test_int8(gpu, rows, outputs, names):
    layer, x = Int8Linear(torch.nn.Linear(32, outputs).to(gpu, torch.float16)), whole(rows, 32, device=gpu)
    _, recording = record(lambda x: (layer.fused(x, "gelu"),), [x], x.device, False)
    assert [call.op._opname for call in recording.calls] == names
