import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from python_tests.accuracy import assert_accurate, randn
from python_tests.backends import running_on
from visionkern.ops import backend, fused, int8
from visionkern.reference import int8 as reference

activations = st.sampled_from(fused.ACTIVATIONS)


def layer(rows, inputs, outputs, dtype, extras=True):
    """The weight is a view, between values that would show if they were read."""
    weight = torch.full((outputs, inputs + 16), 127, dtype=torch.int8)[:, 8:-8].random_(-128, 128)
    added = (randn(outputs, dtype=dtype), randn(rows, outputs, dtype=dtype)) if extras else (None, None)
    return weight, torch.rand(outputs) / 74 / inputs**0.5, *added


@pytest.fixture(params=backend._C.instruction_sets())
def byte_kernels(request):
    """`int8_linear` rounds its inputs only on a CPU."""
    with running_on(request.param):
        if not int8.can_round_inputs(torch.empty(0).device):
            pytest.skip("these kernels do not multiply bytes")
        yield


@settings(max_examples=25)
@given(st.integers(0, 14), st.integers(1, 200), st.integers(1, 150), st.booleans(), activations)
def test_few_rows(kernels, dtype, rows, inputs, outputs, extras, activation):
    args = randn(rows, inputs, dtype=dtype), *layer(rows, inputs, outputs, dtype, extras)
    assert_accurate(int8.int8_linear, reference.int8_linear, *args, activation, False)


@pytest.mark.parametrize("sizes", [(3, 768, 70), (4, 64, 16), (23, 192, 70), (35, 1160, 21), (100, 67, 130)])
def test_wide_and_many_rows(kernels, dtype, sizes):
    args = randn(*sizes[:2], dtype=dtype), *layer(*sizes, dtype)
    assert_accurate(int8.int8_linear, reference.int8_linear, *args, "gelu", False)


@settings(max_examples=20)
@given(
    st.sampled_from([1, 7, 100, 1300]), st.sampled_from([2, 67, 256, 4200]), st.integers(1, 150), activations
)
def test_rounded_inputs(byte_kernels, dtype, rows, inputs, outputs, activation):
    args = off_ties(rows, inputs, dtype), *layer(rows, inputs, outputs, dtype)
    assert_accurate(int8.int8_linear, reference.int8_linear, *args, activation, True)


@settings(max_examples=8)
@given(
    st.sampled_from([33, 64, 95]),
    st.sampled_from([16, 272]),
    st.sampled_from([8, 40]),
    st.booleans(),
    activations,
)
def test_a_gpu_rounds_many_rows_as_a_cpu_does(gpu, dtype, rows, inputs, outputs, extras, activation):
    def ours(*args):
        return int8.linear(*(x if x is None else x.to(gpu).contiguous() for x in args), activation).cpu()

    args = off_ties(rows, inputs, dtype), *layer(rows, inputs, outputs, dtype, extras)
    assert_accurate(ours, lambda *args: reference.int8_linear(*args, activation, True), *args)


def test_a_gpu_keeps_rounded_rows_apart_and_its_longest_sum_does_not_overflow(gpu):
    x, weight = torch.zeros(33, int8.MOST_INPUTS), torch.tensor([[127], [-128]] * 4, dtype=torch.int8)
    x[0], x[2, 5], x[3, 99], x[4] = 1, torch.nan, -torch.inf, -2
    args = x, weight.repeat(1, x.shape[1]), torch.ones(8)
    out = int8.linear(*(each.to(gpu) for each in args), None, None, "none").cpu()
    assert not out[2:4].isfinite().any()
    torch.testing.assert_close(out[[0, 1, 4]], x[[0, 1, 4]].sum(1, keepdim=True) * weight.T)


def off_ties(rows, inputs, dtype):
    """Each value is well inside a level, so that every precision rounds it the same way."""
    x = randn(rows, inputs, dtype=dtype).copy_(torch.randint(-99, 155, (rows, inputs)))
    x = x.add_(torch.rand(x.shape).sub_(0.5).div_(2) * (x.abs() < 30))
    x[:, 0], x[:, -1] = -100, 155
    return x.mul_(2.0 ** torch.randint(-8, -5, (rows, 1)))


@pytest.mark.parametrize("rounded", [False, True])
def test_rows_keep_apart_and_a_bad_one_shows(byte_kernels, dtype, rounded):
    x, operands = torch.randn(7, 100).to(dtype), layer(7, 100, 40, dtype, False)
    x[1], x[2, 5], x[3, 99], x[4] = 0, torch.nan, -torch.inf, x[4] * 1000
    out = int8.int8_linear(x, *operands, "none", rounded)
    assert not out[1].any() and not out[2:4].isfinite().any()
    for row in 0, 4, 6:
        assert torch.equal(out[row], int8.int8_linear(x[row : row + 1], *operands, "none", rounded)[0])


@pytest.mark.parametrize("rounded", [False, True])
def test_the_longest_sum_does_not_overflow(byte_kernels, rounded):
    x, weight = torch.ones(4, int8.MOST_INPUTS), torch.tensor([[127], [-128]] * 8, dtype=torch.int8)
    out = int8.int8_linear(x, weight.repeat(1, x.shape[1]), torch.ones(16), None, None, "none", rounded)
    torch.testing.assert_close(out, weight.T.expand(4, 16) * float(x.shape[1]))


def test_bad_arguments_are_named():
    x, (weight, scale, *_) = torch.ones(2, 8), layer(2, 8, 3, torch.float32)
    with pytest.raises(TypeError, match=r"weight must be torch\.int8"):
        int8.int8_linear(x, weight.float(), scale, None, None, "none", False)
    with pytest.raises(ValueError, match="scale must have shape"):
        int8.int8_linear(x, weight, scale[:2], None, None, "none", False)
    with backend.use("baseline"), pytest.raises(ValueError, match="VNNI"):
        int8.int8_linear(x, weight, scale, None, None, "none", True)
