import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from python_tests.accuracy import assert_accurate, assert_same_gradients, narrow_dtypes, randn, tuned_sizes
from visionkern import ops, reference


def inputs(shape, dtype=torch.float32):
    return [randn(*shape, dtype=dtype) for _ in range(3)]


def test_the_reference_is_sdpa_with_channels_as_tokens():
    qkv = inputs((2, 11, 3, 8), torch.float64)
    wanted = F.scaled_dot_product_attention(*(t.permute(0, 2, 3, 1) for t in qkv))
    torch.testing.assert_close(reference.channel_attention(*qkv), wanted.permute(0, 3, 1, 2))


@pytest.mark.parametrize(
    "shape",
    [
        (2, 576, 3, 32),
        (1, 9217, 1, 32),
        (1, 333, 2, 64),
        (1, 65, 1, 128),
        (1, 31, 2, 256),
        (2, 77, 2, 19),
        (1, 1, 1, 1),
    ],
)
def test_accuracy(kernels, dtype, shape):
    assert_accurate(ops.channel_attention, reference.channel_attention, *inputs(shape, dtype))


@given(st.tuples(st.integers(0, 2), st.integers(0, 300), st.integers(0, 3), st.integers(1, 70)))
def test_any_shape(kernels, shape):
    assert_accurate(ops.channel_attention, reference.channel_attention, *inputs(shape), softmax_scale=0.05)


@given(
    st.tuples(st.integers(1, 2), st.integers(1, 1100), st.integers(1, 2), tuned_sizes),
    narrow_dtypes,
    st.integers(0, 9),
)
def test_any_shape_with_tuned_groups(kernels, shape, dtype, misaligned):
    qkv = [randn(*shape, dtype=dtype, aligned=i != misaligned) for i in range(3)]
    assert_accurate(ops.channel_attention, reference.channel_attention, *qkv)


def test_sums_that_overflow_float16(kernels, dtype):
    _, k, v = inputs((1, 4096, 2, 32), dtype)
    assert torch.equal(ops.channel_attention(k * 50, k * 50, v), v)


def test_an_image_is_the_same_in_any_batch(kernels, dtype):
    qkv = inputs((3, 1500, 2, 32), dtype)
    assert torch.equal(ops.channel_attention(*qkv)[2:], ops.channel_attention(*(t[2:] for t in qkv)))


def test_gradients():
    assert_same_gradients(ops.channel_attention, reference.channel_attention, *inputs((2, 19, 2, 8)))


def test_one_tensor_as_all_three_gets_every_gradient():
    calls = (lambda x, f=f: f(x, x, x) for f in (ops.channel_attention, reference.channel_attention))
    assert_same_gradients(*calls, torch.randn(1, 9, 2, 4))


def test_mistakes_are_named(backend):
    q, k, v = inputs((1, 4, 2, 8))
    with pytest.raises(ValueError, match=r"k must have shape \[1, 4, 2, 8\], not \[1, 4, 1, 8\]"):
        ops.channel_attention(q, k[:, :, :1], v)
    with pytest.raises(TypeError, match=r"not torch\.int64"):
        ops.channel_attention(q.long(), k, v)
