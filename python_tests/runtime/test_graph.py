"""A replay gives what a call would, for any forward pass."""

import random
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from visionkern.ops import backend, fused
from visionkern.runtime import replay, scratch
from visionkern.runtime.graph import Graph, clones
from visionkern.runtime.state import ModuleState

CPU = torch.device("cpu")

# Each makes [6, 8] of two tensors of that shape.
STEPS = [
    lambda a, b: a + b,
    lambda a, b: a.tanh() * 2 - 1,
    lambda a, b: a.clone().mul_(b.sigmoid()),
    lambda a, b: a.T.reshape(6, 8),
    lambda a, b: a.T.contiguous().T,
    lambda a, b: a.bfloat16().float(),
    lambda a, b: torch.cat([a[:2], b[2:]]),
    lambda a, b: torch.where(a > 0, a, b),
    lambda a, b: a.sort(1).values,
    lambda a, b: a.max(0)[0] - b,
    lambda a, b: a.softmax(1) @ (b.T @ b).tanh(),
    lambda a, b: F.linear(a, b.repeat(2, 1)[:8], b[0]).tanh(),
    lambda a, b: F.layer_norm(a, (8,)),
    lambda a, b: F.conv2d(a[None], b[None, None, :3, :3], padding=1)[0].tanh(),
    lambda a, b: F.embedding(a[:, :6].argmax(1), b),
    lambda a, b: F.scaled_dot_product_attention(*(x[None, None] for x in (a, b, b)))[0, 0],
    lambda a, b: torch.zeros(6, 8).add_(a),
    lambda a, b: torch.empty_like(a).copy_(b),
    lambda a, b: a + torch.tensor([[1.0]] * 6) + torch.arange(8),
    lambda a, b: (c := torch.ones(6, 8)) * a + c.add_(1) * b,
    lambda a, b: (c := torch.ones(6, 8)).sin() + c.copy_(a),
    lambda a, b: torch.stack(a.unbind(1)[::-1], 1),
    lambda a, b: F.dropout(a, 0.5, training=False),
    lambda a, b: a[0].expand(6, 8),
    lambda a, b: fused.add_norm(a, b, b[0], b[1], 1e-5),
    lambda a, b: fused.few_row_linear(a, torch.cat([b, b[:2]]), None, "relu").tanh(),
]


def random_forward(chance, weights):
    plan = [(chance.choice(STEPS), chance.random(), chance.random()) for _ in range(chance.randint(1, 12))]

    def forward(x):
        values = [x, *weights]
        for step, *picks in plan:
            values.append(step(*(values[int(pick * len(values))] for pick in picks)))
        return values[-1] + x, values[len(values) // 2]

    return forward


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("fold", [False, True])
@pytest.mark.parametrize(
    "replaying", [scratch.planned, lambda recording, *_: replay.captured(recording, None)]
)
def test_any_forward_follows_its_inputs_and_weights(mode, fold, replaying, monkeypatch):
    monkeypatch.setattr(scratch, "planned", replaying)  # as a CPU does it, and as a GPU's capture does
    chance, shared = random.Random(0), scratch.Scratch()
    for _ in range(60):
        weights = [torch.randn(6, 8) for _ in range(2)]
        forward, graph = random_forward(chance, weights), Graph(CPU, shared, fold=fold)
        counted = mock.Mock(wraps=forward)
        for _ in range(3):
            x = torch.randn(6, 8)
            with mode():
                torch.testing.assert_close(graph.run(counted, x), forward(x))
        assert counted.call_count == 1
        chance.choice(weights).data[chance.randrange(6), chance.randrange(8)] += 1
        with mode():
            assert (fold and graph.is_stale()) or all(map(torch.allclose, graph.run(counted, x), forward(x)))


@torch.inference_mode()
def test_state_outside_is_read_and_written_in_place(gpu):
    x, total, weight = (torch.randn(shape, device=gpu) for shape in ((2, 8), (2, 3), (3, 8)))
    step = mock.Mock(wraps=lambda: (total.add_(fused.few_row_linear(x, weight, None, "relu") * 2),))
    graph, wanted = Graph(x.device), total.clone()
    for _ in range(4):
        wanted += 2 * (x.normal_() @ weight.T).relu()
        torch.testing.assert_close(graph.run(step)[0], wanted)
    assert step.call_count == 1


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(
    "forward",
    [
        lambda x: x * 2 if x.sum() > 0 else x - 1,
        lambda x: x + float(x[0]),
        lambda x: x[x > 0],
        lambda x: x.nonzero(),
        lambda x: torch.tensor([1.0, 2.0, 3.0]).add_(x),
        lambda x: x.mul_(2) + 1,
        lambda x: torch.add(x, x, out=torch.empty(0)),
    ],
)
def test_what_a_replay_could_get_wrong_is_called_each_time(mode, forward):
    graph = Graph(CPU, fold=True)
    for _ in range(6):
        x = torch.randn(3)
        with mode():
            assert torch.equal(graph.run(lambda x: (forward(x),), ours := x.clone())[0], forward(x))
        assert torch.equal(ours, x)


@torch.no_grad()
def test_random_numbers_are_drawn_again():
    graph, x = Graph(CPU, fold=True), torch.zeros(9)
    draws = [graph.run(lambda x: (x + torch.rand(9),), x)[0].sum().item() for _ in range(3)]
    assert graph.replays and len(set(draws)) == 3


@torch.no_grad()
def test_a_long_chain_needs_few_buffers_and_constants_need_none():
    weight, shared = torch.randn(1024), scratch.Scratch()

    def forward(x):
        for _ in range(30):
            x = x * weight.sigmoid().sqrt()
        return (x,)

    graph = Graph(CPU, shared, fold=True)
    for _ in range(2):
        graph.run(forward, torch.ones(1024))
    assert shared.nbytes == 2 * weight.nbytes and len(graph._plan.recording.calls) == 30


@torch.no_grad()
def test_graphs_record_a_second_call_and_follow_their_module():
    layer, x = nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4)), torch.randn(2, 4)
    forward, state = mock.Mock(wraps=lambda x: (layer(x) * layer[0].bias.exp(),)), ModuleState(layer)

    def calls_in_four_runs():
        forward.reset_mock()
        for _ in range(4):
            (got,) = state.graphs.run("key", forward, [x.normal_()], clones)
            torch.testing.assert_close(got, layer(x) * layer[0].bias.exp())
        return forward.call_count

    assert calls_in_four_runs() == 2
    layer[0].weight.data[1, 2] = 5  # which a replay reads in place
    assert state.matches(layer) and calls_in_four_runs() == 0
    layer[0].bias.data[3] = 2  # which a constant came from
    assert calls_in_four_runs() == 2
    layer[1].eps = 0.5
    assert not state.matches(layer)
    layer[1].register_forward_hook(lambda *_: None)
    state = ModuleState(layer)
    assert calls_in_four_runs() == 4


@torch.no_grad()
def test_a_scratch_sheds_what_a_far_larger_graph_needed(monkeypatch):
    monkeypatch.setattr(scratch, "_KEPT_BYTES", 1 << 12)
    shared = scratch.Scratch()

    def held(count):
        graph = Graph(CPU, shared)
        for _ in range(2):
            graph.run(lambda x: (x + 1,), torch.zeros(count))
        return shared.nbytes

    assert held(8192) == held(4096) > held(1024) == 8192


@pytest.fixture
def cuda_events(monkeypatch):
    """What a program would tell torch.cuda."""
    events = []

    def stream(name):
        return mock.Mock(
            label=name, wait_stream=lambda other: events.append(f"{name} waits for {other.label}")
        )

    @contextmanager
    def on_stream(chosen):
        events.append(f"on {chosen.label}")
        yield

    graph = mock.Mock(replay=lambda: events.append("launch"), capture_end=lambda: events.append("end"))
    graph.capture_begin = lambda pool, capture_error_mode: events.append(capture_error_mode)
    monkeypatch.setattr(replay, "_capture_stream", lambda device: stream("own"))
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: stream("current"))
    monkeypatch.setattr(torch.cuda, "stream", on_stream)
    monkeypatch.setattr(torch.cuda, "CUDAGraph", lambda: graph)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: "end" not in events)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (1, 2))
    monkeypatch.setattr(torch.cuda, "graph_pool_handle", lambda: (0, 1))
    for name, event in ("clearCublasWorkspaces", "workspace"), ("endAllocateToPool", "leave pool"):
        monkeypatch.setattr(torch._C, f"_cuda_{name}", lambda *_, x=event: events.append(x), raising=False)
    return events


def test_a_program_runs_once_on_the_stream_that_captures_it(cuda_events):
    program = replay.Program(lambda: cuda_events.append("play"), torch.device("cuda", 3))
    for _ in range(3):
        program()
    warm_up = ["own waits for current", "on own", "play", "current waits for own"]
    assert cuda_events == [
        *warm_up,
        "workspace",
        "thread_local",
        "play",
        "end",
        "workspace",
        "launch",
        "launch",
    ]


def test_a_failed_capture_is_ended_and_each_kernel_is_launched(cuda_events, monkeypatch):
    monkeypatch.setattr(backend, "strict", False)
    play = mock.Mock(side_effect=[None, RuntimeError("invalidated"), None, None])
    program = replay.Program(play, torch.device("cuda", 3))
    with pytest.warns(UserWarning, match="could not be captured: invalidated") as caught:
        for _ in range(3):
            program()
    assert len(caught) == 1 and play.call_count == 4
    assert cuda_events[-5:] == ["end", "workspace", "leave pool", "workspace", "thread_local"]
