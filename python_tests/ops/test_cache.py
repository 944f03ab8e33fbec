import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from python_tests.accuracy import randn
from visionkern import ops


def caches(page_size=4, dim=8, dtype=torch.float32):
    return randn(6, page_size, 2, dim, dtype=dtype), randn(6, page_size, 3, dim + 1, dtype=dtype)


def assert_only_the_view_holds_numbers(cache):
    assert int((~cache._base.isnan()).sum()) == cache.numel()


@given(st.integers(1, 9), st.integers(1, 40), st.data())
def test_append_writes_its_slots_and_nothing_else(backend, dtype, page_size, dim, data):
    both = caches(page_size, dim, dtype)
    slots = data.draw(st.lists(st.integers(-1, 6 * page_size - 1), unique=True))
    new = [randn(len(slots), *cache.shape[2:], dtype=dtype) for cache in both]
    wanted = [cache.clone() for cache in both]
    for cache, rows in zip(wanted, new, strict=True):
        for slot, row in zip(slots, rows, strict=True):
            if slot >= 0:
                cache[divmod(slot, page_size)] = row
    ops.append_kv(*new, *both, torch.tensor(slots, dtype=torch.int64))
    for cache, expected in zip(both, wanted, strict=True):
        assert torch.equal(cache, expected)
        assert_only_the_view_holds_numbers(cache)


@pytest.mark.parametrize(("source", "target"), [([0, 0, 5], [1, 2, 3]), ([2], [2]), ([], [])])
def test_copy_pages(backend, dtype, source, target):
    both = caches(dtype=dtype)
    order = [source[target.index(page)] if page in target else page for page in range(6)]
    wanted = [cache[order] for cache in both]
    ops.copy_pages(*both, torch.tensor(source, dtype=torch.int32), torch.tensor(target, dtype=torch.int32))
    for cache, expected in zip(both, wanted, strict=True):
        assert torch.equal(cache, expected)
        assert_only_the_view_holds_numbers(cache)


def test_a_refused_call_writes_nothing(cpu_backend):
    both = caches()
    before = [cache.clone() for cache in both]
    k, v = (torch.zeros(2, *cache.shape[2:]) for cache in both)
    for slots, message in ([0, 24], "24 slots"), ([0, -2], "-2"), ([3, 3], "twice"):
        with pytest.raises(ValueError, match=message):
            ops.append_kv(k, v, *both, torch.tensor(slots))
    for source, target in ([0, 1], [2, 6]), ([0, -1], [2, 3]), ([0, 1], [1, 2]), ([0, 1], [2, 2]):
        with pytest.raises(ValueError, match="page"):
            ops.copy_pages(*both, torch.tensor(source), torch.tensor(target))
    with pytest.raises(TypeError, match=r"k must be torch\.float32"):
        ops.append_kv(k.half(), v, *both, torch.tensor([0, 1]))
    with pytest.raises(ValueError, match="contiguous"):
        ops.append_kv(k[..., ::2], v, both[0][..., ::2], both[1], torch.tensor([0, 1]))
    assert all(map(torch.equal, both, before))


def test_autograd_notices_a_cache_that_changed_since_it_was_read():
    k, v = torch.randn(2, 1, 4, 1, 8)
    q, zero = torch.randn(1, 1, 8, requires_grad=True), torch.tensor([0])
    out = ops.paged_attention(q, k, v, zero[None], zero + 4)
    ops.append_kv(q, q, k, v, zero)
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        out.sum().backward()
