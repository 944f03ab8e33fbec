import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from python_tests.accuracy import assert_accurate, assert_same_gradients, randn
from visionkern import ops, reference
from visionkern.ops.checks import FLOATS


def test_known_values(backend):
    encoded = ops.fourier_encode(torch.tensor([1, 2]), torch.tensor([[0.25, 0], [0.25, 0.125], [0, 0.0]]))
    torch.testing.assert_close(encoded, torch.tensor([0.0, -1, 1, 1, 0, 0]))


@settings(max_examples=20)
@given(
    st.lists(st.integers(0, 3), max_size=3), st.integers(0, 5), st.integers(0, 140), st.sampled_from(FLOATS)
)
def test_any_shape(kernels, leading, axes, frequencies, dtype):
    coords, projection = randn(*leading, axes, aligned=False), randn(frequencies, axes, dtype=dtype)
    assert_accurate(ops.fourier_encode, reference.fourier_encode, coords, projection)


@pytest.mark.parametrize("scale", [1, 100, 1e5])
def test_a_large_angle_is_as_accurate_as_a_small_one(kernels, scale):
    coords, projection = torch.rand(20, 2), torch.randn(100, 2) * scale
    exact = reference.fourier_encode(coords.double(), projection.double())
    assert (ops.fourier_encode(coords, projection) - exact).abs().max() < 1e-6


def test_wild_coordinates_spoil_only_their_rows(backend):
    coords = torch.tensor([math.nan, math.inf, -math.inf, *(1.1 * (-3.0) ** n for n in range(70))])[:, None]
    cos, sin = ops.fourier_encode(coords, torch.randn(9, 1)).chunk(2, -1)
    assert cos[:3].isnan().all() and sin[:3].isnan().all()
    torch.testing.assert_close((cos**2 + sin**2)[3:], torch.ones(70, 9))


def test_float32_whatever_autocast_and_the_dtypes_say(backend):
    coords, projection = torch.rand(4, 2), torch.randn(5, 2)
    wanted = ops.fourier_encode(coords, projection)
    with torch.autocast("cpu"):
        assert torch.equal(ops.fourier_encode(coords, projection), wanted)
    torch.testing.assert_close(
        ops.fourier_encode(coords.double(), projection.double()), wanted, rtol=0, atol=0
    )
    assert ops.fourier_encode(coords.half(), projection.bfloat16()).dtype == torch.float32


def test_gradients():
    assert_same_gradients(
        ops.fourier_encode, reference.fourier_encode, torch.rand(2, 3, 2), torch.randn(7, 2)
    )


def test_mistakes_are_named():
    for error, message, coords, projection in [
        (ValueError, r"projection must have shape \[frequencies, 2\]", torch.zeros(2), torch.zeros(2, 3)),
        (ValueError, "coords must have shape", torch.zeros(()), torch.zeros(2, 1)),
        (TypeError, "real numbers", torch.zeros(2).bool(), torch.zeros(2, 2)),
        (TypeError, "projection must be torch.float32", torch.zeros(2), torch.zeros(2, 2).long()),
        (TypeError, "coords must be a torch.Tensor", [0.5], torch.zeros(2, 1)),
    ]:
        with pytest.raises(error, match=message):
            ops.fourier_encode(coords, projection)
