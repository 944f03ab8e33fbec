"""The ops of YOLO-World's neck and head."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...reference.detection import boxes_from_bins
from .. import detection
from . import Cost, Draw, Peers, Samples, Timed, Work, register
from .axes import shape


def _gate(
    dtype: torch.dtype, batch: int, height: int, width: int, heads: int, *, texts: int = 80, dim: int = 32
) -> Work:
    features, bias = torch.randn(batch, height, width, heads, dim).to(dtype), torch.randn(heads).to(dtype)
    guide = (torch.randn(batch, texts, heads, dim) / 3).to(dtype)

    def peer() -> Tensor:
        return (torch.einsum("byxhd,bthd->byxht", features, guide).amax(4) * dim**-0.5 + bias).sigmoid()

    ours = partial(detection.max_sigmoid_attention, features, guide, bias)
    return Work(ours, {"einsum + max": peer}, 2 * features.numel() * texts, features.nbytes + guide.nbytes)


@register(
    Timed(_gate, "80x80x2"),
    Timed(_gate, "80x80x2,texts=1203"),
    like=lambda features, guide, **_: shape(*features.shape[:4], texts=guide.shape[1], dim=guide.shape[3]),
    cost=lambda features, guide, **_: Cost(2 * features.numel() * guide.shape[1], features.dtype),
)
def max_sigmoid_attention(draw: Draw) -> Samples:
    for images, texts, dim in (1, 70, 32), (2, 3, 5):
        yield draw(2, 3, 5, 2, dim), draw(images, texts, 2, dim), draw(2)


@register()
def best_texts(draw: Draw) -> Samples:
    for features, guide, _ in max_sigmoid_attention(draw):
        yield features.round(), guide.round()  # whole dot products leave no near ties


def _classes(best: bool, dtype: torch.dtype, batch: int, anchors: int, channels: int, classes: int) -> Work:
    features = torch.randn(batch, anchors, channels).to(dtype)
    weight, bias = (torch.randn(classes, channels) / 30).to(dtype), torch.randn(classes).to(dtype)
    head = features, weight, bias.float(), None, None
    scores = torch.empty(batch, anchors, *(() if best else (classes,)))
    ids = torch.empty(batch, anchors, dtype=torch.int32)

    def ours() -> Tensor:
        detection.best_class(scores, ids, *head, 0) if best else detection.class_scores(scores, *head)
        return scores

    def peer() -> Tensor:
        logits = F.linear(features, weight, bias)
        return (logits.max(2).values if best else logits).float().sigmoid()

    peers: Peers = {"linear + max" if best else "linear + sigmoid": peer}
    return Work(ours, peers, 2 * features.numel() * classes, features.nbytes + weight.nbytes + scores.nbytes)


def _classes_cost(features: Tensor, weight: Tensor, **_: object) -> Cost:
    return Cost(2 * features.numel() * len(weight), features.dtype)


def _like_classes(features: Tensor, weight: Tensor, **_: object) -> str:
    return shape(*features.shape, len(weight))


def _heads(draw: Draw) -> list[tuple[Any, ...]]:
    return [
        (
            draw.float32(2, 9, 40).round().to(dtype),
            draw.float32(70, 40).round().to(dtype) / 8,
            draw.float32(70).round(),
            *((draw.float32(2, 9, 5).to(dtype), draw.float32(1)) if dtype != torch.float16 else (None, None)),
        )
        for dtype in (torch.float32, torch.bfloat16, torch.float16)
    ]


@register(
    Timed(partial(_classes, True), "6400x128x1203"),
    dtypes=[torch.float32],
    cost=_classes_cost,
    like=_like_classes,
)
def best_class(draw: Draw) -> Samples:
    for head in _heads(draw):
        yield draw.float32(2, 9), draw.float32(2, 9).int(), *head, -1


@register(
    Timed(partial(_classes, False), "6400x128x1203"),
    dtypes=[torch.float32],
    cost=_classes_cost,
    like=_like_classes,
)
def class_scores(draw: Draw) -> Samples:
    for head in _heads(draw):
        yield draw.float32(2, 9, 70), *head


def _boxes(dtype: torch.dtype, batch: int, height: int, width: int) -> Work:
    bins, boxes = torch.randn(batch, height, width, 64).to(dtype), torch.empty(batch, height * width, 4)

    def ours() -> Tensor:
        detection.decode_boxes(boxes, bins, 8)
        return boxes

    return Work(ours, {"softmax + sum": partial(boxes_from_bins, bins, 8)}, 0, bins.nbytes + boxes.nbytes)


@register(Timed(_boxes, "80x80"), dtypes=[torch.float32], like=lambda bins, **_: shape(*bins.shape[:3]))
def decode_boxes(draw: Draw) -> Samples:
    for dtype in torch.float32, torch.bfloat16, torch.float16:
        for skipped in 0, 1:
            yield (
                draw.float32(2, 15, 4),
                draw.float32(2, 3, 5, 68).to(dtype)[..., skipped : 64 + skipped],
                8,
            )


@register()
def max_pool(draw: Draw) -> Samples:
    yield draw(1, 2, 3, 8), draw(1, 4, 5, 8), 3, 2
    yield draw(1, 2, 2, 3), draw(1, 5, 7, 3), 0, 1
