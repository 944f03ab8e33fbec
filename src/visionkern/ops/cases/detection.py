"""The ops of YOLO-World's neck and head."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...reference.detection import boxes_from_bins
from .. import detection
from . import Cost, Draw, Samples, Timed, Work, register


def _gate(side: int, heads: int, texts: int, dtype: torch.dtype) -> Work:
    features, bias = torch.randn(1, side, side, heads, 32).to(dtype), torch.randn(heads).to(dtype)
    guide = (torch.randn(1, texts, heads, 32) / 3).to(dtype)

    def peer() -> Tensor:
        return (torch.einsum("byxhd,bthd->byxht", features, guide).amax(4) * 32**-0.5 + bias).sigmoid()

    ours = partial(detection.max_sigmoid_attention, features, guide, bias)
    return Work(ours, peer, 2 * features.numel() * texts, features.nbytes + guide.nbytes)


@register(
    Timed("80x80x2, 80 texts", "einsum + max", partial(_gate, 80, 2, 80)),
    Timed("80x80x2, 1203 texts", "einsum + max", partial(_gate, 80, 2, 1203)),
    cost=lambda features, guide, **_: Cost(2 * features.numel() * guide.shape[1], features.dtype),
)
def max_sigmoid_attention(draw: Draw) -> Samples:
    for images, texts, dim in (1, 70, 32), (2, 3, 5):
        yield draw(2, 3, 5, 2, dim), draw(images, texts, 2, dim), draw(2)


@register()
def best_texts(draw: Draw) -> Samples:
    for features, guide, _ in max_sigmoid_attention(draw):
        yield features.round(), guide.round()  # whole dot products leave no near ties


def _classes(count: int, best: bool, dtype: torch.dtype) -> Work:
    features, weight = torch.randn(1, 6400, 128).to(dtype), (torch.randn(count, 128) / 30).to(dtype)
    bias = torch.randn(count).to(dtype)
    head = features, weight, bias.float(), None, None
    scores, ids = torch.empty(1, 6400, *(() if best else (count,))), torch.empty(1, 6400, dtype=torch.int32)

    def ours() -> Tensor:
        detection.best_class(scores, ids, *head, 0) if best else detection.class_scores(scores, *head)
        return scores

    def peer() -> Tensor:
        logits = F.linear(features, weight, bias)
        return (logits.max(2).values if best else logits).float().sigmoid()

    return Work(ours, peer, 2 * features.numel() * count, features.nbytes + weight.nbytes + scores.nbytes)


def _classes_cost(features: Tensor, weight: Tensor, **_: object) -> Cost:
    return Cost(2 * features.numel() * len(weight), features.dtype)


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
    Timed("6400x128, 1203", "linear + max", partial(_classes, 1203, True)),
    dtypes=[torch.float32],
    cost=_classes_cost,
)
def best_class(draw: Draw) -> Samples:
    for head in _heads(draw):
        yield draw.float32(2, 9), draw.float32(2, 9).int(), *head, -1


@register(
    Timed("6400x128, 1203", "linear + sigmoid", partial(_classes, 1203, False)),
    dtypes=[torch.float32],
    cost=_classes_cost,
)
def class_scores(draw: Draw) -> Samples:
    for head in _heads(draw):
        yield draw.float32(2, 9, 70), *head


def _boxes(dtype: torch.dtype) -> Work:
    bins, boxes = torch.randn(1, 80, 80, 64).to(dtype), torch.empty(1, 6400, 4)

    def ours() -> Tensor:
        detection.decode_boxes(boxes, bins, 8)
        return boxes

    return Work(ours, partial(boxes_from_bins, bins, 8), 0, bins.nbytes + boxes.nbytes)


@register(Timed("80x80", "softmax + sum", _boxes), dtypes=[torch.float32])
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
