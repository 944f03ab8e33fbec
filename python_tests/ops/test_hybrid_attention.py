import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

from python_tests.accuracy import assert_accurate, assert_same_gradients, narrow_dtypes, randn, tuned_sizes
from visionkern import masks, ops, reference
from visionkern.ops import backend
from visionkern.reference.attention_backward import hybrid_attention_backward


def inputs(queries, keys, heads=(2, 2, 2), dims=(32, 32), dtype=torch.float32):
    shapes = (queries, heads[0], dims[0]), (keys, heads[1], dims[0]), (keys, heads[2], dims[1])
    return [randn(*shape, dtype=dtype) for shape in shapes]


def random_ranges(queries, keys, count=2):
    """Disjoint, in either order, and some of them empty."""
    ranges = torch.randint(keys + 1, (queries, 2 * count)).sort().values.view(queries, count, 2).int()
    ranges[::5, 0, 1] = ranges[::5, 0, 0]
    ranges[::3] = ranges[::3].flip(1)
    return ranges


def test_the_reference_is_sdpa_with_a_mask_and_a_zero_valued_sink():
    q, k, v = inputs(30, 20, (4, 2, 1), (8, 5), torch.float64)
    ranges, key_mask, sinks = random_ranges(30, 20), torch.rand(30, 4) < 0.5, torch.randn(4).double()
    bias = torch.full((4, 30, 21), -torch.inf).double()
    bias[..., 20] = sinks[:, None]
    for i, (first, last) in enumerate(ranges.tolist()):
        hidden = {last[1] - 4 + j for j in range(4) if not key_mask[i, j]}
        bias[:, i, [*range(*first), *(key for key in range(*last) if key not in hidden)]] = 0
    hk, hv = (F.pad(x.repeat_interleave(4 // x.shape[1], 1).transpose(0, 1), (0, 0, 0, 1)) for x in (k, v))
    out, lse = reference.hybrid_attention(q, k, v, ranges, sinks=sinks, key_mask=key_mask, return_lse=True)
    torch.testing.assert_close(
        out.transpose(0, 1), F.scaled_dot_product_attention(q.transpose(0, 1), hk, hv, bias)
    )
    torch.testing.assert_close(lse.T, (q.transpose(0, 1) @ hk.mT / 8**0.5 + bias).logsumexp(2))


@pytest.mark.parametrize("dims", [(32, 32), (64, 64), (128, 128), (64, 32), (256, 1), (21, 50)])
def test_packed_documents_with_images(kernels, dtype, dims):
    is_image = torch.zeros(500, dtype=torch.bool)
    is_image[3:170] = is_image[200:420] = True
    ranges = masks.hybrid(is_image, [0, 190, 190, 499, 500])
    qkv = inputs(500, 500, (4, 2, 1), dims, dtype)
    assert_accurate(
        ops.hybrid_attention, reference.hybrid_attention, *qkv, ranges, sinks=torch.randn(4), return_lse=True
    )


@given(
    st.integers(0, 320), st.integers(0, 320), st.integers(1, 40), st.sampled_from([1, 2]), st.integers(0, 200)
)
def test_any_ranges_and_key_mask(kernels, queries, keys, dim, count, masked):
    if backend.current() == "emulated_sm75":
        pytest.skip("in float32 both cards run one kernel")
    options = {"key_mask": torch.rand(queries, masked) < 0.6 if masked % 3 else None, "return_lse": True}
    qkv, ranges = inputs(queries, keys, dims=(dim, 41 - dim)), random_ranges(queries, keys, count)
    assert_accurate(ops.hybrid_attention, reference.hybrid_attention, *qkv, ranges, **options)


@given(
    st.integers(1, 200),
    st.integers(1, 320),
    tuned_sizes,
    narrow_dtypes,
    st.integers(0, 90),
    st.integers(0, 70),
)
def test_ranges_that_neighbours_nearly_share(kernels, queries, keys, dim, dtype, masked, spread):
    """So that there are whole tiles, skipped tiles and boundary tiles."""
    bounds = torch.randint(keys + 1, (4,)) + torch.randint(-spread, spread + 1, (queries, 4))
    ranges = bounds.clamp(0, keys).sort().values.view(queries, 2, 2)
    options = {"key_mask": torch.rand(queries, masked) < 0.6 if masked % 2 else None, "return_lse": True}
    qkv = inputs(queries, keys, (2, 1, 2), (dim, 32 if dim == 64 and spread % 2 else dim), dtype)
    assert_accurate(
        ops.hybrid_attention,
        reference.hybrid_attention,
        *qkv,
        ranges.flip(1) if masked % 3 else ranges,
        **options,
    )


def test_many_short_sequences(kernels):
    starts = [0, *torch.randint(1, 40, (60,)).cumsum(0).tolist(), 2500]
    qkv = inputs(2500, 2500, (1, 1, 1), dtype=torch.float16)
    ranges = masks.hybrid(torch.zeros(2500, dtype=torch.bool), starts)
    assert_accurate(ops.hybrid_attention, reference.hybrid_attention, *qkv, ranges)


def test_no_visible_key_gives_zeros(backend, dtype):
    ranges = torch.tensor([[[2, 2]], [[0, 3]], [[0, 3]]], dtype=torch.int32)
    key_mask = torch.tensor([[True] * 3, [False] * 3, [True] * 3])
    out, lse = ops.hybrid_attention(*inputs(3, 3, dtype=dtype), ranges, key_mask=key_mask, return_lse=True)
    assert not out[:2].any() and lse[:2].isneginf().all()
    assert out[2].any() and lse[2].isfinite().all()


def test_huge_logits(kernels, dtype):
    _, k, v = inputs(300, 300, dims=(64, 64), dtype=dtype)
    assert torch.equal(ops.hybrid_attention(k * 100, k * 100, v, masks.full([0, 300], [0, 300])), v)


@pytest.mark.parametrize("causal", [False, True])
def test_a_sequence_is_the_same_in_any_batch_and_untouched_by_its_neighbours(kernels, dtype, causal):
    q, k, v = inputs(700, 700, dtype=dtype)
    k[:37] = v[:37] = v[488:] = torch.nan

    def attend(rows, starts):
        is_image = torch.full((starts[-1],), not causal)
        return ops.hybrid_attention(q[rows], k[rows], v[rows], masks.hybrid(is_image, starts))

    assert torch.equal(attend(slice(None), [0, 37, 488, 700])[37:488], attend(slice(37, 488), [0, 451]))


@pytest.mark.parametrize("queries", [9, 300])
def test_gradients(queries):
    options = {"sinks": torch.randn(4), "key_mask": torch.rand(queries, 6) < 0.7, "return_lse": True}
    qkv, ranges = inputs(queries, 50, (4, 2, 1), (8, 5)), random_ranges(queries, 50)
    assert_same_gradients(ops.hybrid_attention, reference.hybrid_attention, *qkv, ranges, **options)
    assert_same_gradients(
        ops.hybrid_attention, reference.hybrid_attention, *qkv, random_ranges(queries, 50, 1)
    )


def test_the_gradients_reference_stores_no_square_matrix():
    sizes = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **kwargs or {})
            sizes.append(result.numel() if torch.is_tensor(result) else 0)
            return result

    q, k, v = inputs(4096, 4096, (1, 1, 1), (4, 4))
    with Watch():
        hybrid_attention_backward(q, q[..., 0], q, k, v, masks.full([0, 4096], [0, 4096]), None, None, None)
    assert 4096 < max(sizes) < 4096**2 / 10


def test_mistakes_are_named(cpu_backend):
    q, k, v = inputs(2, 5, (4, 2, 2))

    def ranges(*rows):
        return torch.tensor([rows] * 2)

    for error, message, args, options in [
        (ValueError, "key_ranges", (q, k, v, ranges([0, 6])), {}),
        (ValueError, "key_ranges", (q, k, v, ranges([-1, 2])), {}),
        (ValueError, "key_ranges", (q, k, v, ranges([3, 2])), {}),
        (ValueError, "key_ranges", (q, k, v, ranges([0, 2**32 + 1])), {}),
        (ValueError, "overlap", (q, k, v, ranges([0, 3], [2, 5])), {}),
        (ValueError, "1 or 2 ranges", (q, k, v, ranges([0, 1], [1, 2], [2, 3])), {}),
        (TypeError, "key_ranges must be torch.int32", (q, k, v, ranges([0, 1]).float()), {}),
        (ValueError, "3 heads, which must divide", (q, torch.zeros(5, 3, 32), v, ranges([0, 1])), {}),
        (ValueError, r"v must have shape \[5,", (q, k, v[:4], ranges([0, 1])), {}),
        (ValueError, r"sinks must have shape \[4\]", (q, k, v, ranges([0, 1])), {"sinks": torch.zeros(2)}),
        (
            TypeError,
            "key_mask must be torch.bool",
            (q, k, v, ranges([0, 1])),
            {"key_mask": torch.zeros(2, 1)},
        ),
    ]:
        with pytest.raises(error, match=message):
            ops.hybrid_attention(*args, **options)
