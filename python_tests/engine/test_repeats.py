"""Drafts change no answer, and a loop is cut at the same token however the engine runs."""

import dataclasses
import functools
import json
from contextlib import contextmanager
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import visionkern as vk
from python_tests.engine.test_scheduling import IMAGES, arranged, assert_same, framed, submit
from visionkern.data.result import Generation
from visionkern.engine import loop
from visionkern.engine.repeats import Drafter, ends_in_loop
from visionkern.engine.request import Context, Request
from visionkern.engine.settings import SearchSettings

PAGE = {"image_size": 64, "max_new_tokens": 200, "min_new_tokens": 199}


@pytest.fixture(scope="module")
def ocr(falcon_peers):
    return vk.load(falcon_peers["ocr"][0])


@pytest.fixture(scope="module")
def looping(falcon_peers):
    """Its layers add nothing, so each token follows from the last, and some token must come again."""
    model = vk.load(falcon_peers["ocr"][0])
    for weight in model.module.layers.parameters():
        weight.data.zero_()
    return model


def drafting(draft):
    return mock.patch.object(Drafter, "draft", draft)


def undrafted():
    return drafting(lambda *_: [])


def run(engine, request):
    (ticket,) = submit(engine, [request])
    while not ticket.done:
        engine.step()
    return ticket


@pytest.fixture(scope="module", params=["ocr", "florence", "falcon"])
def family(request):
    """An engine, each seed's greedy request, and its answer at one token a step."""
    model = request.getfixturevalue(request.param)
    engine = loop.Engine(model._decoder())

    def make(seed):
        random = np.random.default_rng(seed)
        most, prompt = int(random.integers(2, 50)), random.integers(30, 200, random.integers(1, 20)).tolist()
        options = {"max_new_tokens": most, "min_new_tokens": int(random.integers(most))}
        if request.param == "florence":
            search = dataclasses.replace(model.search, num_beams=1, no_repeat_ngram_size=seed % 3, **options)
            context = Context((torch.zeros(0, model.module.config.text.d_model), prompt), len(prompt))
            return Request(context, search)
        search = model._search(options | {"batch_size": 8})
        search = dataclasses.replace(search, duplicate_distance=seed % 3 / 9)
        last = model.vocabulary["OCR_PLAIN" if request.param == "ocr" else "REF_SEG"]
        return model._request(model._context(framed(IMAGES[seed % 4], seed % 4)), [*prompt, last], search)

    @functools.cache
    def plain(seed):
        with undrafted():
            return run(engine, make(seed)).answer()

    specials = model.module.specials if request.param == "falcon" else None
    return engine, make, plain, {specials.coord, specials.size} if specials else set()


@settings(max_examples=25)
@given(st.integers(0, 15), st.sampled_from([0, 0.3, 1]), st.randoms(use_true_random=False))
def test_any_draft_gives_the_greedy_answer(family, seed, wrong, random):
    engine, make, plain, valued = family
    wanted, noise, right = plain(seed), np.random.default_rng(random.getrandbits(32)), []

    def draft(_, answer, most):
        truth = [*wanted.best.tokens[1 + len(answer) :], 40, 40, 40]
        guess = [
            x + 1 if noise.random() < wrong else x for x in truth[: max(0, min(most, noise.integers(4)))]
        ]
        guess = guess[: next((i for i, x in enumerate(guess) if x in valued), None)]
        hits = next((i for i, x in enumerate(guess) if x != truth[i]), len(guess))
        right.append(min(hits, len(truth) - 4))
        return guess

    with drafting(draft):
        ticket = run(engine, make(seed))
    assert_same(ticket.answer(), wanted)
    assert ticket.answer().best.score == pytest.approx(wanted.best.score, abs=1e-4)
    assert ticket.usage.rounds == len(wanted.best.tokens) - 1 - sum(right)


@settings(max_examples=10)
@given(st.lists(st.tuples(st.integers(0, 15), st.integers(0, 20)), min_size=2, max_size=4))
def test_others_may_join_between_drafts(family, arrivals):
    engine, make, plain, _ = family
    wanted, tickets = [plain(seed) for seed, _ in arrivals], []
    with drafting(lambda _, answer, most: [40, 41, 42][: max(0, most)]):
        for seed, steps in arrivals:
            tickets += submit(engine, [make(seed)])
            for _ in range(steps):
                engine.step()
        while not all(ticket.done for ticket in tickets):
            engine.step()
    for ticket, answer in zip(tickets, wanted, strict=True):
        assert_same(ticket.answer(), answer)
    assert engine.pages_held == 0


@contextmanager
def counted_steps():
    advance = mock.patch.object(loop.Lanes, "advance", autospec=True, side_effect=loop.Lanes.advance)
    with advance as steps:
        yield steps


def test_repeated_text_takes_fewer_steps_unless_it_is_hooked_or_of_fixed_length(looping, photos):
    def predict(**options):
        with counted_steps() as steps:
            return looping.predict(photos[0], **PAGE | options).generations[0].token_ids, steps.call_count

    tokens, steps = predict()
    assert steps < 100 and predict(min_new_tokens=200)[1] == 200
    with looping.module.register_forward_hook(lambda *_: None):
        assert predict() == (tokens, 200)


def test_a_size_and_its_seg_token_take_one_step(falcon, photos):
    options = {"task": "segment", "image_size": 64, "max_new_tokens": 41, "min_new_tokens": 40}
    with undrafted():
        wanted = falcon.predict(photos[0], "cat", **options)
    with counted_steps() as steps:
        got = falcon.predict(photos[0], "cat", **options)
    tokens = got.generations[0].token_ids
    assert tokens == wanted.generations[0].token_ids and torch.equal(got.boxes, wanted.boxes)
    assert len(got.boxes) > 5 and len(tokens) - steps.call_count >= len(got.boxes) * 2 // 3


@given(st.text("abc", max_size=400))
def test_misses_cost_a_bounded_number_of_rows(answer):
    drafter = Drafter({}, True)
    for length in range(len(answer)):
        drafter.rows += len(drafter.draft(answer[:length], 3))
    assert drafter.rows <= 3 + len(answer) // 16


@given(
    st.text("ab", max_size=9), st.text("ab", min_size=1, max_size=12), st.integers(1, 50), st.integers(16, 40)
)
def test_a_loop_is_one_block_four_times_or_more(opening, block, count, tokens):
    whole = opening + (block * 50)[:count] + opening[:1]
    for answer in (whole[:length] for length in range(len(whole) + 1)):
        tail = answer[-tokens:]
        periodic = any(tail[period:] == tail[:-period] for period in range(1, tokens // 4 + 1))
        assert ends_in_loop(answer, tokens) == (len(tail) == tokens and periodic)


@pytest.mark.parametrize("stride", [1, 8])
def test_a_loop_is_cut_only_if_asked_and_the_result_says_so(looping, photos, stride):
    options = {"image_size": 64, "max_new_tokens": 200}
    whole = looping.predict(photos[0], **options).generations[0].token_ids
    text = "".join(map(chr, whole))
    end = next(length for length in range(200) if ends_in_loop(text[:length], 96))
    assert len(whole) == 200
    looping.clear_cache()
    with arranged(stride):
        results = [looping.predict(photos[0], loop_tokens=96, **options)]
        results += looping.predict_many(photos[:1] * 3, loop_tokens=96, **options)
        late = looping.predict(photos[0], loop_tokens=96, min_new_tokens=end + 5, **options)
        looping.clear_cache()
    assert late.generations[0].token_ids == whole[: end + 5]
    for result in results:
        assert result.truncated and result.generations[0] == Generation(None, whole[:end], None, True)
        assert result.text == looping.vocabulary.decode(whole[:end])
        assert vk.Result.from_dict(json.loads(json.dumps(result.to_dict()))) == result


def test_beams_cannot_stop_at_a_loop():
    with pytest.raises(ValueError, match="loop_tokens needs num_beams=1"):
        SearchSettings(0, 1, num_beams=2, loop_tokens=64)
