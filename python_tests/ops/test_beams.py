import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from visionkern.ops import beams
from visionkern.reference import beams as reference

TOKENS = 4  # so few that paths repeat and end


@st.composite
def states(draw):
    """Rules, scores, paths and cursors, of which some are vacant or out of range."""
    width, positions = draw(st.sampled_from([1, 2, 3, 5, 70])), draw(st.integers(1, 90))
    token = st.integers(-1, TOKENS - 1)
    counts = (
        st.integers(1, width),
        st.integers(1, positions + 1),
        st.integers(0, positions),
        st.integers(0, 4),
    )
    rules = torch.tensor(draw(st.lists(st.tuples(*counts, *[token] * 5), min_size=1, max_size=3))).int()
    requests = len(rules)
    scores = torch.randint(-4, 0, (requests, width)).float()
    paths = torch.randint(TOKENS, (2, requests, width, positions)).int().transpose(0, 1)
    cursor = torch.randint(99, (4, requests, width)).int().transpose(0, 1)
    cursor[:, 1] = torch.tensor([[draw(st.integers(-1, positions))] for _ in range(requests)])
    return rules, scores.masked_fill(torch.rand(scores.shape) < 0.3, -torch.inf), paths, cursor


@given(states())
def test_banned_tokens(kernels, state):
    rules, _, paths, cursor = state
    assert torch.equal(
        beams.banned_tokens(paths, cursor, rules), reference.banned_tokens(paths, cursor, rules)
    )


@given(states(), st.integers(1, 12), st.integers(1, 3), st.sampled_from([0, 0, 0, 0.05]))
def test_advance_beams(kernels, state, count, steps, broken):
    rules, scores, *_ = state
    shape = scores.numel(), count
    gains = torch.randint(-5, 0, shape).float().sort(descending=True).values  # many ties
    log_probs = torch.randn(shape).masked_fill(torch.rand(shape) < broken, torch.nan)
    offers = gains.masked_fill(gains == -5, -torch.inf), log_probs, torch.randint(TOKENS, shape)
    ours = [*state[1:], torch.randn(len(rules), steps, count, 4)]
    wanted = [x.clone() for x in ours]
    beams.advance_beams(*offers, rules, *ours)
    reference.advance_beams(*offers, rules, *wanted)
    torch.testing.assert_close(ours, wanted, rtol=0, atol=0, equal_nan=True)


def bans(path, **rules):
    rule = reference.Rules(1, 99, 0, 0, 0, 2, -1, -1)._replace(**rules)
    cursor = torch.tensor([[[0], [len(path) - 1], [0], [0]]]).int()
    found = beams.banned_tokens(torch.tensor([[[path], [path]]]).int(), cursor, torch.tensor([rule]).int())
    return set(found[0].tolist()) - {-1}


def test_known_bans(backend):
    assert bans([2, 5, 6, 7, 5, 6, 8, 5, 6], ngram=3) == {7, 8}
    assert bans([2, 5, 6], ngram=1) == {2, 5, 6}
    assert (bans([2, 5], min_new_tokens=2), bans([2, 5], min_new_tokens=1)) == ({2}, set())
    assert (bans([2, 0, 0, 0]), bans([2, 0, 0])) == ({0}, set())


def test_mistakes_are_named():
    rules, cursor = torch.zeros(1, 9).int(), torch.zeros(1, 4, 257).int()
    with pytest.raises(ValueError, match="1 to 256 beams"):
        beams.banned_tokens(torch.zeros(1, 2, 257, 3).int(), cursor, rules)
    with pytest.raises(ValueError, match=r"cursor must have shape \[1, 4, 2\]"):
        beams.banned_tokens(torch.zeros(1, 2, 2, 3).int(), cursor, rules)
