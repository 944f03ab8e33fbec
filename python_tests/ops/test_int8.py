import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from python_tests.accuracy import assert_accurate, randn, with_threads
from python_tests.backends import running_on
from visionkern.nn.quantized import Int8Conv, Int8Linear
from visionkern.ops import backend, fused, int8
from visionkern.reference import fused as plain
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
    st.sampled_from([1, 7, 100, 1300]),
    st.sampled_from([2, 67, 48, 192, 512, 4200]),
    st.integers(1, 150),
    activations,
)
def test_rounded_inputs(byte_kernels, dtype, rows, inputs, outputs, activation):
    args = randn(rows, inputs, dtype=dtype), *layer(rows, inputs, outputs, dtype)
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
        return int8.linear_of_rotated(
            *(x if x is None else x.to(gpu).contiguous() for x in args), activation
        ).cpu()

    def wanted(x, *others):
        return reference.int8_linear(reference.rounded_rows(x), *others, activation, False).to(x.dtype)

    assert_accurate(ours, wanted, off_ties(rows, inputs, dtype), *layer(rows, inputs, outputs, dtype, extras))


def test_a_gpu_keeps_rounded_rows_apart_and_its_longest_sum_does_not_overflow(gpu):
    x, weight = torch.zeros(33, int8.MOST_INPUTS), torch.tensor([[127], [-128]] * 4, dtype=torch.int8)
    x[0], x[2, 5], x[3, 99], x[4] = 1, torch.nan, -torch.inf, -2
    args = x, weight.repeat(1, x.shape[1]), torch.ones(8)
    out = int8.linear_of_rotated(*(each.to(gpu) for each in args), None, None, "none").cpu()
    assert not out[2:4].isfinite().any()
    torch.testing.assert_close(out[[0, 1, 4]], x[[0, 1, 4]].sum(1, keepdim=True) * weight.T)


def off_ties(rows, inputs, dtype):
    """Each value is well inside a level, so that every precision rounds it the same way."""
    x = randn(rows, inputs, dtype=dtype).copy_(torch.randint(-126, 127, (rows, inputs)))
    x = x.add_(torch.rand(x.shape).sub_(0.5).div_(2) * (x.abs() < 30))
    x[:, 0] = 127
    return x.mul_(2.0 ** torch.randint(-8, -5, (rows, 1)))


@pytest.mark.parametrize("rounded", [False, True])
def test_rows_keep_apart_and_a_bad_one_shows(byte_kernels, dtype, rounded):
    x, operands = torch.randn(7, 100).to(dtype), layer(7, 100, 40, dtype, False)
    x[1], x[2, 5], x[3, 99], x[4] = 0, torch.nan, -torch.inf, x[4] * 1000
    out = int8.int8_linear(x, *operands, "none", rounded)
    assert not out[1].any() and not out[2:4].isfinite().any()
    for row in 0, 4, 6:
        assert torch.equal(out[row], int8.int8_linear(x[row : row + 1], *operands, "none", rounded)[0])


@pytest.mark.parametrize("inputs", [100, 576, 4608])
def test_a_row_has_the_same_bits_in_any_batch(byte_kernels, dtype, inputs):
    x, (weight, scale, bias, residual) = torch.randn(70, inputs).to(dtype), layer(70, inputs, 83, dtype)
    whole = int8.linear(x, weight, scale, bias, residual, "gelu")
    for rows in 1, 5, 32, 33:
        assert torch.equal(int8.linear(x[:rows], weight, scale, bias, residual[:rows], "gelu"), whole[:rows])


@pytest.mark.parametrize("rows", [4, 40])
def test_the_longest_sum_does_not_overflow(byte_kernels, rows):
    x = int8.rotate(torch.ones(rows, int8.MOST_INPUTS), inverse=True)
    weight = torch.tensor([[127], [-128]] * 8, dtype=torch.int8)
    out = int8.linear(x, weight.repeat(1, x.shape[1]), torch.ones(16), None, None, "none")
    torch.testing.assert_close(out, weight.T.expand(rows, 16) * float(x.shape[1]))


@pytest.mark.parametrize("inputs", [7, 48, 192, 768])
def test_the_rotation_keeps_dot_products(inputs):
    x = torch.randn(5, inputs)
    torch.testing.assert_close(turned := int8.rotate(x), reference.rotate(x))
    torch.testing.assert_close(turned @ turned.T, x @ x.T, atol=1e-3, rtol=0)
    torch.testing.assert_close(int8.rotate(turned, inverse=True), x)


def test_an_outlier_does_not_drown_its_row(byte_kernels):
    x, whole = torch.randn(40, 768), torch.nn.Linear(768, 64, bias=False).requires_grad_(False)
    x[:, 5], whole.weight[:, 5] = 100, 0
    assert (Int8Linear(whole)(x) - whole(x)).norm() < 0.04 * whole(x).norm()  # unrotated, it is 0.23


def convolved(function, stride, padding, activation="none"):
    def call(x, weight, scale, bias=None, residual=None):
        out = x.new_empty(fused.convolved_shape(x, weight, stride, padding))
        function(out, x, weight, scale, bias, residual, None, stride, padding, activation)
        return out

    return call


def filters(inputs, outputs, size):
    rounded = Int8Conv(torch.nn.Conv2d(inputs, outputs, size))
    return rounded.levels, rounded.scale, rounded.bias


@settings(max_examples=20)
@given(
    st.tuples(st.integers(1, 3), st.integers(5, 19), st.integers(5, 40), st.sampled_from([16, 48, 64, 528])),
    st.integers(1, 90),
    st.sampled_from([(1, 0), (3, 0), (3, 1), (5, 2), ((1, 3), 0)]),
    st.integers(1, 3),
    st.booleans(),
    activations,
)
def test_a_convolution(byte_kernels, dtype, shape, outputs, window, stride, dense, activation):
    x, (weight, scale, bias) = randn(*shape, dtype=dtype), filters(shape[3], outputs, window[0])
    x = x.contiguous().relu() if dense else x
    residual = randn(*fused.convolved_shape(x, weight, stride, window[1]), dtype=dtype)
    ours, wanted = (convolved(each.convolve, stride, window[1], activation) for each in (fused, plain))
    assert_accurate(ours, wanted, x, weight, scale, bias, residual)


@pytest.mark.parametrize("size", [1, 3])
def test_an_image_has_the_same_bits_in_any_batch_and_a_bad_one_shows(byte_kernels, dtype, size):
    x, operands = torch.randn(6, 7, 5, 32).to(dtype), filters(32, 40, size)[:2]
    x[0], x[1, 2, 3, 4], x[2, 2, 0, 31], x[3] = 0, torch.nan, -torch.inf, x[3] * 1000
    convolve = convolved(fused.convolve, 1, size // 2, "relu")
    out = with_threads(5, lambda: convolve(x, *operands))
    assert not out[0].any() and out[1:3, 2].isnan().all()
    for image in 3, 4, 5:
        assert torch.equal(out[image], convolve(x[image : image + 1], *operands)[0])


def test_no_weights_overflow_a_sum_of_16_bits(byte_kernels):
    conv, x = torch.nn.Conv2d(32, 64, 3, bias=False).requires_grad_(False), torch.ones(1, 32, 3, 3)
    conv.weight[:16], conv.weight[16:32], conv.weight[32:48] = 1, -1, conv.weight[32:48].abs()
    rounded, x[0, 0, 0, 0] = Int8Conv(conv), -1e-3  # which lifts the others to 255
    assert reference.load_of(rounded.levels.flatten(1).float()).max() <= 128
    wanted = torch.nn.functional.conv2d(x, rounded.weight)
    torch.testing.assert_close(rounded(x), wanted, rtol=0.003, atol=0.003)


def test_the_rotation_is_the_one_that_saved_models_have():
    turned = (int8.rotate(torch.arange(n, dtype=torch.float32))[[0, 1, -1]].tolist() for n in (48, 192, 512))
    assert list(turned) == [[5.5, -11.5, 15.5], [-25.0, 33.0, -136.0], [-39.5, 19.5, -280.5]]


def test_bad_arguments_are_named():
    x, (weight, scale, *_) = torch.ones(2, 8), layer(2, 8, 3, torch.float32)
    with pytest.raises(TypeError, match=r"weight must be torch\.int8"):
        int8.int8_linear(x, weight.float(), scale, None, None, "none", False)
    with pytest.raises(ValueError, match="scale must have shape"):
        int8.int8_linear(x, weight, scale[:2], None, None, "none", False)
    with backend.use("baseline"), pytest.raises(ValueError, match="AVX2"):
        int8.int8_linear(x, weight, scale, None, None, "none", True)
    with pytest.raises(ValueError, match="a multiple of 16 channels"):
        convolved(fused.convolve, 1, 0)(x[None, None], weight[:, None, None], scale)
