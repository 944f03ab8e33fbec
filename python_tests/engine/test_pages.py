import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from visionkern import ops
from visionkern.engine.pages import CacheLayout, PagePool, pages_for, slots_of

LAYOUT = CacheLayout(2, 1, 1, 1, torch.float32, torch.device("cpu"))


@given(st.lists(st.tuples(st.booleans(), st.integers(1, 40)), max_size=100))
def test_every_holder_keeps_its_own_tokens_and_no_page_leaks(actions):
    pool, holders, written = PagePool(LAYOUT, 400), [], 0
    for release, count in actions:
        if release and holders:
            pool.release(holders.pop(count % len(holders))[0])
            pool.trim()
            continue
        pages, values = pool.take(pages_for(count)), torch.arange(written, written := written + count).float()
        for layer, caches in enumerate(pool.by_slot):
            ops.append_kv(
                values.view(-1, 1, 1),
                (layer - values).view(-1, 1, 1),
                *caches,
                torch.tensor(slots_of(pages)[:count]),
            )
        holders.append((pages, values))
    for pages, values in holders:
        for layer, (k, v) in enumerate(pool.layers):
            assert torch.equal(k[pages].flatten()[: len(values)], values)
            assert torch.equal(v[pages].flatten()[: len(values)], layer - values)
        pool.release(pages)
    assert pool.free_pages == 400


def test_trimming_spares_the_pages_in_use():
    pool = PagePool(CacheLayout(6, 16, 8, 128, torch.float32, torch.device("cpu")), 100)
    kept, freed = pool.take(37), pool.take(63)
    for part in pool.memory:
        part.fill_(1)
    pool.release(freed)
    pool.trim()
    assert all(part[:, kept].all() for part in pool.memory) and pool.take(63) == freed


def test_running_out_is_an_error():
    with pytest.raises(MemoryError, match=r"3 pages .* and 2 are free"):
        PagePool(LAYOUT, 2).take(3)
