"""The timer, on a clock that only the calls move."""

from contextlib import nullcontext
from unittest import mock

import pytest
import torch

from benchmarks.timing import Turns
from visionkern.bench import Times, time_call, time_calls, timer


@pytest.fixture
def clock(monkeypatch):
    """`taking(ms)` is a call that takes so long, and `order` lists those that ran."""
    fake = mock.Mock(now=0, order=[], perf_counter=lambda: fake.now / 1e3, sleep=lambda _: None)

    def taking(ms):
        def call():
            fake.order.append(ms)
            fake.now += ms
            return ms

        return call

    fake.taking = taking
    monkeypatch.setattr(timer, "time", fake)
    return fake


def test_calls_take_turns_and_the_first_of_a_turn_only_warms_up(clock):
    times = time_calls({"a": clock.taking(2), "b": clock.taking(6)}, seconds=0.01, rounds=2)
    assert clock.order == [2, 6, *[2, 2, 2, 6] * 2]
    assert [[len(turn) for turn in each.turns] for each in times.values()] == [[2, 2], [1, 1]]
    assert (times["a"].ms, times["a"].speedup_over(times["b"])) == pytest.approx((2, 3))


def test_a_slow_call_stops_after_five_rounds_unless_its_calls_are_counted(clock):
    assert len(time_call(clock.taking(9000)).turns) == 5
    assert [len(turn) for turn in time_call(clock.taking(9000), rounds=7, repeats=2).turns] == [2] * 7


def test_a_fast_spell_does_not_outweigh_the_other_turns():
    times = Times(((1.0,) * 1000, (3.0, 4.0, 5.0), (4.0,), (4.0, 4.0), (9.0,)))
    assert (times.ms, times.quartiles_ms, times.spread) == (4, (3.5, 4.5), 0.25)
    assert repr(times) == "4 ms, spread 25%, of 1007 calls"


def test_the_benchmarks_turns_make_just_the_calls_that_they_ask_for(clock):
    turns = Turns({"ours": clock.taking(2), "host": clock.taking(5)}, 2, 3, warm_up=2)
    assert clock.order == [2, 5, 2, 5, *[2, 2, 2, 5, 5, 5] * 2] and turns.answers == {"ours": 2, "host": 5}
    assert (turns.ratio("host"), Turns({"ours": clock.taking(7)}, 0).ms("ours")) == pytest.approx((2.5, 7))


def test_a_call_lasts_until_the_gpu_has_done_its_work_and_no_other(clock):
    queued = [50]
    fakes = {
        "is_initialized": lambda: True,
        "synchronize": lambda: clock.taking(queued.pop() if queued else 0)(),
    }
    with mock.patch.multiple(torch.cuda, **fakes):
        assert time_call(lambda: queued.append(3), rounds=1, repeats=1, warm_up=0).ms == pytest.approx(3)


def test_a_gpu_times_graphs_in_turns_between_its_events(clock, monkeypatch):
    def event(enable_timing):
        made = mock.Mock(elapsed_time=lambda end: end.time - made.time)
        made.record = lambda: setattr(made, "time", clock.now)
        return made

    graphs = mock.Mock(side_effect=[mock.Mock(replay=clock.taking(ms)) for ms in (2, 6)])
    fakes = {"CUDAGraph": graphs, "Event": event, "Stream": object, "is_available": lambda: True}
    monkeypatch.setattr(torch, "zeros", lambda *_, **__: mock.Mock(sum=clock.taking(100)))  # the flush
    with mock.patch.multiple(torch.cuda, graph=lambda *_, **__: nullcontext(), **fakes):
        times = time_calls({"a": list, "b": list}, rounds=2, repeats=1, cuda_graph=True)
    assert [each.ms for each in times.values()] == [2, 6]
    assert clock.order == [2, 6, *[100, 2, 100, 6] * 2]


@pytest.mark.parametrize(
    "options", [{"seconds": 0}, {"seconds": float("nan")}, {"rounds": 0}, {"repeats": 0}]
)
def test_bad_options_are_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        time_call(list, **options)


def test_a_result_in_place_of_a_callable_is_named():
    with pytest.raises(TypeError, match=r"such as lambda: model\(x\), not Tensor"):
        time_call(torch.ones(1))
    with pytest.raises(TypeError, match="must map names to callables"):
        time_calls([list])
