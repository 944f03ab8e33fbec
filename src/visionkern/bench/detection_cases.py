"""The ops of YOLO-World's neck and head."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from ..ops import detection
from ..reference.detection import boxes_from_bins
from .case import Case, Work


def _gate(side: int, heads: int, texts: int, dtype: torch.dtype) -> Work:
    features, bias = torch.randn(1, side, side, heads, 32).to(dtype), torch.randn(heads).to(dtype)
    guide = (torch.randn(1, texts, heads, 32) / 3).to(dtype)

    def peer() -> Tensor:
        return (torch.einsum("byxhd,bthd->byxht", features, guide).amax(4) * 32**-0.5 + bias).sigmoid()

    ours = partial(detection.max_sigmoid_attention, features, guide, bias)
    return Work(ours, peer, 2 * features.numel() * texts, features.nbytes + guide.nbytes)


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


def _boxes(dtype: torch.dtype) -> Work:
    bins, boxes = torch.randn(1, 80, 80, 64).to(dtype), torch.empty(1, 6400, 4)

    def ours() -> Tensor:
        detection.decode_boxes(boxes, bins, 8)
        return boxes

    return Work(ours, partial(boxes_from_bins, bins, 8), 0, bins.nbytes + boxes.nbytes)


CASES = (
    Case("max_sigmoid_attention", "80x80x2, 80 texts", "einsum + max", partial(_gate, 80, 2, 80)),
    Case("max_sigmoid_attention", "80x80x2, 1203 texts", "einsum + max", partial(_gate, 80, 2, 1203)),
    Case("best_class", "6400x128, 1203", "linear + max", partial(_classes, 1203, True)),
    Case("class_scores", "6400x128, 1203", "linear + sigmoid", partial(_classes, 1203, False)),
    Case("decode_boxes", "80x80", "softmax + sum", _boxes),
)
