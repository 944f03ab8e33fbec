"""Whole predictions, ours beside the official stacks."""

import pytest

from benchmarks.models import MODELS


@pytest.mark.parametrize("side", ["ours", "theirs"])
@pytest.mark.parametrize("key", ["florence2-base", "detr", "yolo-80", "yolo-1203"])
def test_prediction(benchmark, key, side):
    model = MODELS[key]
    benchmark.group = f"{model.name}, float32"
    predict = getattr(model, side)(device="cpu", dtype="float32")
    assert predict()  # also the warm-up
    benchmark.pedantic(predict, rounds=3 * model.repeats)
