"""YOLO-World's head for one level of maps: the distances to a box's sides, and a logit for each text."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..ops import detection, gemm
from ..reference.detection import BINS, boxes_from_bins
from ..runtime import gate
from ..runtime.gate import Kind
from . import fusion, kinds
from .concat import Concat
from .contrastive import Classifier, ContrastiveHead
from .csp import ConvNorm


class Level(NamedTuple):
    bins: Tensor  # of the distances to the left, top, right and bottom
    logits: Tensor
    embeddings: Tensor  # before the contrastive head's norm


class Branch(nn.Sequential):
    """Two 3x3 layers, and a 1x1 convolution."""

    def hidden(self, x: Tensor) -> Tensor:
        for layer in list(self)[:-1]:
            x = layer(x)
        return x

    def forward(self, x: Tensor) -> Tensor:
        return fusion.conv(self[-1], self.hidden(x))


def _branch(inputs: int, width: int, outputs: int) -> Branch:
    return Branch(ConvNorm(inputs, width, 3), ConvNorm(width, width, 3), nn.Conv2d(width, outputs, 1))


class DetectionHead(nn.Module):
    def __init__(self, inputs: int, box_width: int, class_width: int, text_dim: int, normed: bool) -> None:
        super().__init__()
        self.box, self.embed = _branch(inputs, box_width, 4 * BINS), _branch(inputs, class_width, text_dim)
        # None once a vocabulary is folded into `embed`.
        self.contrast: ContrastiveHead | None = ContrastiveHead(text_dim, use_batch_norm=normed)

    def forward(self, x: Tensor, texts: Tensor) -> Level:
        embeddings = self.embed(x)
        logits = embeddings if self.contrast is None else self.contrast(embeddings, texts)
        return Level(self.box(x), logits, embeddings)


def _has_linear_end(head: Any) -> bool:
    """Whether all from the last convolution on is one linear map, or one that is then normalised."""
    if not (gate.matches(head.embed, _BRANCH) and gate.matches(head.embed[-1], kinds.POINTWISE)):
        return False
    return head.embed[-1].bias is not None and (
        head.contrast is None or gate.matches(head.contrast, _CONTRAST)
    )


_BRANCH = Kind(Branch)
_CONTRAST = Kind(ContrastiveHead, check=lambda x: x.norm is None or gate.matches(x.norm, kinds.BATCH_NORM))
_HEAD = Kind(DetectionHead, check=_has_linear_end)


def detect(
    heads: Sequence[Any],
    maps: Sequence[Tensor],
    strides: Sequence[int],
    texts: Tensor,
    best: bool,
    embeddings: bool,
) -> tuple[Tensor, ...]:
    """For all the levels' anchors, boxes [batch, anchors, 4] and probabilities [batch, anchors, texts].

    With `best`, there is only each anchor's highest probability, and its class follows as int32. With
    `embeddings`, the vectors that the texts are compared with come last.
    """
    anchors = sum(x.shape[1] * x.shape[2] for x in maps)
    boxes, scores, class_ids, vectors = (Concat(anchors, 1) for _ in range(4))
    for head, x, stride in zip(heads, maps, strides, strict=True):
        if len(texts) == 1 and gate.allows(x, (head, _HEAD)):  # no logit or embedding is ever stored
            bins, hidden = head.box(x), head.embed.hidden(x)
            _classify(head, hidden.flatten(1, 2), texts[0], scores, class_ids if best else None)
            embedded = fusion.conv(head.embed[-1], hidden) if embeddings else None
        else:
            bins, logits, embedded = head(x, texts)
            probabilities = logits.flatten(1, 2).float().sigmoid()
            if best:
                probabilities, ids = probabilities.max(2)
                class_ids.add(ids.int())
            scores.add(probabilities)
        boxes.add(_boxes(bins, stride, boxes))
        if embeddings:
            vectors.add(head.contrast.normalized(embedded).flatten(1, 2))
    outputs = (scores.joined()[..., None], class_ids.joined()) if best else (scores.joined(),)
    return boxes.joined(), *outputs, *([vectors.joined()] if embeddings else [])


def _boxes(bins: Tensor, stride: int, out: Concat) -> Tensor:
    if not gate.allows(bins):
        return boxes_from_bins(bins, stride)
    boxes = out.reserve((len(bins), bins.shape[1] * bins.shape[2], 4), torch.float32, bins.device)
    detection.decode_boxes(boxes, bins, stride)
    return boxes


def _classify(head: Any, hidden: Tensor, texts: Tensor, scores: Concat, class_ids: Concat | None) -> None:
    conv = head.embed[-1]
    if head.contrast is None:
        weight, bias, spread, shift = Classifier(conv.weight.flatten(1), conv.bias.float())
    else:
        weight, bias, spread, shift = head.contrast.folded(conv, texts)
    if spread is not None:
        matrix, offset = (x.to(hidden.dtype).contiguous() for x in (spread[:, :-1], spread[:, -1]))
        spread = gemm.linear(hidden, matrix, offset)
    operands, rows, device = (
        (hidden, weight.to(hidden.dtype), bias, spread, shift),
        hidden.shape[:2],
        hidden.device,
    )
    if class_ids is None:
        detection.class_scores(
            scores.add(scores.reserve((*rows, len(weight)), torch.float32, device)), *operands
        )
    else:
        best = scores.add(scores.reserve(rows, torch.float32, device))
        detection.best_class(best, class_ids.add(class_ids.reserve(rows, torch.int32, device)), *operands, 0)
