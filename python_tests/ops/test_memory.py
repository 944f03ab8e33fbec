"""Large outputs lie in recycled blocks, which no two live tensors may share."""

import gc
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from visionkern import ops
from visionkern.ops.memory import recycled, release


def test_a_block_comes_back_only_after_its_last_view():
    release()
    first = recycled(torch.empty(1 << 18)).fill_(1)
    address, view = first.data_ptr(), first[5:]
    del first
    gc.collect()
    other = recycled(torch.empty(1 << 18)).fill_(2)
    assert other.data_ptr() != address and (view == 1).all()
    assert torch.equal(pickle.loads(pickle.dumps(view)), view)
    del view
    assert recycled(torch.empty(1 << 18)).data_ptr() == address


@given(st.lists(st.integers(100_000, 700_000), max_size=12))
def test_live_tensors_keep_their_values_across_threads(sizes):
    def fill(mark):
        made = [recycled(torch.empty(size, dtype=torch.int32)).fill_(mark) for size in sizes]
        return made[::2]

    with ThreadPoolExecutor(3) as pool:
        kept = list(pool.map(fill, range(4)))
    assert all((x == mark).all() for mark, tensors in enumerate(kept) for x in tensors)


def test_the_layout_is_kept():
    fresh = torch.empty(64, 32, 16, 16, dtype=torch.bfloat16, memory_format=torch.channels_last)
    made = recycled(fresh)
    assert (made.shape, made.stride(), made.dtype) == (fresh.shape, fresh.stride(), fresh.dtype)


def test_an_ops_output_can_be_resized():
    x = torch.randn(1, 64, 64, 2, 32)
    for _ in range(2):  # the second is recycled
        out = ops.window_attention(x, x, x, 8)
        values = out.flatten().clone()
        assert torch.equal(out.resize_(2 * len(values))[: len(values)], values)
        assert out.untyped_storage().resize_(0).nbytes() == 0
        ops.window_attention(x, x, x, 8)


@pytest.mark.parametrize("keep", [torch.Tensor.untyped_storage, torch.Tensor.numpy, torch.Tensor.__dlpack__])
def test_a_block_that_is_held_in_any_way_is_not_used_again(keep):
    first = recycled(torch.empty(1 << 18))
    address, kept = first.data_ptr(), keep(first)
    del first
    assert kept is not None and recycled(torch.empty(1 << 18)).data_ptr() != address


def test_a_block_that_another_process_may_have_is_not_used_again():
    recycled(torch.empty(1 << 18)).share_memory_()
    assert not recycled(torch.empty(1 << 18)).is_shared()
