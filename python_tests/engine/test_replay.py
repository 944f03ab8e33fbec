from contextlib import contextmanager
from unittest import mock

import pytest
import torch

from visionkern.engine import replay
from visionkern.ops import backend, fused
from visionkern.ops.processors import Gpu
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


def test_a_graph_is_captured_on_its_own_stream_and_launched_on_the_current_one(monkeypatch):
    events = []

    @contextmanager
    def on_stream(stream):
        events.append(stream)
        yield
        events.append("back")

    def graph(device, record):
        record(77)
        return mock.Mock(launch=events.append)

    monkeypatch.setattr(torch.cuda, "device", mock.MagicMock())
    monkeypatch.setattr(torch.cuda, "stream", on_stream)
    monkeypatch.setattr(torch.cuda, "ExternalStream", lambda *args: args)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda index: mock.Mock(cuda_stream=10 + index))
    gpu = Gpu(mock.Mock(describe=lambda index: ("a card", 90), Graph=graph), torch.device("cuda", 3))
    repeat = gpu.capture(lambda: events.append("play"))
    repeat(), repeat()
    assert events == [(77, 3), "play", "back", 13, 13]


def test_a_failed_capture_warns_and_the_tape_is_played(gpu, monkeypatch):
    monkeypatch.setattr(backend, "strict", False)
    monkeypatch.setattr(Gpu, "capture", mock.Mock(side_effect=RuntimeError("invalidated")))
    x = torch.ones(3, device=gpu)
    repeated = replay.Replay(lambda: (repeatable(torch.mul, x, 2),), [x])
    with pytest.warns(UserWarning, match="CUDA graph: invalidated") as caught:
        assert [int(x.add_(1)[0]) * 2 - int(repeated()[0][0]) for _ in range(3)] == [0, 0, 0]
    assert len(caught) == 1
