"""What the GPU check makes of a family's answers and of its profile."""

from dataclasses import replace

import pytest
import torch
from torch.autograd import DeviceType
from torch.autograd.profiler_util import FunctionEventAvg

from benchmarks.device import TOLERANCE, difference, summary
from visionkern import Generation, Masks, Result

WANTED = Result(
    size=(40, 20),
    boxes=torch.tensor([[0.0, 0, 9, 9], [5, 5, 30, 15]]),
    scores=torch.tensor([0.5, 0.5]),
    class_ids=torch.tensor([0, 1]),
    generations=[Generation(None, [4, 5])],
)


def test_instances_agree_in_any_order():
    flipped = {name: getattr(WANTED, name).flip(0) for name in ("boxes", "scores", "class_ids")}
    assert difference(replace(WANTED, **flipped), WANTED) == 0


@pytest.mark.parametrize(
    "change",
    [
        {"boxes": WANTED.boxes + 0.1},
        {"boxes": WANTED.boxes * torch.nan},
        {"scores": torch.tensor([0.5, 0.51])},
        {"class_ids": torch.tensor([1, 0])},
        {"boxes": WANTED.boxes[[0, 0]], "class_ids": torch.tensor([0, 0])},
    ],
)
def test_a_changed_instance_is_beyond_the_tolerance(change):
    assert not difference(replace(WANTED, **change), WANTED) <= TOLERANCE


def test_masks_differ_by_their_share_of_the_pixels():
    def with_strip(length):
        ring = torch.tensor([[0.0, 0], [length, 0], [length, 2], [0, 2]])
        return replace(WANTED, masks=Masks.from_polygons([[ring]] * 2, WANTED.size))

    got, wanted = with_strip(10), with_strip(14)
    assert difference(got, wanted) == pytest.approx(0.01)


@pytest.mark.parametrize(
    ("got", "wanted", "said"),
    [
        (replace(WANTED, generations=[Generation(None, [4, 6])]), WANTED, "the tokens are"),
        (replace(WANTED, boxes=None), WANTED, "0 instances, and 2"),
        (Result(), Result(), "empty"),
    ],
)
def test_answers_that_cannot_be_compared_are_errors(got, wanted, said):
    with pytest.raises(ValueError, match=said):
        difference(got, wanted)


def event(key, place, count, microseconds):
    made = FunctionEventAvg()
    for name, value in {"key": key, "device_type": place, "count": count}.items():
        setattr(made, name, value)
    assert made.self_device_time_total == 0
    made.self_device_time_total = microseconds
    return made


def test_a_gpus_profile_counts_a_kernel_once_and_not_again_under_its_op():
    host = [event("aten::mm", DeviceType.CPU, 2, 500), event("cudaStreamSynchronize", DeviceType.CPU, 7, 0)]
    row = summary(
        [event("gemm", DeviceType.CUDA, 2, 500), event("ours", DeviceType.CUDA, 3, 1500), *host], True
    )
    assert [row[name] for name in ("kernels", "busy ms", "waits", "longest")] == [5, 2, 7, "ours"]
    with pytest.raises(ValueError, match="no kernel"):
        summary(host, True)
