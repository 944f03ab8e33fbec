"""Large outputs lie in recycled blocks, which no two live tensors may share."""

import gc
import pickle
from concurrent.futures import ThreadPoolExecutor

import torch
from hypothesis import given
from hypothesis import strategies as st

from visionkern import _C
from visionkern.ops.processors import recycled


def test_a_block_comes_back_only_after_its_last_view():
    _C.release_memory()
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
