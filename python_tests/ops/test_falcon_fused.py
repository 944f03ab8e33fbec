import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from python_tests.accuracy import assert_accurate, assert_same_gradients, randn
from visionkern import masks
from visionkern import reference as public
from visionkern.ops import falcon
from visionkern.reference import falcon as reference

dtypes = st.sampled_from([torch.float32, torch.bfloat16, torch.float16])
few = settings(max_examples=20)


@few
@given(st.integers(0, 4), st.sampled_from([1, 7, 64, 130, 1024, 1100]), dtypes, *[st.booleans()] * 3)
def test_add_rms_norm(kernels, rows, channels, dtype, added, weighted, aligned):
    x, residual = (randn(rows, channels, dtype=dtype, aligned=aligned) for _ in range(2))
    weight = randn(channels, dtype=dtype, aligned=aligned) if weighted else None
    assert_accurate(falcon.add_rms_norm, reference.add_rms_norm, x, residual if added else None, weight, 1e-5)


@few
@given(st.integers(0, 3), st.sampled_from([1, 3, 8, 13, 40, 1028]), dtypes, st.booleans())
def test_squared_relu_gate(kernels, rows, channels, dtype, aligned):
    x = randn(rows, 2 * channels, dtype=dtype, aligned=aligned)
    assert_accurate(falcon.squared_relu_gate, reference.squared_relu_gate, x)


def test_the_gate_is_the_even_channel_and_keeps_a_nan(backend):
    got = falcon.squared_relu_gate(torch.tensor([[2, 3, -2, 3, math.nan, 1]]))
    torch.testing.assert_close(got, torch.tensor([[12, 0, math.nan]]), equal_nan=True)


def test_gradients():
    assert_same_gradients(
        falcon.add_rms_norm, reference.add_rms_norm, *torch.randn(2, 3, 9), torch.randn(9), 0.1
    )
    assert_same_gradients(falcon.squared_relu_gate, reference.squared_relu_gate, torch.randn(3, 8))


@few
@given(
    st.integers(1, 5),
    st.sampled_from([(1, 1), (4, 2), (6, 2)]),
    st.sampled_from([4, 20, 64, 128, 256]),
    dtypes,
    st.booleans(),
)
def test_rotate_qkv(kernels, tokens, heads, dim, dtype, by_head):
    angles = torch.randn(tokens, heads[0] if by_head else 1, dim // 2) * 9
    turns, slots = torch.stack([angles.cos(), angles.sin()], 3).flatten(2), torch.randperm(7)[:tokens] - 1

    def with_caches(op):
        def run(qkv, *caches):
            caches = [x.clone() for x in caches]
            return op(qkv, turns, *caches, slots, 1e-6), *caches

        return run

    qkv, caches = (
        randn(tokens, heads[0] + 2 * heads[1], dim, dtype=dtype),
        [torch.randn(2, 3, n, dim) for n in heads],
    )
    assert_accurate(
        *map(with_caches, (falcon.rotate_qkv, reference.rotate_qkv)), qkv, *(x.to(dtype) for x in caches)
    )


def test_a_slot_outside_the_cache_is_never_written(backend):
    caches = [torch.zeros(3, 2, 1, 4) for _ in range(2)]
    try:
        falcon.rotate_qkv(
            torch.ones(1, 3, 4), torch.ones(1, 1, 4), *(x[:2] for x in caches), torch.tensor([4]), 0.0
        )
    except ValueError as error:
        assert "4 slots" in str(error)
    else:
        assert "emulated" in backend or backend == "cuda"
    assert not any(x.any() for x in caches)


@few
@given(st.integers(0, 9), st.sampled_from([5, 64, 200]), dtypes, st.booleans())
def test_merged_halves_are_attention_over_all(kernels, cut, dim, dtype, aligned):
    q, k, v = torch.randn(3, 9, 3, dim)
    a, b, whole = (
        public.hybrid_attention(q, k[part], v[part], masks.full([0, 9], [0, len(k[part])]), return_lse=True)
        for part in (slice(cut), slice(cut, None), slice(None))
    )
    torch.testing.assert_close(falcon.merge_attention(*a, *b), whole[0], rtol=0, atol=2e-6)
    x, y = (randn(9, 3, dim, dtype=dtype, aligned=aligned) for _ in range(2))
    b[1][0] = -math.inf
    assert_accurate(falcon.merge_attention, reference.merge_attention, x, a[1], y, b[1])


@settings(max_examples=30)
@given(st.sampled_from([2, 7, 300, 1024]), st.integers(0, 150), st.sampled_from([0, 0.01, 0.2, 1]), dtypes)
def test_choose_boxes(kernels, bins, positions, distance, dtype):
    centres, sizes = randn(2, 3, 2, bins, dtype=dtype).mul_(3).round_()  # many ties
    centres[1, 0, ::2], centres[2, 1] = math.nan, -math.inf
    tokens, earlier = torch.randint(4, (3, positions)).int(), torch.rand(3, positions, 3)[..., :2]
    earlier[0, :3] = centres[0].argmax(1) / bins
    args = (
        centres,
        sizes,
        tokens,
        earlier,
        torch.randint(-1, positions + 2, (3,)).int(),
        torch.full((3,), distance).float(),
        2,
    )
    torch.testing.assert_close(falcon.choose_boxes(*args), reference.choose_boxes(*args), rtol=1e-6, atol=0)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: falcon.squared_relu_gate(x(2, 5)), "cannot have 5 channels"),
        (
            lambda x: falcon.rotate_qkv(x(1, 3, 6), x(1, 1, 6), *x(2, 1, 1, 1, 6), x(1).int(), 0.0),
            "multiple of 4",
        ),
        (
            lambda x: falcon.rotate_qkv(x(1, 4, 4), x(1, 1, 4), *x(2, 1, 1, 1, 4), x(1).int(), 0.0),
            "qkv must have",
        ),
        (
            lambda x: falcon.choose_boxes(*x(2, 1, 2, 1), x(1, 1).int(), x(1, 1, 2), x(1).int(), x(1), 0),
            "2 to",
        ),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call(torch.zeros)
