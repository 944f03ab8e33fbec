from itertools import accumulate

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from python_tests.accuracy import assert_accurate, assert_same_gradients, narrow_dtypes, randn, tuned_sizes
from visionkern import ops, reference


def inputs(lengths, queries, page_size=16, heads=(2, 2, 2), dims=(32, 32), dtype=torch.float32):
    """Shuffled pages. Unused slots hold NaN, and unused table entries a page that does not exist."""
    counts = [-(-length // page_size) for length in lengths]
    pages = torch.randperm(sum(counts) + 1)[1:].split(counts)
    k, v = (
        randn(sum(counts) + 1, page_size, h, dim, dtype=dtype) for h, dim in zip(heads[1:], dims, strict=True)
    )
    table = torch.full((len(lengths), max(counts, default=0) + 1), -7, dtype=torch.int32)
    for row, own, length in zip(table, pages, lengths, strict=False):
        row[: len(own)] = own
        if length % page_size:
            k[own[-1], length % page_size :] = v[own[-1], length % page_size :] = torch.nan
    q = randn(sum(queries), heads[0], dims[0], dtype=dtype)
    starts = torch.tensor([0, *accumulate(queries)], dtype=torch.int32)
    return [q, k, v, table, torch.tensor(lengths, dtype=torch.int32)], {"cu_seqlens_q": starts}


def test_the_reference_is_sdpa_on_the_gathered_pages():
    (q, k, v, table, lengths), options = inputs([11], [6], 4, dtype=torch.float64)
    keys, values = (x[table[0, :3]].flatten(0, 1)[:11].transpose(0, 1) for x in (k, v))
    visible = torch.arange(11) < torch.tensor([8, 8, 8, 9, 10, 11])[:, None]
    wanted = F.scaled_dot_product_attention(q.transpose(0, 1), keys, values, visible).transpose(0, 1)
    got = reference.paged_attention(q, k, v, table, lengths, prefix_lens=torch.tensor([8]), **options)
    torch.testing.assert_close(got, wanted)


@pytest.mark.parametrize(
    ("page_size", "heads", "dims"),
    [
        (16, (4, 4, 4), (64, 64)),
        (128, (8, 2, 1), (128, 128)),
        (1, (2, 1, 2), (32, 32)),
        (7, (3, 3, 1), (19, 256)),
    ],
)
def test_decode_beams_and_prefill_in_one_call(kernels, dtype, page_size, heads, dims):
    args, options = inputs([300, 0, 1, 129, 200, 40], [1, 1, 1, 3, 150, 0], page_size, heads, dims, dtype)
    options |= {"prefix_lens": torch.tensor([0, 0, 0, 129, 120, 0]), "sinks": torch.randn(heads[0])}
    assert_accurate(ops.paged_attention, reference.paged_attention, *args, **options, return_lse=True)


@given(
    st.lists(st.tuples(st.integers(0, 300), st.integers(0, 12), st.integers(0, 320)), max_size=4),
    st.integers(1, 40),
    st.integers(1, 70),
)
def test_any_lengths(kernels, sequences, page_size, dim):
    lengths, queries, prefixes = ([sequence[i] for sequence in sequences] for i in range(3))
    args, options = inputs(lengths, queries, page_size, (4, 2, 4), (dim, 71 - dim))
    options |= {"prefix_lens": torch.tensor(prefixes, dtype=torch.int64), "return_lse": True}
    assert_accurate(ops.paged_attention, reference.paged_attention, *args, **options)


@given(
    st.lists(st.tuples(st.integers(0, 600), st.integers(0, 20), st.integers(0, 600)), min_size=1, max_size=3),
    st.integers(1, 70),
    st.sampled_from([(1, 1, 1), (4, 4, 2), (4, 1, 4), (6, 2, 3), (8, 1, 2), (20, 1, 1)]),
    tuned_sizes,
    narrow_dtypes,
)
def test_any_lengths_with_tuned_heads(kernels, sequences, page_size, heads, dim, dtype):
    lengths, queries, prefixes = zip(*sequences, strict=True)
    args, options = inputs(lengths, queries, page_size, heads, (dim, dim), dtype)
    options |= {"prefix_lens": torch.tensor(prefixes), "return_lse": True}
    assert_accurate(ops.paged_attention, reference.paged_attention, *args, **options)


@pytest.mark.parametrize("keys", [8191, 8192, 10300])
def test_long_keys(kernels, dtype, keys):
    args, _ = inputs([keys, 5], [1, 1], 64, (1, 1, 1), dtype=dtype)
    assert_accurate(ops.paged_attention, reference.paged_attention, *args, return_lse=True)


def test_one_query_each_by_default_and_zeros_for_no_keys(backend):
    args, options = inputs([5, 0], [1, 1])
    out = ops.paged_attention(*args)
    assert torch.equal(out, ops.paged_attention(*args, **options))
    assert out[0].any() and not out[1].any()


def test_huge_logits(kernels, dtype):
    (_, k, v, table, lengths), _ = inputs([512], [1], dims=(64, 64), dtype=dtype)
    page = table[0, 20]
    assert torch.equal(ops.paged_attention(k[page, 3:4] * 100, k * 100, v, table, lengths), v[page, 3:4])


@pytest.mark.parametrize("queries", [1, 3, 40])
def test_a_sequence_is_the_same_in_any_batch(kernels, dtype, queries):
    (q, k, v, table, lengths), options = inputs(
        [900, 333, 70], [2, queries, 20], heads=(4, 4, 2), dtype=dtype
    )
    rows, starts = slice(2, 2 + queries), torch.tensor([0, queries])
    alone = ops.paged_attention(q[rows], k, v, table[1:2], lengths[1:2], cu_seqlens_q=starts)
    assert torch.equal(ops.paged_attention(q, k, v, table, lengths, **options)[rows], alone)


def test_gradients_add_up_on_shared_pages():
    (q, k, v, table, lengths), options = inputs([8, 12], [2, 3], 4, (4, 2, 1), (8, 5))
    table[1, 0] = table[0, 0]
    options |= {"sinks": torch.randn(4), "return_lse": True}
    assert_same_gradients(ops.paged_attention, reference.paged_attention, q, k, v, table, lengths, **options)


def test_mistakes_are_named(cpu_backend):
    (q, k, v, table, lengths), _ = inputs([20, 3], [1, 1])
    for error, message, args, options in [
        (ValueError, "block_table.* has 4 pages", (q, k, v, table + 4, lengths), {}),
        (ValueError, "block_table.*-7", (q, k, v, table, lengths + 16), {}),
        (ValueError, "cache_seqlens", (q, k, v, table, lengths + 100), {}),
        (ValueError, "cache_seqlens", (q, k, v, table, -lengths), {}),
        (ValueError, "cu_seqlens_q", (q, k, v, table, lengths), {"cu_seqlens_q": torch.tensor([0, 3, 2])}),
        (ValueError, "cu_seqlens_q", (q, k, v, table, lengths), {"cu_seqlens_q": torch.tensor([0, 1, 3])}),
        (ValueError, "prefix_lens", (q, k, v, table, lengths), {"prefix_lens": -lengths}),
        (ValueError, r"q must have shape \[2,", (q[:1], k, v, table, lengths), {}),
        (ValueError, "v_cache must have shape", (q, k, v[:, :8], table, lengths), {}),
        (TypeError, "q must be torch.float32", (q.half(), k, v, table, lengths), {}),
    ]:
        with pytest.raises(error, match=message):
            ops.paged_attention(*args, **options)
