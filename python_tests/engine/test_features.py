import torch
from hypothesis import given
from hypothesis import strategies as st

from visionkern.engine.features import FeatureCache


@given(st.lists(st.integers(1, 12), max_size=40), st.integers(0, 30))
def test_it_keeps_to_its_budget_and_gives_back_what_it_was_given(sizes, budget):
    cache = FeatureCache(budget)
    for size in sizes:
        wanted = torch.full((size,), size, dtype=torch.uint8)
        assert torch.equal(cache.fetch(size, lambda wanted=wanted: (wanted,))[0], wanted)
        assert cache.bytes <= budget


def test_the_least_recent_goes_first():
    cache, seen = FeatureCache(8), []
    for key in "abac!ab":
        cache.fetch(key, lambda key=key: seen.append(key) or (torch.zeros(100 if key == "!" else 1),))
    assert "".join(seen) == "abc!b"
