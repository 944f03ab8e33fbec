import itertools

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from python_tests.accuracy import assert_accurate, assert_same_gradients, narrow_dtypes, randn, tuned_sizes
from visionkern import ops, reference
from visionkern.ops.checks import FLOATS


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


def rolled(q, k, v, size, shift, bias, pad_key=None, pad_value=None):
    """As Swin does it: pad, roll, cut, and mask between the parts that wrapped round."""
    (batch, height, width), keys = q.shape[:3], q.new_ones(1, *q.shape[1:3], 1, 1)
    down, across = -(-height // size), -(-width // size)

    def cut(x, filler=None):
        whole = x.new_zeros(len(x), down * size, across * size, *x.shape[3:]) + (
            0 if filler is None else filler
        )
        whole[:, :height, :width] = x
        return windows(whole)

    def windows(x):
        x = x.roll((-shift, -shift), (1, 2)).view(len(x), down, size, across, size, *x.shape[3:])
        return x.permute(0, 1, 3, 5, 2, 4, 6).flatten(4, 5)

    y, x = (torch.arange(n * size) < shift for n in (down, across))
    parts = windows((2 * y[:, None] + x)[None, ..., None, None])
    seen = (parts == parts.mT) & ((cut(keys) > 0).mT | (pad_key is not None))
    out = F.scaled_dot_product_attention(
        cut(q), cut(k, pad_key), cut(v, pad_value), bias.where(seen, -torch.inf)
    )
    out = (
        out.unflatten(4, (size, size))
        .permute(0, 1, 4, 2, 5, 3, 6)
        .reshape(batch, down * size, -1, *q.shape[3:])
    )
    return out.roll((shift, shift), (1, 2))[:, :height, :width]


@st.composite
def shifted(draw, most=15):
    """Sides, a window's size and its shift."""
    size = draw(st.integers(1, 9))
    return (draw(st.integers(1, most)), draw(st.integers(1, most))), size, draw(st.integers(0, size - 1))


@given(shifted(), st.booleans())
def test_the_reference_is_swins_roll_and_mask(geometry, padded):
    sides, size, shift = geometry
    qkv, pads = inputs((2, *sides, 2, 4), torch.float64, padded)
    bias = torch.randn(2, size**2, size**2, dtype=torch.float64)
    for given_bias, added in (bias, bias), (None, 0 * bias):
        out = reference.window_attention(*qkv, size, shift=shift, bias=given_bias, **pads)
        torch.testing.assert_close(out, rolled(*qkv, size, shift, added, **pads))


@pytest.mark.parametrize(
    ("shape", "size", "shift", "padded"),
    [
        ((1, 14, 16, 2, 32), 7, 3, True),
        ((2, 7, 10, 1, 32), 7, 0, False),
        ((1, 19, 20, 1, 32), 12, 6, True),
        ((1, 20, 19, 1, 9), 18, 1, True),  # more than one block of queries and tile of keys
    ],
)
def test_accuracy_with_a_shift_and_a_bias(kernels, dtype, shape, size, shift, padded):
    qkv, pads = inputs(shape, dtype, padded)
    options = pads | {"shift": shift, "bias": 3 * randn(shape[3], size**2, size**2, dtype=dtype)}
    assert_accurate(ops.window_attention, reference.window_attention, *qkv, size, **options)


@settings(max_examples=15)
@given(shifted(11), st.sampled_from([5, 32, 64]), st.booleans(), st.booleans(), st.sampled_from(FLOATS))
def test_any_shift(kernels, geometry, dim, padded, biased, dtype):
    sides, size, shift = geometry
    qkv, pads = inputs((1, *sides, 2, dim), dtype, padded)
    options = pads | {"shift": shift, "bias": randn(2, size**2, size**2) if biased else None}
    assert_accurate(ops.window_attention, reference.window_attention, *qkv, size, **options)


def test_a_bias_hides_keys_and_a_query_that_sees_none_gives_zeros(backend, dtype):
    (q, k, v), _ = inputs((1, 7, 7, 1, 32), dtype)
    bias = torch.eye(49).flip(0).log()[None]  # each token sees the opposite one
    bias[0, [3, 48]] = -torch.inf
    wanted = v.flip(1, 2)
    wanted[0, [0, 6], [3, 6]] = 0
    torch.testing.assert_close(ops.window_attention(q, k, v, 7, bias=bias), wanted, rtol=0, atol=0)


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
        (ValueError, "shift must be 0 to 1, below window_size, not 2", (q, k, v, 2), {"shift": 2}),
        (ValueError, "shift must be 0 to 1", (q, k, v, 2), {"shift": -1}),
        (ValueError, r"bias must have shape \[2, 4, 4\]", (q, k, v, 2), {"bias": torch.zeros(1, 2, 4, 4)}),
        (TypeError, "bias must be torch.float32", (q, k, v, 2), {"bias": torch.zeros(2, 4, 4).bool()}),
        (ValueError, "with a bias, window_size must be 1 to 64", (q, k, v, 65), {"bias": torch.zeros(1)}),
        (ValueError, "head size of q must be 1 to 256", (wide, wide, wide, 2), {}),
        (ValueError, "both or neither", (q, k, v, 2), {"pad_key": pads["pad_key"]}),
        (ValueError, "pad_value must have shape", (q, k, v, 2), pads | {"pad_value": torch.zeros(8)}),
        (ValueError, "must be finite", (q, k, v, 2), {"softmax_scale": float("nan")}),
        (ValueError, "one device", (q, k.to("meta"), v, 2), {}),
    ]:
        with pytest.raises(error, match=message):
            ops.window_attention(*args, **options)
