"""Box NMS, ours beside each peer that is installed."""

import pytest
import torch

from benchmarks import nms
from visionkern.ops.cases.box_nms import scene


@pytest.mark.benchmark(max_time=0.5, warmup=True, warmup_iterations=2)
@pytest.mark.parametrize("side", ["ours", "torchvision", "OpenCV", "powerboxes"])
@pytest.mark.parametrize(("count", "classes"), nms.SCENES)
def test_nms(benchmark, count, classes, side):
    torch.manual_seed(0)
    image = scene(count, classes)
    if side not in (calls := nms.calls_for([image])):
        pytest.skip(f"{side} is not installed")
    benchmark.group = f"nms {count} boxes, classes: {classes}"
    kept, wanted = nms.listed(benchmark(calls[side])[0]), nms.expected(image).tolist()
    if side == "ours":
        assert kept == wanted
    else:  # the same work, up to the peer's rounding
        assert len(set(kept) ^ set(wanted)) <= len(wanted) / 1000
