import torch
from hypothesis import given
from hypothesis import strategies as st

from visionkern.engine.features import FeatureCache

LIKE = torch.empty(0)


@given(st.lists(st.integers(1, 12), max_size=40), st.integers(0, 30), st.sampled_from([0, 20]))
def test_it_keeps_to_its_budgets_and_gives_back_what_it_was_given(sizes, budget, host_budget):
    cache = FeatureCache(budget, host_budget)
    for size in sizes:
        wanted = torch.full((size,), size, dtype=torch.uint8)
        assert torch.equal(cache.fetch(size, lambda wanted=wanted: (wanted,), LIKE)[0], wanted)
        assert cache.bytes[0] <= budget and cache.bytes[1] <= host_budget


def computed(cache, keys):
    seen = []
    for key in keys:
        cache.fetch(key, lambda key=key: seen.append(key) or (torch.zeros(100 if key == "!" else 1),), LIKE)
    return "".join(seen)


def test_the_least_recent_goes_first_to_the_host_and_then_for_good():
    assert computed(FeatureCache(8, 0), "abac!ab") == "abc!b"
    assert computed(FeatureCache(8, 4), "abacabdc") == "abcdc"
