import json
from contextlib import nullcontext
from functools import partial
from unittest import mock

import pytest
import torch

from visionkern.apps import bench
from visionkern.apps.cli import main
from visionkern.bench import gpu, measure
from visionkern.ops.cases import Timed, attention, fused, timed_cases

# The GPU's own cases, cut down to a size for a CPU.
SMALL = [
    Timed("batch", "", partial(attention._window, 24, 2, batch=3), op="window"),
    Timed("batch", "", partial(attention._channel, 24, 2, batch=3), op="channel"),
    Timed("flex", "", partial(attention._flex, 300, 270, 2, 32), op="hybrid"),
    Timed("batch", "", partial(fused._epilogue, 2, 5, 8), op="epilogue"),
]


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("case", [*timed_cases(torch.device("cpu")), *SMALL], ids=lambda case: case.name)
def test_each_benchmark_times_the_same_work_on_both_sides(case):
    work = case.make(torch.float32)
    torch.testing.assert_close(work.ours(), work.peer(), rtol=1e-4, atol=1e-4)


def test_a_gpu_takes_its_own_cases_first_and_only_they_are_quick():
    small, every = (timed_cases(torch.device(kind)) for kind in ("cpu", "cuda"))
    small = [case for case in small if case.op != "convolve"]  # which has no CUDA kernel
    large, rest = every[: -len(small)], every[-len(small) :]
    assert [case.name for case in rest] == [case.name for case in small]
    assert all(case.gpu_only for case in large) and not any(case.gpu_only or case.quick for case in rest)
    assert {case.op for case in large if case.quick} == {case.op for case in small if case.quick} != set()


def test_a_gpu_times_graphs_in_turns_between_its_events(monkeypatch):
    clock, order = [0], []

    def graph(milliseconds):
        def replay():
            order.append(milliseconds)
            clock[0] += milliseconds

        return mock.Mock(replay=replay)

    def event(enable_timing):
        made = mock.Mock(elapsed_time=lambda end: end.time - made.time)
        made.record = lambda: setattr(made, "time", clock[0])
        return made

    fakes = {"CUDAGraph": mock.Mock(side_effect=[graph(2), graph(6)]), "Event": event, "Stream": object}
    monkeypatch.setattr(torch, "zeros", lambda *_, **__: mock.Mock(sum=lambda: order.append("flush")))
    with mock.patch.multiple(torch.cuda, graph=lambda *_, **__: nullcontext(), **fakes):
        assert gpu.median_times([list, list], 0.008) == [0.002, 0.006]
    assert order == [2, 6, *["flush", 2, "flush", 6] * 2]


def test_a_peer_that_must_be_compiled_is_never_timed_otherwise(monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda call: call)
    monkeypatch.setattr(measure, "median_times", lambda calls, seconds: [0.002, 0.003][: len(calls)])
    case = Timed("", "peer", partial(fused._add_norm, 1000, 250), must_compile=True)
    machine = measure.Machine("", "", 1, "", "", {"float32": 1}, 3, "cpu")
    timing = measure.time_case(case, "float32", machine)
    assert (timing.peer, timing.ratio, timing.ceiling_share) == ("peer, compiled", 1.5, 0.5)


def test_a_case_that_fails_hides_no_other(monkeypatch, capsys):
    large = Timed("9x9", "", mock.Mock(side_effect=torch.OutOfMemoryError("no room\nadvice")), op="large")
    small = Timed("", "", partial(fused._add_norm, 4, 8), op="add_norm")
    machine = measure.Machine("", "", 1, "", "", {"float32": 1}, 3, "cpu")
    monkeypatch.setattr(bench, "timed_cases", lambda device: [large, small])
    monkeypatch.setattr(bench, "measure_machine", lambda *_: machine)
    assert main(["bench", "--device", "cpu", "--dtype", "float32", "--seconds", "0.001", "--jsonl"]) == 1
    out, err = capsys.readouterr()
    described, timing = map(json.loads, out.splitlines())
    assert (described["gb_per_s"], timing["op"]) == (3, "add_norm")
    assert err == "large 9x9 FAILED in float32: no room\n"
