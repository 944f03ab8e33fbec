"""What the kernels on tensor cores read and multiply, as the emulator counts it."""

import pytest
import torch

from visionkern import _emulator, masks, ops
from visionkern.ops import backend, fused


@pytest.fixture(params=["emulated_sm75", "emulated_sm86"], autouse=True)
def card(request):
    with backend.use(request.param):
        yield


def on_a_t4():
    return backend.current() == "emulated_sm75"


def counted(op, *args, **options):
    op(*args, **options)  # the first use checks the kernel
    _emulator.start_counting()
    op(*args, **options)
    counts = _emulator.stop_counting()
    assert counts["products"] and not counts["bank_conflicts"]
    return counts


def reads(counts, *tensors):
    """How many times each tensor is read."""
    return [counts["bytes_read"][x.data_ptr()] / x.nbytes for x in tensors]


def randn(*shape):
    return torch.randn(shape).to(torch.float16 if on_a_t4() else torch.bfloat16)


def test_davits_windows_read_a_fused_qkv_once_and_in_place():
    q, k, v = randn(1, 24, 20, 3, 2, 32).unbind(3)
    counts = counted(ops.window_attention, q, k, v, 12)
    assert reads(counts, q, k, v) == [1, 1, 1] and counts["launches"] == 1


@pytest.mark.parametrize("dim", [32, 64, 128])
def test_channel_attention_reads_everything_once(dim):
    q, k, v = randn(1, 600, 3, 2, dim).unbind(2)
    assert reads(counted(ops.channel_attention, q, k, v), q, k, v) == [1, 1, 1]


def test_keys_twice_as_wide_as_their_values_are_read_once():
    q, k, v, mask = randn(64, 1, 64), randn(192, 1, 64), randn(192, 1, 32), torch.rand(64, 20) < 0.5
    counts = counted(ops.hybrid_attention, q, k, v, masks.full([0, 64], [0, 192]), key_mask=mask)
    assert reads(counts, q, k, v) == [1, 1, 1]


@pytest.mark.parametrize("dim", [32, 64, 128])
def test_hybrid_attention_skips_the_tiles_that_no_query_sees(dim):
    qkv, ends = randn(3, 512, 1, dim), torch.arange(1, 513)
    each = 16 * 8 * (8 if on_a_t4() else 16)  # multiplications in an instruction

    def matmuls(ranges):
        return counted(ops.hybrid_attention, *qkv, ranges)["products"] / (2 * 512 * 512 * dim / each)

    assert matmuls(masks.full([0, 512], [0, 512])) == 1
    assert matmuls(masks.full([0, 128, 512], [0, 256, 512])) == 0.5
    assert matmuls(torch.tensor([[[0, 64], [448, 512]]]).expand(512, 2, 2)) == 0.25
    assert matmuls(torch.stack([0 * ends, ends], 1)[:, None]) <= 0.625


@pytest.mark.parametrize("dim", [32, 64, 128])
@pytest.mark.parametrize(
    ("heads", "queries"), [((2, 2, 2), 3), ((8, 2, 2), 4), ((4, 4, 2), 1), ((8, 1, 4), 2)]
)
def test_decoding_reads_a_page_once_for_all_its_heads_and_queries(heads, queries, dim):
    k, v = (randn(20, 15, count, dim) for count in heads[1:])
    tables = torch.randperm(20)[None], torch.tensor([300])
    counts = counted(
        ops.paged_attention,
        randn(queries, heads[0], dim),
        k,
        v,
        *tables,
        cu_seqlens_q=torch.tensor([0, queries]),
    )
    assert reads(counts, k, v) == [1, 1]


def test_a_gemv_reads_its_weight_once():
    weight = randn(64, 512)
    assert reads(counted(fused.few_row_linear, randn(24, 512), weight, None, "none"), weight) == [1]
