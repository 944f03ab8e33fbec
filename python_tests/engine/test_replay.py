from contextlib import contextmanager
from unittest import mock

import pytest
import torch

from visionkern.engine import replay
from visionkern.ops import fused
from visionkern.ops.tape import constant, repeatable


@torch.inference_mode()
def test_a_replay_follows_its_inputs_without_running_the_function(gpu):
    x, weight, calls = torch.zeros(2, 8, device=gpu), torch.randn(3, 8, device=gpu), []

    def function():
        calls.append(1)
        return (repeatable(torch.mul, fused.few_row_linear(x, constant(weight), None, "relu"), 2),)

    repeated = replay.Replay(function, [x])
    for _ in range(4):
        x.normal_()
        torch.testing.assert_close(repeated()[0], 2 * (x @ weight.T).relu())
    assert len(calls) == 1


@pytest.mark.parametrize("inside", [False, True])
def test_a_function_with_an_unrecorded_op_is_called_each_time(inside):
    x = torch.zeros(3)
    repeated = replay.Replay(lambda: (repeatable(torch.mul, x + 1, 2) if inside else 2 * x + 2,), [x])
    for value in range(3):
        x.fill_(value)
        assert (repeated()[0] == 2 * value + 2).all()


def test_a_capture_is_made_on_a_side_stream_and_always_ended(monkeypatch):
    events = []

    @contextmanager
    def noted(name):
        events.append(name)
        yield

    graph = mock.create_autospec(torch.cuda.CUDAGraph, instance=True)
    graph.capture_begin.side_effect = lambda **_: events.append("begin")
    graph.capture_end.side_effect = lambda: events.append("end")
    for name, value in {
        "CUDAGraph": lambda: graph,
        "device": noted,
        "stream": noted,
        "Stream": str.upper,
    }.items():
        monkeypatch.setattr(torch.cuda, name, value)
    assert replay.capture(lambda: events.append("play"), "gpu") is graph.replay
    with pytest.raises(ZeroDivisionError):
        replay.capture(lambda: 1 / 0, "gpu")
    assert events == ["gpu", "GPU", "begin", "play", "end", "gpu", "GPU", "begin", "end"]
