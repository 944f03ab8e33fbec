"""The timed cases: at their own shapes and at others, and as a model's calls find them."""

import random
from dataclasses import replace
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import visionkern as vk
from visionkern.bench import measure, room
from visionkern.bench.choose import case_named, cases_by_op
from visionkern.ops import cases
from visionkern.ops.cases import Timed, Work, all_cases, attention, box_nms, timed_cases

CPU = torch.device("cpu")
EXAMPLES = cases_by_op()


def assert_same_work(work, peers):
    ours = work.ours().clone()
    for name, peer in peers:
        theirs = peer()
        theirs = theirs if torch.is_tensor(theirs) else torch.tensor([int(x) for x in theirs])
        torch.testing.assert_close(
            ours, theirs, rtol=1e-4, atol=1e-4, msg=lambda x, name=name: f"{name}: {x}"
        )


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize(
    "case",
    [*timed_cases(CPU), Timed(attention._flex, "300x2x32,text=30", op="flex")],
    ids=lambda case: case.name,
)
def test_each_benchmark_times_the_same_work_on_both_sides(case):
    work = case.make(torch.float32)
    assert_same_work(work, list(work.peers.items())[:1])
    assert case.at(case.shape) == case


def small_cases(example, count):
    """At random shapes that the op takes, with some options changed."""
    draw, axes, found = random.Random(0), example.axes, []
    for _ in range(200):
        values = {name: draw.choice([1, 2, 3, 4, 6, 9, 12]) for name in axes.names}
        for name, default in axes.options.items():
            others = {bool: [True], int: [1, 2, 3], str: ["relu", "gelu"]}[type(default)]
            values[name] = draw.choice([default, draw.choice(others)])
        try:
            work = (case := example.at(axes.write(values))).make(torch.float32)
            work.ours()
        except ValueError:
            continue
        if len(found := [*found, (case, work)]) == count:
            return found
    raise AssertionError(f"{example.op} takes too few shapes")


@pytest.mark.parametrize("op", EXAMPLES)
def test_every_peer_agrees_at_any_shape(op):
    for _, work in small_cases(EXAMPLES[op], 8):
        assert_same_work(work, work.peers.items())


@pytest.mark.parametrize("op", [op for op, each in all_cases().items() if f"visionkern::{op}" in each.like])
def test_a_call_is_found_as_a_case_that_makes_the_same_call(op):
    for case, work in small_cases(EXAMPLES[op], 4):
        with torch.no_grad():
            (found,) = (x for x in vk.bench.shapes_called(work.ours) if x.shape)
            again = EXAMPLES[found.op].at(found.shape).make(torch.float32)
            assert [x.shape for x in vk.bench.shapes_called(again.ours) if x.shape] == [found.shape]
        assert again.ours().numel() == work.ours().numel() or op == "batched_nms", case.name
        assert again.flops == work.flops or op == "paged_attention", case.name  # whose keys are rounded up


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_torchs_own_layers_are_found(mode):
    nn, q = torch.nn, torch.randn(2, 3, 5, 8)
    layers = nn.Conv2d(3, 8, 3, 2, 1), nn.Conv2d(8, 8, 3, 1, 1, groups=8), nn.Linear(5, 5), nn.Linear(5, 5)
    model, x = nn.Sequential(*layers), torch.randn(2, 3, 12, 10)
    with mode():
        found = vk.bench.shapes_called(
            lambda: (model(x), nn.functional.scaled_dot_product_attention(q, q, q, is_causal=True))
        )
    assert {(x.op, x.shape, x.dtype, x.calls) for x in found if x.shape} == {
        ("convolve", "2x12x10x3x8,stride=2", "float32", 1),
        ("gemm", "96x5x5", "float32", 2),
        ("hybrid_attention", "2x5x3x8,text=4", "float32", 1),
    }
    assert [x.calls for x in found if x.op.startswith("aten::conv")] == [1]  # the grouped one
    assert sum(x.share for x in found) == pytest.approx(1)
    assert found == sorted(found, key=lambda x: -x.share)


@pytest.mark.parametrize(
    "text",
    ["56x56x3x32,window=7", "(1, 56, 56, 3, 32), window = 7", "1×56×56×3×32 WINDOW=7", "56*56*3*32;window=7"],
)
def test_a_shape_has_one_name_however_it_is_typed(text):
    assert EXAMPLES["window_attention"].at(text).shape == "56x56x3x32,window=7"


@given(
    st.sampled_from(list(EXAMPLES)),
    st.text("0123456789x,=- .e²", max_size=12),
    st.sampled_from(["", ",dim="]),
)
def test_any_text_is_a_shape_or_gets_the_axes_and_an_example(op, text, option):
    example = EXAMPLES[op]
    try:
        case = example.at(option + text)
    except ValueError as error:
        assert str(error).endswith(f"Its shape is {example.axes}; for example {example.shape}")
    else:
        assert case.at(case.shape) == case


def test_names_alone_change_the_example():
    assert case_named("vk.ops.NMS").at("classes=3").name == "batched_nms 1000,classes=3"
    assert case_named("conv2d").at("batch=2, stride=2").shape == "2x50x67x256x256,stride=2,activation=gelu"


@pytest.mark.parametrize("op", EXAMPLES)
def test_a_shape_that_is_too_large_is_refused_and_one_that_fits_is_not(op):
    example = EXAMPLES[op]
    ((small, _),) = small_cases(example, 1)
    assert 0 < room.bytes_needed(small, torch.float32, CPU) < 1e8
    huge = example.at(",".join(f"{name}=2000000000" for name in example.axes.names))
    with (
        mock.patch.object(room, "bytes_free", lambda _: 1e9),
        pytest.raises(ValueError, match="Its shape is"),
    ):
        room.expect_room(huge, torch.float32, CPU, example)


def test_the_results_and_a_peers_mask_count_towards_memory():
    assert 4e10 < room.bytes_needed(EXAMPLES["gemm"].at("100000x8x100000"), torch.float32, CPU) < 9e10
    masked, plain = (EXAMPLES["hybrid_attention"].at(f"100000x1x8,text={text}") for text in (5, 0))
    assert (
        room.bytes_needed(plain, torch.float32, CPU)
        < 1e8
        < 1e10
        < room.bytes_needed(masked, torch.float32, CPU)
    )


def test_nms_has_a_loop_for_its_peer_only_without_a_library(monkeypatch):
    case = case_named("nms")
    assert list(case.make(torch.float32).peers) == ["torchvision", "OpenCV", "powerboxes"]
    monkeypatch.setattr(box_nms, "installed", lambda name: None)
    work = case.make(torch.float32)
    assert list(work.peers) == ["sort + a loop"]
    assert_same_work(work, work.peers.items())


def test_a_package_that_is_broken_is_no_peer(tmp_path, monkeypatch):
    (tmp_path / "broken_peer.py").write_text("raise RuntimeError('operator nms does not exist')")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.warns(match="broken_peer is no peer.*operator nms"):
        assert cases.installed("broken_peer") is cases.installed("absent_peer.ops") is None


def test_a_gpu_takes_its_own_cases_first_and_only_they_are_quick():
    small, every = (timed_cases(torch.device(kind)) for kind in ("cpu", "cuda"))
    small = [case for case in small if case.op not in ("convolve", "gemm")]  # which have no CUDA kernel
    large, rest = every[: -len(small)], every[-len(small) :]
    assert [case.name for case in rest] == [case.name for case in small]
    assert all(case.gpu_only for case in large) and not any(case.gpu_only or case.quick for case in rest)
    assert {case.op for case in large if case.quick} == {case.op for case in small if case.quick} != set()


def test_a_row_takes_the_fastest_peer_that_runs(monkeypatch, machine):
    """Each call gives its own seconds."""
    monkeypatch.setattr("visionkern.bench.timer.elapsed", lambda call: call())
    monkeypatch.setattr(torch, "compile", lambda call: lambda: call() * 2)
    peers = {"a": lambda: 0.004, "b": lambda: 0.003, "slow": lambda: 1, "broken": lambda: 1 / 0}
    case = Timed(lambda dtype, n: Work(lambda: 0.002, peers, 0, 3_000_000), "1")
    with pytest.warns(match="the peer broken is left out"):
        timing = measure.time_case(case, "float32", machine, seconds=0.001)
    assert (timing.peer, timing.ratio, timing.ceiling_share) == ("b", 1.5, 0.5)
    assert list(timing.peer_turns_ms) == ["a", "b"]
    timing = measure.time_case(replace(case, must_compile=True), "float32", machine, seconds=0.001)
    assert (list(timing.peer_turns_ms), timing.ratio) == (["a, compiled"], 4)


def test_time_op_leaves_the_callers_random_numbers(machine):
    before = torch.get_rng_state()
    timing = vk.bench.time_op("linear", (40, 8, 16), torch.bfloat16, seconds=0.001)
    assert (timing.key, timing.flops) == (("gemm", "40x8x16", "bfloat16"), 2 * 40 * 8 * 16)
    assert torch.equal(before, torch.get_rng_state())
    with pytest.raises(ValueError, match="dtype must be one of float32"):
        vk.bench.time_op("gemm", "4x4x4", torch.float64)
