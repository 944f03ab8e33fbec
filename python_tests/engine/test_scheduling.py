"""Whatever comes and goes around it, a request gets what it would get alone, and no page leaks."""

import dataclasses
import functools
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from python_tests.backends import arranged_for_a_gpu
from visionkern.engine import contexts, loop
from visionkern.engine.pages import slots_of
from visionkern.engine.request import Context, Request
from visionkern.engine.settings import SearchSettings
from visionkern.models.frames import Framed, Look

IMAGES = [np.random.default_rng(n).integers(256, size=(16 * n, 80, 3), dtype=np.uint8) for n in (1, 2, 3, 6)]


def framed(pixels, key):
    return Framed(pixels, (pixels.shape[1::-1],), Look("bicubic", (0.5,) * 3, (0.5,) * 3), key)


@pytest.fixture(scope="module", params=["falcon", "florence"])
def family(request):
    """A decoder, and the request of each seed. Falcon's share images, and Florence-2's have beams."""
    model = request.getfixturevalue(request.param)
    decoder = model._decoder()

    @functools.cache
    def make(seed):
        random = np.random.default_rng(seed)
        most = int(random.integers(1, 60))
        options = {
            "max_new_tokens": most,
            "min_new_tokens": most * (seed % 2),
            "do_sample": seed % 5 == 0,
            "seed": seed,
        }
        prompt = random.integers(30, 200, random.integers(1, 20)).tolist()
        if request.param == "falcon":
            search = dataclasses.replace(
                model._search(options | {"batch_size": 8}), duplicate_distance=seed % 3 / 9
            )
            context = model._context(framed(IMAGES[seed % 4], seed % 4))
            return model._request(context, [*prompt, model.vocabulary["REF_SEG"]], search)
        image = torch.zeros(0, model.module.config.text.d_model)
        search = dataclasses.replace(model.search, num_beams=11 if seed % 8 == 6 else 1 + seed % 3, **options)
        return Request(Context((image, prompt), len(prompt)), search)

    return decoder, make, functools.cache(lambda seed: loop.Engine(decoder).generate([make(seed)])[0])


def budget(decoder, pages):
    return -(-pages * decoder.cache_layout().page_bytes * 8 // 7)


def submit(engine, requests):
    engine.queue(tickets := engine.tickets(requests))
    return tickets


@contextmanager
def arranged(stride):
    """As on a GPU, whose host looks only now and then, and with no room left to grow."""
    with (
        mock.patch.multiple(loop, GPU_STRIDE=stride, HEADROOM=0, GPU_LISTING=32),
        mock.patch("visionkern.engine.batch.GPU_LISTING", 32),
        arranged_for_a_gpu() if stride > 1 else nullcontext(),
    ):
        yield


def assert_same(got, wanted):
    assert got.best.tokens == wanted.best.tokens and got.best.truncated == wanted.best.truncated
    torch.testing.assert_close(got.best.log_probs, wanted.best.log_probs, rtol=0, atol=1e-4)
    torch.testing.assert_close(got.notes[1:], wanted.notes[1:], rtol=1e-4, atol=1e-4)


def assert_every_page_has_one_holder(engine):
    if engine._contexts is None:
        return
    pool, runs = engine._contexts.pool, engine._lanes.runs if engine._lanes else []
    residents = {*engine._contexts.kept.values(), *(run.context for run in runs)}
    held = [page for holder in (*residents, *runs) for page in holder.pages]
    assert sorted(held + pool._released) == list(range(pool._touched))
    assert all(each.users == sum(run.context is each for run in runs) for each in residents)
    for run in runs:
        batch = engine._lanes.batch_for(run)
        listed = batch._state.paths[
            batch.runs.index(run), 1, : run.ticket.request.settings.num_beams, : run.listed
        ]
        assert set(listed.flatten().tolist()) <= set(slots_of(run.pages)) - set(run.spare)


events = st.one_of(
    st.tuples(st.just("submit"), st.lists(st.integers(0, 23), min_size=1, max_size=5)),
    st.tuples(st.just("step"), st.integers(1, 20)),
    st.tuples(st.sampled_from(["cancel", "cancel", "forget"]), st.integers(0, 99)),
)


@settings(max_examples=40)
@given(
    st.lists(events, min_size=3, max_size=10),
    st.integers(0, 12),
    st.sampled_from([1, 3, 8]),
    st.integers(1, 9),
)
def test_any_arrivals_budget_and_cancellations(family, script, spare, stride, batch_size):
    decoder, make, alone = family
    seeds = [seed for kind, some in script if kind == "submit" for seed in some]
    wanted, tickets = [alone(seed) for seed in seeds], []
    with arranged(stride):
        pages = max((make(seed).most_pages for seed in seeds), default=1) + spare
        engine = loop.Engine(decoder, budget(decoder, pages))
        for kind, value in [*script, ("step", 60 * len(seeds))]:
            if kind == "submit":
                tickets += submit(
                    engine, [dataclasses.replace(make(seed), batch_size=batch_size) for seed in value]
                )
            elif kind == "cancel":
                engine.cancel(tickets[value % max(1, len(tickets)) :][:1])
            elif kind == "forget":
                engine.forget()
            for _ in range(value if kind == "step" else 0):
                if not all(ticket.done for ticket in tickets):
                    engine.step()
                    assert_every_page_has_one_holder(engine)
                    assert not engine._contexts or engine._contexts.pool.pages <= pages
    for ticket, answer in zip(tickets, wanted, strict=True):
        if not ticket.cancelled:
            assert_same(ticket.answer(), answer)
    assert engine.pages_held == 0


@pytest.mark.parametrize("stride", [1, 8])
def test_the_newest_makes_way_and_resumes_where_it_was(family, stride):
    decoder, make, alone = family
    seeds = [seed for seed in range(1, 60, 2) if make(seed).settings.max_new_tokens > 45][:6]
    wanted = [alone(seed) for seed in seeds]
    with arranged(stride):
        engine = loop.Engine(decoder, budget(decoder, max(make(seed).most_pages for seed in seeds) + 3))
        tickets, steps = submit(engine, [make(seed) for seed in seeds]), [0] * len(seeds)
        while not all(ticket.done for ticket in tickets):
            engine.step()
            before, steps = steps, [ticket.search.steps for ticket in tickets]
            assert all(new >= old for new, old in zip(steps, before, strict=True))
    assert tickets[0].preemptions == 0 and sum(ticket.preemptions for ticket in tickets) > 0
    for ticket, answer in zip(tickets, wanted, strict=True):
        assert_same(ticket.answer(), answer)


def test_a_request_that_can_never_fit_is_refused_at_once(family):
    decoder, make, alone = family
    small, large = sorted((make(1), make(3)), key=lambda request: request.most_pages)
    engine = loop.Engine(decoder, budget(decoder, large.most_pages - 1))
    with pytest.raises(ValueError, match="could need memory=") as refusal:
        submit(engine, [small, large])
    assert not engine._waiting and engine._contexts is None
    named = int(str(refusal.value).partition("=")[2].split()[0].replace(",", ""))
    assert_same(loop.Engine(decoder, named).generate([make(1), make(3)])[1], alone(3))


def test_threads_share_batches(family):
    decoder, make, alone = family
    wanted, engine = [alone(seed) for seed in range(12)], loop.Engine(decoder)
    with ThreadPoolExecutor(6) as pool:
        found = list(pool.map(lambda seed: engine.generate([make(seed)])[0], range(12)))
    for pair in zip(found, wanted, strict=True):
        assert_same(*pair)
    assert engine.pages_held == 0


@pytest.mark.parametrize("error", [KeyboardInterrupt, MemoryError])
def test_a_failed_prefill_costs_the_others_nothing_but_time(family, error):
    decoder, make, alone = family
    engine = loop.Engine(decoder)
    (other,) = submit(engine, [make(1)])
    engine.step()
    with mock.patch.object(decoder, "prefill", side_effect=error), pytest.raises(error):
        engine.generate([make(2)])
    assert_same(engine.generate([make(2)])[0], alone(2))
    while not other.done:
        engine.step()
    assert_same(other.answer(), alone(1))


def test_the_slots_of_dead_beams_are_used_again(florence):
    image = torch.zeros(0, florence.module.config.text.d_model)
    search = dataclasses.replace(florence.search, num_beams=4, min_new_tokens=200, max_new_tokens=200)
    engine, most = loop.Engine(florence._decoder()), 0
    (ticket,) = submit(engine, [Request(Context((image, [5, 6]), 2), search)])
    while not ticket.done:
        engine.step()
        most = max(most, engine.pages_held)
    assert len(ticket.answer().best.tokens) == 201 and most < 0.7 * ticket.request.most_pages


@pytest.mark.parametrize("stride", [1, 8])
def test_the_least_recent_context_goes(falcon, stride):
    decoder, search = falcon._decoder(), falcon._search({"batch_size": 8, "max_new_tokens": 4})
    images = [IMAGES[3] // n for n in (1, 2, 3)]
    requests = [
        falcon._request(falcon._context(framed(x, i)), [40, 41], search) for i, x in enumerate(images)
    ]
    with arranged(stride), mock.patch.object(decoder, "prefill", wraps=decoder.prefill) as prefill:
        engine = loop.Engine(decoder, budget(decoder, 7))  # two images of three pages, and one for the text
        answers = [engine.generate([requests[i]])[0] for i in (0, 1, 0, 2, 0, 1)]
    assert [call.args[0][0].key for call in prefill.call_args_list] == [0, 1, 2, 1]
    assert_same(answers[5], answers[1])
    assert torch.equal(answers[5].features[0], answers[1].features[0])


def test_long_passes_are_cut_into_packs(falcon, monkeypatch):
    decoder, search = falcon._decoder(), falcon._search({"batch_size": 8, "max_new_tokens": 4})
    requests = [
        falcon._request(falcon._context(framed(x, i)), [40] * 9, search) for i, x in enumerate(IMAGES)
    ]
    whole = loop.Engine(decoder).generate(requests)
    monkeypatch.setattr(contexts, "PACKED_TOKENS", 25)
    with mock.patch.object(decoder, "prefill", wraps=decoder.prefill) as prefill:
        for pair in zip(loop.Engine(decoder).generate(requests), whole, strict=True):
            assert_same(*pair)
    assert [len(call.args[0]) for call in prefill.call_args_list] == [2, 1, 1]


def test_either_end_token_is_held_back_until_the_fewest(falcon):
    decoder, words = falcon._decoder(), falcon.vocabulary
    context, absent = falcon._context(framed(IMAGES[0], 0)), words["absence"]
    for ends in (words["end_of_query"], 0), (0, words["end_of_query"]):
        search = SearchSettings(absent, ends[0], other_eos_token_id=ends[1], max_new_tokens=2)
        requests = [Request(context, dataclasses.replace(search, min_new_tokens=n), (9, 9)) for n in (0, 1)]
        free, held = (each.best for each in loop.Engine(decoder).generate(requests))
        assert free.tokens == (absent, words["end_of_query"]) and not free.truncated
        assert held.tokens[1] not in ends
