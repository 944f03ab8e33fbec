"""Whole predictions, ours beside the official stacks."""

import pytest
import torch

from benchmarks import models, yolo_world


@pytest.fixture(scope="module")
def florence2(tmp_path_factory):
    return models.write_florence2(tmp_path_factory.mktemp("florence2"))


@pytest.mark.parametrize("side", models.SIDES)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_florence2_base(benchmark, florence2, dtype, side):
    if dtype == "bfloat16" and side != "ours" and not torch.ops.mkldnn._is_mkldnn_bf16_supported():
        pytest.skip("without bfloat16 hardware, one prediction takes transformers minutes")
    benchmark.group = f"Florence-2-base, 100 tokens, 3 beams, {dtype}"
    call = models.prediction("florence2", florence2, side, dtype)
    assert len(benchmark.pedantic(call, rounds=3, warmup_rounds=1)) == 101


@pytest.mark.parametrize("side", models.SIDES)
def test_detr(benchmark, side):
    benchmark.group = "DETR-R50, float32"
    assert benchmark.pedantic(
        models.prediction("detr", models.DETR, side, "float32"), rounds=7, warmup_rounds=1
    )


@pytest.fixture(scope="module", params=yolo_world.CLASSES)
def yolo_calls(request, tmp_path_factory):
    threads = torch.get_num_threads()
    path = yolo_world.peer.make(tmp_path_factory.mktemp("yolo"), "s", 2, request.param)
    torch.set_num_threads(threads)
    return request.param, yolo_world.calls_for(path, "cpu", "float32")


@pytest.mark.parametrize("side", yolo_world.SIDES)
def test_yolo_world_s(benchmark, yolo_calls, side):
    classes, calls = yolo_calls
    benchmark.group = f"YOLO-World-s v2, {classes} classes, float32"
    assert len(benchmark.pedantic(calls["predict", side], rounds=15, warmup_rounds=2))
