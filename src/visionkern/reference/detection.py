"""The ops of YOLO-World's neck and head."""

import torch
import torch.nn.functional as F
from torch import Tensor

from . import precision

__all__ = ["max_sigmoid_attention"]

BINS = 16  # of the distance to each side of a box


def max_sigmoid_attention(features: Tensor, guide: Tensor, bias: Tensor) -> Tensor:
    best = _similarities(features, guide).max(-1).values
    return (best * features.shape[-1] ** -0.5 + precision.widen(bias)).sigmoid().to(features.dtype)


def best_texts(features: Tensor, guide: Tensor) -> Tensor:
    return _similarities(features, guide).argmax(-1)


def gate_of_texts(features: Tensor, guide: Tensor, bias: Tensor, texts: Tensor) -> Tensor:
    """`max_sigmoid_attention`, given its `best_texts`. Its memory does not grow with the vocabulary."""
    batch, _, _, heads, dim = features.shape
    places = texts.flatten(1, 2)[..., None].expand(-1, -1, heads, dim)
    # Each image gathers from its own guide, or all from the only one.
    places = places.flatten(0, 1)[None] if guide.shape[0] != batch else places
    chosen = precision.widen(guide).gather(1, places).view(features.shape)
    best = (precision.widen(features) * chosen).sum(-1)
    return (best * dim**-0.5 + precision.widen(bias)).sigmoid().to(features.dtype)


def _similarities(features: Tensor, guide: Tensor) -> Tensor:
    return precision.einsum("byxhd,bthd->byxht", features, guide.expand(features.shape[0], -1, -1, -1))


def class_logits(
    features: Tensor, weight: Tensor, bias: Tensor, spread: Tensor | None, shift: Tensor | None
) -> Tensor:
    logits = precision.einsum("bnc,kc->bnk", features, weight) + bias
    if spread is not None:
        logits = logits / torch.linalg.vector_norm(precision.widen(spread), dim=2, keepdim=True).clamp_min(
            1e-12
        )
    return logits if shift is None else logits + shift


def class_scores(
    scores: Tensor,
    features: Tensor,
    weight: Tensor,
    bias: Tensor,
    spread: Tensor | None,
    shift: Tensor | None,
) -> None:
    scores.copy_(class_logits(features, weight, bias, spread, shift).sigmoid())


def best_class(
    scores: Tensor,
    class_ids: Tensor,
    features: Tensor,
    weight: Tensor,
    bias: Tensor,
    spread: Tensor | None,
    shift: Tensor | None,
    first_id: int,
) -> None:
    scores.copy_(class_logits(features, weight, bias, spread, shift).amax(2).sigmoid())
    # The spread and the shift keep a row's order, except that their rounding could make ties.
    class_ids.copy_(class_logits(features, weight, bias, None, None).argmax(2) + first_id)


def boxes_from_bins(bins: Tensor, stride: int) -> Tensor:
    """From bins [b, h, w, 64] to x1, y1, x2, y2 in pixels, [b, h * w, 4], in float32 or better."""
    _, height, width, _ = bins.shape
    weights = precision.widen(bins).unflatten(3, (4, BINS)).softmax(4)
    steps, rows, columns = (
        torch.arange(count, dtype=weights.dtype, device=bins.device) for count in (BINS, height, width)
    )
    distances = (weights * steps).sum(4)
    centres = torch.stack(torch.meshgrid(columns, rows, indexing="xy"), 2) + 0.5
    return stride * torch.cat([centres - distances[..., :2], centres + distances[..., 2:]], 3).flatten(1, 2)


def decode_boxes(boxes: Tensor, bins: Tensor, stride: int) -> None:
    boxes.copy_(boxes_from_bins(bins, stride))


def max_pool(out: Tensor, x: Tensor, size: int, stride: int) -> None:
    if out.numel():
        planes = x.movedim(3, 1)
        if size:
            out.copy_(F.max_pool2d(planes, size, stride, size // 2).movedim(1, 3))
        else:
            out.copy_(F.adaptive_max_pool2d(planes, (out.shape[1], out.shape[2])).movedim(1, 3))
