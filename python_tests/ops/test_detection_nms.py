import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

from python_tests.peers import nms as peer
from visionkern import ops, reference
from visionkern.nn.nms import BatchedNMS
from visionkern.runtime.graph import Graph

INF, NAN = math.inf, math.nan


def inputs(batch, count, classes, kind="clustered"):
    boxes = torch.stack([peer.boxes_of(kind, count) for _ in range(batch)])
    return boxes, torch.rand(batch, count, classes)


def assert_same(got, wanted):
    torch.testing.assert_close(got, wanted, rtol=0, atol=0, equal_nan=True)


def assert_as_torchvision(boxes, scores, class_ids=None, **given):
    """Against the steps that a detector takes around torchvision, for each image."""
    found, options = ops.detection_nms(boxes, scores, class_ids=class_ids, **given), BatchedNMS(**given)
    for image, table in enumerate(scores.float()):
        table = table.where(table > options.score_threshold, -INF)
        if options.multi_label:
            indices, labels = (table > -INF).nonzero().T
        else:
            indices = (table.amax(1) > -INF).nonzero()[:, 0]
            labels = table[indices].argmax(1)
        values = table[indices, labels]
        if class_ids is not None:
            labels = class_ids[image, indices].long()
        order = values.argsort(descending=True, stable=True)
        order = order[labels[order] >= 0][: options.max_candidates]
        groups = labels[order] * (not options.class_agnostic)
        kept = peer.batched_nms(
            boxes[image, indices[order]].float(), values[order], groups, options.iou_threshold
        )
        kept = order[kept[: options.max_detections]]
        assert found.counts[image] == len(kept)
        for got, wanted, padding in [
            (found.boxes, boxes[image, indices[kept]].float(), 0),
            (found.scores, values[kept], 0),
            (found.class_ids, labels[kept], -1),
            (found.indices, indices[kept], -1),
        ]:
            rest = wanted.new_full((options.max_detections - len(kept), *wanted.shape[1:]), padding)
            torch.testing.assert_close(got[image], torch.cat([wanted, rest]), rtol=0, atol=0, equal_nan=True)
    return found


def test_known_values(backend):
    boxes = torch.tensor([[[0.0, 0, 9, 9], [0, 0, 9, 8], [20, 0, 29, 9], [40, 0, 49, 9]]])
    scores = torch.tensor([[[0.9, 0.5], [0.8, 0.8], [NAN, 0.3], [0.1, NAN]]])

    def pairs(scores=scores, **options):
        found = ops.detection_nms(boxes, scores, **options)
        return torch.stack([found.indices, found.class_ids], 2)[0, : found.counts[0]].tolist()

    assert pairs() == pairs(multi_label=True, class_agnostic=True) == [[0, 0], [2, 1]]
    assert pairs(score_threshold=0.1) == [[0, 0], [2, 1]]  # rounded to float32, as torch compares
    assert pairs(multi_label=True) == [[0, 0], [1, 1], [2, 1]]
    assert pairs(multi_label=True, max_detections=2) == [[0, 0], [1, 1]]
    assert pairs(multi_label=True, max_candidates=2) == [[0, 0]]
    assert pairs(scores[..., 1:], class_ids=torch.tensor([[2**40, 0, -1, 3]])) == [[1, 0], [0, 2**40]]


@settings(max_examples=25)
@given(
    st.tuples(st.integers(1, 3), st.integers(0, 70), st.sampled_from([1, 2, 7, 16, 33, 270])),
    st.sampled_from(peer.KINDS),
    st.sampled_from([torch.float32, torch.float16, torch.bfloat16]),
    st.fixed_dictionaries(
        {
            "score_threshold": st.sampled_from([0.25, 0.001, 0.0, 0.99, -INF, 1.5]),
            "iou_threshold": st.sampled_from([0.7, 0.3, 0.0, -1.0, 1.0]),
            "max_detections": st.sampled_from([20, 1, 3, 100]),
            "max_candidates": st.sampled_from([200, 1, 30]),
            "multi_label": st.booleans(),
            "class_agnostic": st.booleans(),
        }
    ),
    st.integers(0, 999),
)
def test_equals_the_steps_around_torchvision(backend, shape, kind, dtype, options, seed):
    torch.manual_seed(seed)
    boxes, scores = inputs(*shape, kind)
    odd = torch.tensor([NAN, INF, -INF, -0.0, -3, 7])[torch.randint(6, shape)]
    scores = scores.round(decimals=1 + seed % 5).where(torch.rand(shape) < 0.98, odd)
    ids = (
        torch.randint(-1, 3, shape[:2], dtype=[torch.int32, torch.int64][seed % 2]) if shape[2] == 1 else None
    )
    assert_as_torchvision(boxes.to(dtype), scores.to(dtype), ids, **options)


SCORES = {
    "uniform": lambda size: torch.rand(size),
    "rising": lambda size: torch.linspace(0, 1, size),
    "equal": lambda size: torch.full((size,), 0.5),
    "equal and large": lambda size: torch.full((size,), 1e30),
    "two values": lambda size: (torch.rand(size) < 0.001) / 4 + 0.5,
    "logits": lambda size: 9 * torch.randn(size),
    "subnormal": lambda size: torch.rand(size) * 1e-41,
}


@pytest.mark.parametrize("kind", SCORES)
def test_the_best_of_many_labels(kernels, kind):
    count, classes = (130, 71) if "emulated" in kernels else (1000, 271)
    boxes, scores = inputs(1, count, classes)[0], SCORES[kind](count * classes).view(1, count, classes)
    options = {"score_threshold": 0, "multi_label": True, "max_candidates": 150}
    # With nothing suppressed, the result is the choice of candidates itself.
    assert assert_as_torchvision(boxes, scores, iou_threshold=1, **options).counts == 150
    assert_as_torchvision(boxes, scores, max_detections=5, class_agnostic=True, iou_threshold=0.1, **options)


@pytest.mark.parametrize("multi_label", [False, True])
def test_late_candidates_count_when_few_survive(kernels, multi_label):
    boxes, scores = inputs(2, 4300, 2)
    early = scores.amax(2) > 0.1
    boxes[0, early[0]] = torch.tensor([0.0, 0, 9, 9])  # the other image is full at once
    found = assert_as_torchvision(
        boxes, scores, score_threshold=0, max_detections=12, multi_label=multi_label
    )
    assert found.counts.tolist() == [12, 12] and not early[0, found.indices[0, 2:]].any()
    for most in 2048, 2100:
        assert_as_torchvision(boxes[:1], scores[:1], max_candidates=most, multi_label=multi_label)


@pytest.mark.parametrize("multi_label", [False, True])
def test_threads_change_nothing(multi_label):
    boxes, scores = inputs(3, 3000, 400)
    options = {"score_threshold": 0.001, "multi_label": multi_label, "max_candidates": 2500}
    scores, before = scores.half(), torch.get_num_threads()
    wanted = assert_as_torchvision(boxes, scores, **options)
    try:
        for threads in 1, 3, 7:
            torch.set_num_threads(threads)
            assert_same(ops.detection_nms(boxes, scores, **options), wanted)
    finally:
        torch.set_num_threads(before)


@pytest.mark.parametrize("multi_label", [False, True])
def test_views_and_empty_axes(backend, multi_label):
    rows = torch.cat(inputs(2, 30, 5), 2)
    for given_rows in rows, rows.mT.contiguous().mT, rows[:1].expand(3, -1, -1), rows[:, ::2]:
        assert_as_torchvision(given_rows[..., :4], given_rows[..., 4:], multi_label=multi_label)
    for empty in rows[:0], rows[:, :0], rows[..., :4]:
        found = ops.detection_nms(empty[..., :4], empty[..., 4:], multi_label=multi_label)
        assert found.boxes.shape == (len(empty), 300, 4) and not found.boxes.any()
        assert not found.counts.any() and (found.indices == -1).all()


def test_float64_is_not_narrowed():
    boxes, scores = inputs(2, 60, 3)
    boxes, wanted = boxes.round(), ops.detection_nms(boxes.round(), scores, iou_threshold=0.654321)
    found = ops.detection_nms(boxes.double() + 1e10, scores.double(), iou_threshold=0.654321)
    assert found.boxes.dtype == torch.float64 and torch.equal(found.indices, wanted.indices)


def test_it_is_one_op():
    class Log(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(func.name())
            return func(*args, **kwargs or {})

    seen, (boxes, scores) = [], inputs(2, 30, 5)
    with Log():
        ops.detection_nms(boxes, scores, multi_label=True)
    assert seen == ["visionkern::detection_nms"]


@pytest.mark.parametrize("multi_label", [False, True])
def test_a_graph_replays_it(gpu, multi_label):
    given, options = (
        [x.to(gpu) for x in inputs(2, 60, 30)],
        {"multi_label": multi_label, "max_candidates": 50},
    )
    graph = Graph(given[0].device)
    graph.run(lambda *given: tuple(ops.detection_nms(*given, **options)), *given)
    fresh = inputs(2, 60, 30)
    fresh[1][0, 5:] = 0
    outputs = graph.run(None, *(x.to(gpu) for x in fresh))
    assert_same(ops.Detections(*(x.cpu() for x in outputs)), reference.detection_nms(*fresh, **options))


def test_the_layer_holds_the_options_and_compiles():
    options = {"score_threshold": 0.5, "max_detections": 7, "multi_label": True, "class_agnostic": True}
    layer, (boxes, scores) = BatchedNMS(**options), inputs(2, 90, 4)
    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    assert_same(compiled(boxes, scores.requires_grad_()), reference.detection_nms(boxes, scores, **options))
    layer.iou_threshold, ids = 0.1, torch.randint(5, (2, 90))
    wanted = reference.detection_nms(boxes, scores[..., :1], class_ids=ids, iou_threshold=0.1, **options)
    assert_same(layer(boxes, scores[..., :1], ids), wanted)
    assert "max_detections=7" in repr(layer)
    with pytest.raises(ValueError, match="max_detections must be 1 to"):
        BatchedNMS(max_detections=0)


def test_mistakes_are_named():
    boxes, scores = inputs(1, 2, 3)
    ids, wide = torch.zeros(1, 2, dtype=torch.int64), scores[..., :1].expand(1, 2, 2**29)
    for error, message, changed in [
        (TypeError, "scores must be a torch.Tensor", {"scores": None}),
        (
            TypeError,
            "class_ids must be torch.int32 or",
            {"scores": scores[..., :1], "class_ids": ids.float()},
        ),
        (TypeError, "max_detections must be an integer", {"max_detections": 3.5}),
        (ValueError, r"boxes must have shape \[batch, n, 4\]", {"boxes": boxes[0]}),
        (ValueError, r"scores must have shape \[1, 2, classes\]", {"scores": scores.mT}),
        (ValueError, r"with class_ids, scores must have shape \[1, 2, 1\]", {"class_ids": ids}),
        (ValueError, "score_threshold must be a number", {"score_threshold": NAN}),
        (ValueError, "max_candidates must be 1 to", {"max_candidates": 0}),
        (
            ValueError,
            "max_candidates must be 1 to",
            {"scores": wide, "multi_label": True, "max_candidates": 2**25},
        ),
        (ValueError, r"2\^30 scores", {"scores": scores[..., :1].expand(1, 2, 2**30)}),
    ]:
        with pytest.raises(error, match=message):
            ops.detection_nms(**{"boxes": boxes, "scores": scores} | changed)
