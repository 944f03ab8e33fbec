"""What holds for the CUDA kernels alone."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from python_tests.accuracy import randn
from python_tests.backends import Ferry
from python_tests.ops import test_hybrid_attention as hybrid
from python_tests.ops import test_paged_attention as paged
from visionkern import masks, ops, reference
from visionkern.ops import fused
from visionkern.ops.cases import all_cases
from visionkern.ops.kernel import as_tuple
from visionkern.ops.registry import names_on

WILD = st.sampled_from(
    [-(2**40), -(2**31), -2, -1, 2**31 - 1, 2**31, 2**32, 2**32 + 1, 2**63 - 1]
) | st.integers(0, 400)


def assert_spoiled(got, clean, rows):
    """These rows are NaN, and the others are as they were."""
    spoiled = torch.zeros(len(got[0]), dtype=torch.bool)
    spoiled[rows] = True
    for ours, wanted in zip(got, clean, strict=True):
        assert ours[spoiled].isnan().all()
        torch.testing.assert_close(ours[~spoiled], wanted[~spoiled])


@pytest.mark.parametrize("bad", [[0, 101], [-1, 2], [3, 2], [0, 2**32 + 1], [85, 95]])
def test_bad_ranges_spoil_their_own_rows(cuda_kernels, dtype, bad):
    qkv, ranges = hybrid.inputs(70, 100, dtype=dtype), torch.tensor([[[0, 80], [90, 100]]]).repeat(70, 1, 1)
    clean = ops.hybrid_attention(*qkv, ranges, return_lse=True)
    ranges[5, 0] = torch.tensor(bad)
    assert_spoiled(ops.hybrid_attention(*qkv, ranges, return_lse=True), clean, 5)


@pytest.mark.parametrize("queries", [8, 40])
def test_bad_tables_spoil_the_rows_that_read_them(cuda_kernels, dtype, queries):
    (q, k, v, table, lengths), options = paged.inputs([20, 292, 33], [1, queries, 2], dtype=dtype)
    tables = {"block_table": table, "cache_seqlens": lengths, "prefix_lens": 0 * lengths, **options}

    def attend(name=None, place=None, value=None):
        given = {name: x.long() for name, x in tables.items()}
        if name:
            given[name][place] = value
        return ops.paged_attention(q, k, v, **given, return_lse=True)

    clean, middle = attend(), slice(1, 1 + queries)
    for page in -1, len(k), 2**32:
        assert_spoiled(attend("block_table", (1, 18), page), clean, slice(queries - 3, queries + 1))
    assert_spoiled(attend("block_table", (1, 0), -1), clean, middle)
    assert_spoiled(attend("cache_seqlens", 1, -1), clean, middle)
    assert_spoiled(attend("cache_seqlens", 1, 16 * table.shape[1] + 1), clean, middle)
    assert_spoiled(attend("prefix_lens", 1, -1), clean, middle)
    for place, start in (0, 1), (1, queries + 2), (3, queries + 2), (3, 2**33):
        assert_spoiled(attend("cu_seqlens_q", place, start), clean, slice(None))


@settings(max_examples=40)
@given(st.data(), st.sampled_from([torch.float32, torch.float16]))
def test_wild_tables_give_nan_just_where_the_reference_refuses(cuda_kernels, data, dtype):
    (q, k, v, *tables), options = paged.inputs([70, 100], [3, 20], 50, dtype=dtype)
    k, v = k.nan_to_num(), v.nan_to_num()
    given = [x.long() for x in (*tables, options["cu_seqlens_q"], 0 * tables[1])]
    for x in data.draw(st.lists(st.sampled_from(given), min_size=1, max_size=2)):
        x.view(-1)[data.draw(st.integers(0, x.numel() - 1))] = data.draw(WILD)
    args, options = (q, k, v, *given[:2]), {"cu_seqlens_q": given[2], "prefix_lens": given[3]}
    got = ops.paged_attention(*args, **options)
    try:
        wanted = reference.paged_attention(*args, **options)
    except ValueError:
        assert got.isnan().any() or (given[2].diff() == 0).any()
    else:
        torch.testing.assert_close(got, wanted, rtol=0, atol=4e-3)


def test_bad_slots_and_pages_are_skipped(cuda_kernels, dtype):
    caches, rows = randn(2, 3, 4, 2, 8, dtype=dtype), randn(5, 2, 8, dtype=dtype)
    wanted = caches._base.clone()
    ops.append_kv(rows, rows, *caches, torch.tensor([-2, 12, 2**32, -(2**63), 2**63 - 1]))
    ops.copy_pages(*caches, torch.tensor([0, -1, 3, 2**32]), torch.tensor([3, 1, 2, 1]))
    torch.testing.assert_close(caches._base, wanted, rtol=0, atol=0, equal_nan=True)


def test_offsets_past_32_bits(gpu):
    memory = torch.empty(2**32 + 2**20, dtype=torch.float16, device=gpu)  # a CPU backs only what is touched
    near = torch.randn(3, 2, 32).to(gpu, torch.float16)
    far = memory.as_strided(near.shape, (2**31 + 64, 32, 1)).copy_(near)
    pages, ranges = torch.tensor([[2, 0, 1]], device=gpu), masks.full([0, 3], [0, 3]).to(gpu)
    starts, gains = torch.tensor([0, 3], device=gpu), near[0].flatten()

    def finished(y):
        fused.epilogue(out := y.new_empty(y.shape), y, None, None, y, y, "silu")
        return out

    def everything(x):
        rows, cache = x.flatten(1), x[:, None]
        return [
            ops.window_attention(*[x[None, :, None]] * 3, 12),
            ops.channel_attention(*[x[None]] * 3),
            ops.hybrid_attention(x, x, x, ranges),
            ops.hybrid_attention(*[x[..., :20]] * 3, ranges),
            ops.paged_attention(x, cache, cache, pages, starts[1:], cu_seqlens_q=starts),
            fused.add_norm(rows, rows, gains, gains, 1e-5),
            fused.conv_norm(
                rows[None, :, None], gains.repeat(9).view(64, 1, 3, 3), gains, gains, gains, 1e-5
            ),
            fused.few_row_linear(rows, rows, None, "none"),
            finished(x[:, None]),
            fused.top_tokens(rows, pages.T, 2),
        ]

    torch.testing.assert_close(everything(far), everything(near), rtol=0, atol=0)
    ops.append_kv(-near[:1], -near[:1], far[:, None, :], near.clone()[:, None], pages[0, :1])
    ops.copy_pages(far[:, None], near.clone()[:, None], pages[0, :1], pages[0, 2:])
    assert torch.equal(far[1:], -near[[0, 0]])


def run_samples(name, device, run=lambda call: call()):
    """The outputs and the arguments of each sample, in the op's narrowest dtype."""
    cases, outcomes = all_cases()[name], []
    for sample in cases.samples(cases.dtypes[-1]):
        args = [x.to(device, copy=True) if torch.is_tensor(x) else x for x in sample]
        results = run(lambda args=args: getattr(torch.ops.visionkern, name)(*args))
        outcomes.append([*as_tuple(results), *filter(torch.is_tensor, args)])
    return outcomes


@pytest.mark.parametrize("name", names_on("cuda"))
def test_a_call_repeats_to_the_bit(gpu, name):
    first = run_samples(name, gpu)
    for _ in range(2 if gpu == "cpu" else 50):
        torch.testing.assert_close(run_samples(name, gpu), first, rtol=0, atol=0)


@pytest.mark.parametrize("name", names_on("cuda"))
def test_a_call_can_be_captured(name, real_gpu):
    """A capture fails on any wait, any allocation outside torch, and any launch on the default stream."""

    def replayed(call):
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            results = call()
        graph.replay()
        torch.cuda.synchronize()
        return results

    wanted = run_samples(name, real_gpu)
    torch.testing.assert_close(run_samples(name, real_gpu, replayed), wanted, rtol=0, atol=0)


@pytest.mark.parametrize("name", names_on("cuda"))
def test_the_ferry_changes_nothing(name):
    with Ferry("cpu"):
        carried = run_samples(name, "cpu")
    torch.testing.assert_close(carried, run_samples(name, "cpu"), rtol=0, atol=0)
