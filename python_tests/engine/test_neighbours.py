"""What one request asks for costs the others little while it runs, and nothing afterwards."""

import dataclasses
from unittest import mock

import pytest
import torch

from visionkern.engine import budget, loop
from visionkern.engine.request import Context, Request
from visionkern.engine.stepper import Stepper


def queued(engine, model, beams, tokens, batch_size=8):
    image = torch.zeros(0, model.module.config.text.d_model)
    search = dataclasses.replace(model.search, num_beams=beams, min_new_tokens=tokens, max_new_tokens=tokens)
    request = Request(Context((image, [5, 6]), 2), search, batch_size=batch_size)
    engine.queue(tickets := engine.tickets([request]))
    return tickets[0]


@pytest.fixture
def shapes(monkeypatch):
    """Of the state, at each step."""
    seen, real = [], Stepper.__call__
    monkeypatch.setattr(Stepper, "__call__", lambda x, *args: seen.append(x._state.shape) or real(x, *args))
    return seen


@pytest.mark.parametrize(("beams", "tokens"), [(256, 2), (8, 2), (3, 300)])
def test_nothing_stays_wide_or_long_after_its_request(florence, shapes, beams, tokens):
    engine = loop.Engine(florence._decoder())
    guest = queued(engine, florence, beams, tokens, batch_size=64)
    plain = queued(engine, florence, 3, 20)
    engine.step()
    assert plain.search.steps == 1 and guest.usage.joined
    engine.cancel([guest])
    shapes.clear()
    while not plain.done:
        engine.step()
    assert set(shapes) == {(1, 3, 64)}


def test_a_wide_request_gets_an_even_share_of_the_work(florence, shapes):
    engine = loop.Engine(florence._decoder())
    wide, plain = queued(engine, florence, 256, 4), queued(engine, florence, 3, 16)
    while not plain.done:
        engine.step()
    assert [shape.beams for shape in shapes].count(256) == 16 * 32 // 256 == wide.search.steps
    assert all(shape.places == 1 for shape in shapes)


def test_a_pool_that_was_made_for_a_small_request_cramps_no_others(florence):
    engine = loop.Engine(florence._decoder())
    queued(engine, florence, 3, 16, batch_size=1)
    others = [queued(engine, florence, 3, 16) for _ in range(8)]
    while not others[-1].done:
        engine.step()
    assert others[-1].usage.company == 8 * 16


def test_no_option_stretches_the_default_budget(florence):
    decoder = florence._decoder()
    with mock.patch.object(budget, "DEFAULT_MEMORY", 99 * decoder.cache_layout().page_bytes):
        engine = loop.Engine(decoder)
        with pytest.raises(ValueError, match=r"could need memory=[\d,]+ bytes.* lower num_beams"):
            queued(engine, florence, 256, 16)


def test_a_small_device_stretches_for_one_beam_and_only_meanwhile(florence):
    decoder = florence._decoder()
    with mock.patch.object(budget, "memory_of", return_value=8 * decoder.cache_layout().page_bytes):
        engine = loop.Engine(decoder)
    with pytest.raises(ValueError, match="could need memory="):
        queued(engine, florence, 2, 32)
    long, short = queued(engine, florence, 1, 64), queued(engine, florence, 1, 8)
    while not short.search.steps:
        engine.step()
    assert len(long.answer().best.tokens) == 65 and engine._contexts.pool.pages <= 3
