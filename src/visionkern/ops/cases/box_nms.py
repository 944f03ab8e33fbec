"""Non-maximum suppression of boxes."""

import math
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from ... import ops
from . import Draw, Peers, Samples, Timed, Work, installed, register
from .axes import shape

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
    """The first places that are kept of sorted boxes [batch, n, 4], and then zeros. No step waits."""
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


def drop_in(module: Any, boxes: Tensor, scores: Tensor, labels: Tensor) -> Callable[[], Tensor]:
    """A call of torchvision's interface."""
    if labels.any():
        return partial(module.batched_nms, boxes, scores, labels, IOU_THRESHOLD)
    return partial(module.nms, boxes, scores, IOU_THRESHOLD)


def libraries(boxes: Tensor, scores: Tensor, labels: Tensor) -> Peers:
    """The NMS of each package that is installed. Each has its input ready in its own format."""
    calls: Peers = {}
    if vision := installed("torchvision.ops"):
        calls["torchvision"] = drop_in(vision, boxes, scores, labels)
    if boxes.is_cpu and (cv2 := installed("cv2")):
        rectangles = torch.cat([boxes[:, :2].double(), boxes[:, 2:].double() - boxes[:, :2]], 1).numpy()
        nms, ids = (
            (cv2.dnn.NMSBoxesBatched, [labels.int().numpy()]) if labels.any() else (cv2.dnn.NMSBoxes, [])
        )
        calls["OpenCV"] = partial(nms, rectangles, scores.numpy(), *ids, 0, IOU_THRESHOLD)
    if boxes.is_cpu and (power := installed("powerboxes")):
        # Its R-tree has no classes, so each is moved to a place of its own, in float64.
        apart = (boxes.double() + 2048 * labels[:, None] if labels.any() else boxes).numpy()
        calls["powerboxes"] = partial(power.rtree_nms, apart, scores.double().numpy(), IOU_THRESHOLD, 0)
    return calls


def _batched(dtype: torch.dtype, boxes: int, *, classes: int = 1) -> Work:
    corners, scores, labels = scene(boxes, classes)
    scores = scores.to(dtype).float()
    ours = drop_in(ops, corners, scores, labels)
    length = cache(lambda: len(ours()))

    def loop() -> Tensor:
        order = scores.argsort(descending=True, stable=True)
        return order[_greedy(corners[None, order], labels[None, order], length())[0]]

    peers = libraries(corners, scores, labels) or {"sort + a loop": loop}
    return Work(ours, peers, 0, corners.nbytes + scores.nbytes + 2 * labels.nbytes, waits=True)


@register(
    _eager(_batched, "1000,classes=80", aliases=("nms",)),
    dtypes=[torch.float32],
    like=lambda boxes, idxs, **_: shape(len(boxes), classes=1 if idxs is None else len(idxs.unique())),
)
def batched_nms(draw: Draw) -> Samples:
    yield _boxes(draw, 70), draw.float32(70), draw.float32(70).long(), 0.5
    yield _boxes(draw, 2100), draw.float32(2100).round(), None, 0.3  # two tiles to merge, and two rounds


def _detection(
    dtype: torch.dtype,
    batch: int,
    boxes: int,
    classes: int,
    *,
    multi_label: bool = False,
    max_detections: int = 100,
    max_candidates: int = 3000,
) -> Work:
    corners = scene(batch * boxes, 1)[0].view(batch, boxes, 4)
    scores = (2 * torch.randn(batch, boxes, classes) - math.log(classes) - 5).sigmoid().to(dtype)
    candidates = min(max_candidates, boxes * classes if multi_label else boxes)
    most = min(max_detections, candidates)

    def ours() -> Tensor:
        limits: dict[str, Any] = {"max_detections": most, "max_candidates": candidates}
        return ops.detection_nms(corners, scores, score_threshold=0, multi_label=multi_label, **limits).scores

    def ranked() -> tuple[Tensor, Tensor, Tensor]:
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
        return corners.take_along_dim(indices[..., None], 1), best.float(), labels

    def loop() -> Tensor:
        chosen, best, labels = ranked()
        kept = _greedy(chosen, labels, most)
        return best.gather(1, kept) * ((kept > 0) | (torch.arange(most, device=kept.device) == 0))

    def by_image() -> Tensor:
        out = scores.new_zeros(batch, most, dtype=torch.float32)
        for row, chosen, best, labels in zip(out, *ranked(), strict=True):
            kept = vision.batched_nms(chosen, best, labels, IOU_THRESHOLD)[:most]
            row[: len(kept)] = best[kept]
        return out

    first, vision = "topk" if multi_label else "max + sort", installed("torchvision.ops")
    peers: Peers = {f"{first} + a loop": loop} | ({f"{first} + torchvision": by_image} if vision else {})
    return Work(ours, peers, 0, corners.nbytes + scores.nbytes, waits=bool(vision))


@register(
    _eager(_detection, "4x8400x80"),
    _eager(_detection, "8400x1203,multi_label=true"),
    dtypes=[torch.float32],
    like=lambda scores, **call: shape(
        *scores.shape, **{name: call[name] for name in ("multi_label", "max_detections", "max_candidates")}
    ),
)
def detection_nms(draw: Draw) -> Samples:
    for dtype, classes, most in (torch.float32, 3, 4), (torch.float16, 20, 30), (torch.bfloat16, 130, 9):
        boxes, scores = _boxes(draw, 2, 20), draw.float32(2, 20, classes).sigmoid().to(dtype)
        for multi_label in False, True:
            yield boxes, scores, None, 0.1, 0.4, most, 50, multi_label, dtype == torch.float16
    ids = draw.float32(2, 40).int()
    yield _boxes(draw, 2, 40), draw.float32(2, 40, 1), ids, -0.5, 0.4, 20, 30, False, False
