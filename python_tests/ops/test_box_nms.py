import math

import pytest
import torch
import torchvision
from hypothesis import given, settings
from hypothesis import strategies as st

from python_tests.peers import nms as peer
from visionkern import ops, reference
from visionkern.ops.cases.box_nms import scene

INF, NAN = math.inf, math.nan
THRESHOLDS = st.sampled_from([0.7, 0.5, 0.3, 1 / 3, 0.6, 0.0, -0.0, 0.999, 1.0, 2.0, -1e-60, -0.5, -INF])
IDS = torch.tensor([0, 1, -1, 2**32, 2**32 + 1, 2**63 - 1, -(2**63), 2**31])


def keep(rows, threshold, scores=None):
    scores = torch.zeros(len(rows)) if scores is None else torch.tensor(scores)
    return ops.nms(torch.tensor(rows, dtype=torch.float32), scores, threshold).tolist()


def test_only_kept_boxes_suppress(backend):
    chain = [[0, 0, 4, 1], [1, 0, 5, 1], [2, 0, 6, 1]]
    assert keep(chain, 0.5) == [0, 2]
    assert keep(chain, 0.5, [0.0, 1.0, 0.0]) == [1]


def test_nan_scores_come_first_and_ties_go_to_the_lower_index(backend):
    scores = [-0.0, 1e-45, -NAN, 0.0, INF, -INF, NAN, -1.0, -0.0, INF]
    assert keep([[0, 0, 1, 1]] * 10, 1, scores) == [2, 6, 4, 9, 1, 0, 3, 8, 7, 5]
    assert keep([[0, 0, 1, 1]] * 10, 0.5, scores) == [2]


def test_a_float32_iou_meets_a_double_threshold(backend):
    pair, iou = [[0, 0, 10, 1], [0, 0, 3, 1]], float(torch.tensor(0.3))
    assert iou > 0.3 and keep(pair, 0.3) == keep(pair, math.nextafter(iou, 0)) == [0]
    assert keep(pair, iou) == [0, 1]


def test_odd_boxes_are_kept_and_suppress_nothing(backend):
    square = [0, 0, 2, 2]
    for odd in (
        [1, 1, 1, 1],
        [2, 0, 0, 2],
        [2, 2, 0, 0],
        [0, 0, NAN, 2],
        [0, 0, INF, 2],
        [-INF, -INF, INF, INF],
    ):
        assert keep([odd, square, odd, square], 0) == [0, 1, 2]


def test_thresholds_outside_0_to_1(backend):
    rows = [[0, 0, 1, 1], [0, 0, 1, 1], [5, 5, 6, 6], [NAN, 0, 1, 1]]
    assert keep(rows, 1) == keep(rows, INF) == [0, 1, 2, 3]
    assert keep(rows, 0) == [0, 2, 3]
    assert keep(rows, -1e-300) == [0, 3]


def test_no_boxes(backend):
    for dtype in torch.float32, torch.float64:
        boxes, scores = torch.empty(0, 4, dtype=dtype), torch.empty(0, dtype=dtype)
        for kept in ops.nms(boxes, scores, 0.5), ops.batched_nms(boxes, scores, scores.long(), 0.5):
            assert (kept.shape, kept.dtype) == ((0,), torch.int64)


@settings(max_examples=30)
@given(st.sampled_from(peer.KINDS), st.integers(0, 150), st.integers(1, 8), THRESHOLDS, st.integers(0, 999))
def test_equals_torchvision(backend, kind, count, classes, threshold, seed):
    torch.manual_seed(seed)
    boxes, labels = peer.boxes_of(kind, count), IDS[torch.randint(classes, (count,))]
    scores = torch.randn(count).round(decimals=seed % 4).where(torch.rand(count) < 0.97, NAN)
    assert torch.equal(ops.nms(boxes, scores, threshold), torchvision.ops.nms(boxes, scores, threshold))
    wanted = peer.batched_nms(boxes, scores, labels, threshold)
    assert torch.equal(ops.batched_nms(boxes, scores, labels, threshold), wanted)


@pytest.mark.parametrize("kind", peer.KINDS)
def test_trees_and_rounds_equal_torchvision(kernels, kind):
    sizes = {2100: 0.1} if "emulated" in kernels else {512: 0.9, 513: -0.1, 2100: 0.0, 3000: 0.5, 4200: 0.7}
    for count, threshold in sizes.items():
        boxes, scores = peer.boxes_of(kind, count), torch.rand(count)
        assert torch.equal(ops.nms(boxes, scores, threshold), torchvision.ops.nms(boxes, scores, threshold))


def test_classes_of_every_size(kernels):
    count = 4200 if "emulated" in kernels else 20000  # several rounds on a GPU, and threads on a CPU
    boxes, scores = scene(count, 1)[0] * 2.0**-78, torch.rand(count).bfloat16().float()
    labels = (torch.rand(count) ** 3 * 12).long() * -(2**31)
    assert torch.equal(
        ops.batched_nms(boxes, scores, labels, 0.2), peer.batched_nms(boxes, scores, labels, 0.2)
    )


def test_100000_boxes(kernels):
    if "emulated" in kernels:
        pytest.skip("takes minutes in the emulator")
    boxes, scores, labels = scene(100_000, 200)
    wanted = peer.batched_nms(boxes, scores, labels, 0.7)
    assert torch.equal(ops.batched_nms(boxes, scores, labels, 0.7), wanted)
    # On whole pixels, classes can be moved apart without rounding. Then one class holds all the boxes.
    wanted = peer.batched_nms(boxes.round(), scores, labels, 0.7)
    assert torch.equal(ops.nms(boxes.round() + 2048 * labels[:, None], scores, 0.7), wanted)


def test_half_types_are_widened_and_views_are_read(backend, dtype):
    boxes, scores, labels = scene(90, 3)
    rows = torch.cat([scores[:, None], boxes, labels[:, None] / 4], 1).to(dtype).requires_grad_()
    wanted = peer.batched_nms(rows[:, 1:5].float(), rows[:, 0].float(), labels, 0.5)
    for idxs in rows[:, 5], labels.int(), labels.byte(), (labels - 1).short(), labels.to(torch.uint64):
        assert torch.equal(ops.batched_nms(rows[:, 1:5], rows[:, 0], idxs, 0.5), wanted)
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(ops.batched_nms(rows.T.contiguous().T[:, 1:5], rows[:, 0], labels, 0.5), wanted)


def test_float64_is_not_narrowed():
    boxes, scores, labels = scene(300, 3)
    boxes, scores = boxes.double() + 1e10, 1 + scores.double() / 1e12
    assert torch.equal(ops.nms(boxes, scores, 0.5), torchvision.ops.nms(boxes, scores, 0.5))
    assert torch.equal(
        ops.batched_nms(boxes, scores, labels, 0.5), peer.batched_nms(boxes, scores, labels, 0.5)
    )


def test_compiles_as_one_graph():
    torch.compiler.reset()
    compiled = torch.compile(ops.batched_nms, fullgraph=True, dynamic=True, backend="aot_eager")
    with torch._dynamo.config.patch(capture_scalar_outputs=True):
        for count in 60, 200:
            image = scene(count, 3)
            assert torch.equal(compiled(*image, 0.5), reference.batched_nms(*image, 0.5))


def test_mistakes_are_named():
    boxes, scores, labels = scene(2, 1)
    many = [x[:1].expand(2**24 + 1, *x.shape[1:]) for x in (boxes, scores, labels)]
    for error, message, *args in [
        (TypeError, "boxes must be a torch.Tensor, not ndarray", boxes.numpy(), scores, labels, 0.5),
        (TypeError, "idxs must be a torch.Tensor", boxes, scores, [0, 1], 0.5),
        (TypeError, "boxes must be torch.float32 or", boxes.long(), scores, labels, 0.5),
        (TypeError, "idxs must be real", boxes, scores, labels.cfloat(), 0.5),
        (ValueError, r"boxes must have shape \[n, 4\]", boxes[None], scores, labels, 0.5),
        (ValueError, r"scores must have shape \[2\]", boxes.double(), scores[:1], labels, 0.5),
        (ValueError, r"idxs must have shape \[2\]", boxes, scores, labels[:1], 0.5),
        (ValueError, "scores must be on cpu", boxes, scores.to("meta"), labels, 0.5),
        (ValueError, "iou_threshold must be a number", boxes, scores, labels, NAN),
        (ValueError, "up to 16777216 boxes", *many, 0.5),
    ]:
        with pytest.raises(error, match=message):
            ops.batched_nms(*args)
    with pytest.raises(ValueError, match=r"scores must have shape \[2\]"):
        torch.ops.visionkern.batched_nms(boxes, scores[:1], None, 0.5)
