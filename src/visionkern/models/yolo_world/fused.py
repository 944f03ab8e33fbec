"""YOLO-World's inference as kernels alone, over reused memory, so that a tape can replay it.

Whatever follows from the weights and the texts is a `constant`, which a replay does not compute again.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ...nn.contrastive import Classifier
from ...nn.csp import ConvNorm, write_linear
from ...nn.scratch import Scratch
from ...ops import detection
from ...ops.tape import constant
from .config import BINS, STRIDES, TAPS


class FusedPass:
    """Of a `YoloWorld` that `is_writable`, for images of one size. Texts are [1, texts, dim]."""

    def __init__(self, model: Any, scratch: Scratch, batch: int, height: int, width: int) -> None:
        self._model, self._scratch = model, scratch
        self._grids = [(batch, height // stride, width // stride) for stride in STRIDES]
        self._counts = [rows * columns for _, rows, columns in self._grids]
        self._anchors = batch, sum(self._counts)
        c3, c4, c5 = self._widths = model.config.widths[2:]
        # The bottom-up layers' inputs, whose second halves are written long before their first.
        self._joined = scratch("to 4", *self._grids[1], c3 + c4), scratch("to 5", *self._grids[2], c4 + c5)
        apart = scratch("c3", *self._grids[0], c3), scratch("c4", *self._grids[1], c4)
        self.features = *apart, self._joined[1][..., c4:]
        self._hidden = scratch("classes", *self._anchors, model.config.class_width)
        self.buffers = *self._joined, *self.features, self._hidden  # which a tape must be told of

    def backbone(self, x: Tensor) -> None:
        """Writes `features`."""
        kept = dict(zip(TAPS, self.features, strict=True))
        for index, layer in enumerate(self._model.backbone):
            out = kept[index] if index in kept else self._scratch(f"map {index % 2}", *layer.shape_for(x))
            x = layer.write(x, out) if isinstance(layer, ConvNorm) else layer.write(x, out, self._scratch)

    def heads(self, texts: Tensor) -> tuple[Tensor, Tensor]:
        """From `features` to the boxes of all anchors, and the rows that their classes follow from."""
        scratch, boxes = self._scratch, self._scratch("boxes", *self._anchors, 4, dtype=torch.float32)
        outputs = zip(STRIDES, boxes.split(self._counts, 1), self._hidden.split(self._counts, 1), strict=True)
        for head, x, (stride, own, hidden) in zip(self._model.heads, self._neck(texts), outputs, strict=True):
            y = head.box[0].write(x, scratch("hidden", *head.box[0].shape_for(x)))
            y = head.box[1].write(y, scratch("joined", *y.shape))
            bins = scratch("hidden", *x.shape[:3], 4 * BINS)
            detection.decode_boxes(own, write_linear(head.box[2].weight, head.box[2].bias, y, bins), stride)
            y = head.embed[0].write(x, scratch("joined", *head.embed[0].shape_for(x)))
            head.embed[1].write(y, hidden.unflatten(1, x.shape[1:3]))
        return boxes, self._hidden

    def scores(self, texts: Tensor) -> Tensor:
        """After `heads`, the probabilities [batch, anchors, texts]."""
        scores = self._scratch("scores", *self._anchors, texts.shape[1], dtype=torch.float32)
        for out, operands in zip(scores.split(self._counts, 1), self._classifiers(texts), strict=True):
            detection.class_scores(out, *operands)
        return scores

    def best(self, texts: Tensor, first_id: int) -> tuple[Tensor, Tensor]:
        """After `heads`, each anchor's highest probability [batch, anchors, 1] and its class."""
        scores = self._scratch("scores", *self._anchors, dtype=torch.float32)
        ids = self._scratch("ids", *self._anchors, dtype=torch.int32)
        outputs = zip(scores.split(self._counts, 1), ids.split(self._counts, 1), strict=True)
        for out, operands in zip(outputs, self._classifiers(texts), strict=True):
            detection.best_class(*out, *operands, first_id)
        return scores[..., None], ids

    def _neck(self, texts: Tensor) -> Iterator[Tensor]:
        """Each map lasts until the next is asked for."""
        model, scratch, (c3, c4, c5) = self._model, self._scratch, self.features
        n4, x = self._joined[0][..., self._widths[0] :], scratch("map 0", *c3.shape)
        for layer, fine, coarse, out in zip(model.top_down, (c4, c3), (c5, n4), (n4, x), strict=True):
            layer.write(fine, constant(layer.attn.guide_for(texts)), out, scratch, coarse)
        updated = None if model.pooling is None else model.pooling.write([x, n4, c5], texts, scratch)
        yield x
        for shrink, layer, joined in zip(model.downsample, model.bottom_up, self._joined, strict=True):
            shrink.write(x, joined[..., : x.shape[3]])
            if updated is None:
                guide = constant(layer.attn.guide_for(texts))
            else:
                out = scratch("guide", len(x), 1, texts.shape[1], layer.half_width)
                guide = write_linear(layer.attn.gl.weight, layer.attn.gl.bias, updated[:, None], out)[:, 0]
            x = layer.write(joined, guide, scratch("map 0", *layer.shape_for(joined)), scratch)
            yield x

    def _classifiers(self, texts: Tensor) -> Iterator[tuple[Tensor | None, ...]]:
        for head, hidden in zip(self._model.heads, self._hidden.split(self._counts, 1), strict=True):
            conv = head.embed[2]
            if head.contrast is None:
                weight, bias, spread, shift = Classifier(conv.weight.flatten(1), conv.bias.float())
            else:
                weight, bias, spread, shift = head.contrast.folded(conv, texts[0])
            if spread is not None:
                out = self._scratch("joined", len(hidden), 1, hidden.shape[1], len(spread))
                matrix, offset = spread[:, :-1].to(hidden.dtype), spread[:, -1].contiguous()
                spread = write_linear(matrix, offset, hidden[:, None], out)[:, 0]
            yield hidden, constant(weight.to(hidden.dtype)), constant(bias), spread, constant(shift)
