import itertools

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from python_tests.accuracy import assert_accurate, assert_same_gradients, narrow_dtypes, randn, tuned_sizes
from visionkern import ops, reference


def inputs(shape, dtype=torch.float32, padded=False):
    pads = {name: randn(*shape[3:], dtype=dtype) for name in ("pad_key", "pad_value")} if padded else {}
    return [randn(*shape, dtype=dtype) for _ in range(3)], pads


@pytest.mark.parametrize("padded", [False, True])
def test_the_reference_is_sdpa_on_each_window(padded):
    (q, k, v), pads = inputs((1, 5, 7, 2, 8), torch.float64, padded)
    out = reference.window_attention(q, k, v, 3, **pads)
    for y, x in itertools.product(range(0, 5, 3), range(0, 7, 3)):
        wq, wk, wv, got = (t[0, y : y + 3, x : x + 3].flatten(0, 1) for t in (q, k, v, out))
        if padded:
            wk = torch.cat([wk, pads["pad_key"].expand(9 - len(wq), 2, 8)])
            wv = torch.cat([wv, pads["pad_value"].expand(9 - len(wq), 2, 8)])
        wanted = F.scaled_dot_product_attention(*(t.transpose(0, 1) for t in (wq, wk, wv)))
        torch.testing.assert_close(got, wanted.transpose(0, 1))


@pytest.mark.parametrize(
    ("shape", "size"),
    [
        ((2, 24, 24, 2, 32), 12),
        ((1, 13, 25, 3, 64), 12),
        ((1, 9, 5, 1, 128), 7),
        ((1, 3, 3, 2, 256), 12),
        ((1, 21, 20, 1, 17), 19),  # more than one block of queries and tile of keys
        ((3, 1, 1, 1, 1), 1),
    ],
)
@pytest.mark.parametrize("padded", [False, True])
def test_accuracy(kernels, dtype, shape, size, padded):
    qkv, pads = inputs(shape, dtype, padded)
    assert_accurate(ops.window_attention, reference.window_attention, *qkv, size, **pads)


@given(
    st.tuples(*(st.integers(0, n) for n in (2, 15, 15, 3)), st.integers(1, 70)),
    st.integers(1, 14),
    st.booleans(),
)
def test_any_shape(kernels, shape, size, padded):
    qkv, pads = inputs(shape, padded=padded)
    assert_accurate(ops.window_attention, reference.window_attention, *qkv, size, softmax_scale=0.3, **pads)


@given(
    st.tuples(*(st.integers(1, n) for n in (2, 17, 17, 2)), tuned_sizes),
    st.integers(1, 14),
    st.booleans(),
    narrow_dtypes,
)
def test_any_shape_with_tuned_heads(kernels, shape, size, padded, dtype):
    qkv, pads = inputs(shape, dtype, padded)
    assert_accurate(ops.window_attention, reference.window_attention, *qkv, size, softmax_scale=-0.2, **pads)


@pytest.mark.parametrize("odd", range(5))
def test_one_misaligned_tensor(kernels, dtype, odd):
    shapes = [(1, 5, 3, 2, 32)] * 3 + [(2, 32)] * 2
    *qkv, key, value = (randn(*shape, dtype=dtype, aligned=i != odd) for i, shape in enumerate(shapes))
    assert_accurate(ops.window_attention, reference.window_attention, *qkv, 4, pad_key=key, pad_value=value)


def test_huge_logits(kernels, dtype):
    (q, k, v), _ = inputs((1, 12, 12, 2, 32), dtype)
    out = ops.window_attention(k * 100, k * 100, v, 12)
    assert torch.equal(out, v)  # each token matches itself far better than any other
    assert ops.window_attention(q * 200, k * -200, v, 12, softmax_scale=1e20).isfinite().all()


def test_reads_any_layout(backend):
    qkv = torch.randn(1, 6, 7, 3, 2, 16)
    wanted = ops.window_attention(*(t.contiguous() for t in qkv.unbind(3)), 4)
    torch.testing.assert_close(ops.window_attention(*qkv.unbind(3), 4), wanted)
    transposed = [t.permute(4, 3, 2, 1, 0).contiguous().permute(4, 3, 2, 1, 0) for t in qkv.unbind(3)]
    torch.testing.assert_close(ops.window_attention(*transposed, 4), wanted)


def test_an_image_is_the_same_in_any_batch(kernels, dtype):
    qkv, pads = inputs((3, 14, 13, 2, 32), dtype, padded=True)
    alone = ops.window_attention(*(t[1:2] for t in qkv), 12, **pads)
    assert torch.equal(ops.window_attention(*qkv, 12, **pads)[1:2], alone)


@pytest.mark.parametrize("padded", [False, True])
def test_gradients(padded):
    qkv, pads = inputs((2, 5, 7, 2, 8), padded=padded)
    assert_same_gradients(ops.window_attention, reference.window_attention, *qkv, 3, **pads)


def test_mistakes_are_named(backend):
    (q, k, v), pads = inputs((1, 4, 4, 2, 8), padded=True)
    wide = torch.zeros(1, 1, 1, 1, 257)
    for error, message, args, options in [
        (ValueError, r"q must have shape \[batch, height", (q[0], k, v, 2), {}),
        (ValueError, r"v must have shape \[1, 4, 4, 2, 8\], not \[1, 3", (q, k, v[:, :3], 2), {}),
        (TypeError, "k must be torch.float32, not torch.float16", (q, k.half(), v, 2), {}),
        (TypeError, "not torch.float64", (q.double(), k.double(), v.double(), 2), {}),
        (TypeError, "expected a torch.Tensor", (q.numpy(), k, v, 2), {}),
        (ValueError, "window_size must be 1 to", (q, k, v, 0), {}),
        (ValueError, "head size of q must be 1 to 256", (wide, wide, wide, 2), {}),
        (ValueError, "both or neither", (q, k, v, 2), {"pad_key": pads["pad_key"]}),
        (ValueError, "pad_value must have shape", (q, k, v, 2), pads | {"pad_value": torch.zeros(8)}),
        (ValueError, "must be finite", (q, k, v, 2), {"softmax_scale": float("nan")}),
        (ValueError, "one device", (q, k.to("meta"), v, 2), {}),
    ]:
        with pytest.raises(error, match=message):
            ops.window_attention(*args, **options)
