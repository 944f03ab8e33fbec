"""Non-maximum suppression of boxes. benchmarks/nms.py has the peers that are not plain PyTorch."""

import math
from functools import partial

import torch
from torch import Tensor

from ... import ops
from . import Draw, Samples, Timed, Work, register

IOU_THRESHOLD = 0.7

# torch.compile unrolls the peers' loops for minutes, into code that can abort the process.
_eager = partial(Timed, may_compile=False)


def scene(count: int, classes: int) -> tuple[Tensor, Tensor, Tensor]:
    """Boxes, scores and class ids, as a detector gives them: about 30 noisy boxes for each object."""
    objects = max(1, count // 30)
    centres, sides = 640 * torch.rand(objects, 2), 20 + 150 * torch.rand(objects, 2)
    owners = torch.randint(objects, (count,))
    corners = torch.cat([centres - sides / 2, centres + sides / 2], 1)[owners]
    noise = 0.07 * sides.repeat(1, 2)[owners] * torch.randn(count, 4)
    return corners + noise, torch.rand(count), torch.randint(classes, (objects,))[owners]


def _greedy(boxes: Tensor, labels: Tensor, steps: int) -> Tensor:
    """The first places that are kept of sorted boxes [batch, n, 4]. As ours, it never waits for a GPU."""
    low, high = boxes[..., :2], boxes[..., 2:]
    areas, waiting = (high - low).prod(2), torch.ones_like(labels, dtype=torch.bool)
    images, kept = torch.arange(len(boxes), device=boxes.device)[:, None], []
    for _ in range(steps):
        best = images, waiting.byte().argmax(1, keepdim=True)
        shared = (high.minimum(high[best]) - low.maximum(low[best])).clamp(min=0).prod(2)
        waiting &= (shared / (areas[best] + areas - shared) <= IOU_THRESHOLD) | (labels != labels[best])
        kept.append(best[1])
    return torch.cat(kept, 1)


def _boxes(draw: Draw, *shape: int) -> Tensor:
    """Most of them overlap."""
    corners = draw.float32(*shape, 4)
    corners[..., 2:] += 5
    return corners


def _batched(count: int, classes: int, dtype: torch.dtype) -> Work:
    boxes, scores, labels = scene(count, classes)
    scores = scores.to(dtype).float()
    length = len(ops.batched_nms(boxes, scores, labels, IOU_THRESHOLD))

    # Both are told how many are kept, which a GPU would have to wait for.
    def ours() -> Tensor:
        return torch.ops.visionkern.batched_nms(boxes, scores, labels, IOU_THRESHOLD)[1][:length]

    def peer() -> Tensor:
        order = scores.argsort(descending=True, stable=True)
        return order[_greedy(boxes[None, order], labels[None, order], length)[0]]

    return Work(ours, peer, 0, boxes.nbytes + scores.nbytes + 2 * labels.nbytes)


@register(_eager("1000, 80 classes", "sort + a loop", partial(_batched, 1000, 80)), dtypes=[torch.float32])
def batched_nms(draw: Draw) -> Samples:
    yield _boxes(draw, 70), draw.float32(70), draw.float32(70).long(), 0.5
    yield _boxes(draw, 2100), draw.float32(2100).round(), None, 0.3  # two tiles to merge, and two rounds


def _detection(batch: int, count: int, classes: int, multi_label: bool, dtype: torch.dtype) -> Work:
    boxes = scene(batch * count, 1)[0].view(batch, count, 4)
    scores = (2 * torch.randn(batch, count, classes) - math.log(classes) - 5).sigmoid().to(dtype)
    most, candidates, threshold = 100, 3000, 0.001

    def ours() -> Tensor:
        return ops.detection_nms(
            boxes,
            scores,
            score_threshold=threshold,
            max_detections=most,
            max_candidates=candidates,
            multi_label=multi_label,
        ).scores

    # Far more than `most` survive here, so the peer can leave the threshold out.
    def peer() -> Tensor:
        if multi_label:
            best, places = scores.flatten(1).topk(candidates)
            places, order = places.sort()  # topk leaves ties in any order
            best, order = best.gather(1, order).sort(descending=True, stable=True)
            places = places.gather(1, order)
            indices, labels = places // classes, places % classes
        else:
            best, labels = scores.max(2)
            best, indices = (x[:, :candidates] for x in best.sort(descending=True, stable=True))
            labels = labels.gather(1, indices)
        return best.gather(1, _greedy(boxes.take_along_dim(indices[..., None], 1), labels, most)).float()

    return Work(ours, peer, 0, boxes.nbytes + scores.nbytes)


@register(
    _eager("4x8400x80", "max + sort + a loop", partial(_detection, 4, 8400, 80, False)),
    _eager("8400x1203, multi", "topk + a loop", partial(_detection, 1, 8400, 1203, True)),
    dtypes=[torch.float32],
)
def detection_nms(draw: Draw) -> Samples:
    for dtype, classes, most in (torch.float32, 3, 4), (torch.float16, 20, 30), (torch.bfloat16, 130, 9):
        boxes, scores = _boxes(draw, 2, 20), draw.float32(2, 20, classes).sigmoid().to(dtype)
        for multi_label in False, True:
            yield boxes, scores, None, 0.1, 0.4, most, 50, multi_label, dtype == torch.float16
    ids = draw.float32(2, 40).int()
    yield _boxes(draw, 2, 40), draw.float32(2, 40, 1), ids, -0.5, 0.4, 20, 30, False, False
