"""YOLO-World. Maps are [batch, height, width, channels], and texts are unit embeddings."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ...nn import glue
from ...nn.contrastive import ContrastiveHead
from ...nn.csp import ConvNorm, CSPLayer, PyramidPooling, channels_last, is_writable, set_weights
from ...nn.scratch import Scratch
from ...nn.text_guided import ImagePoolingAttention, TextGuidedCSPLayer, batched_texts
from ...reference.detection import boxes_from_bins
from .config import BINS, STRIDES, TAPS, YoloWorldConfig
from .fused import FusedPass


class Level(NamedTuple):
    """A head's maps."""

    bins: Tensor  # of the distances to the left, top, right and bottom
    logits: Tensor
    hidden: Tensor  # what the embeddings are made from


class Head(nn.Module):
    def __init__(self, inputs: int, config: YoloWorldConfig) -> None:
        super().__init__()
        self.box, self.embed = (
            nn.Sequential(ConvNorm(inputs, width, 3), ConvNorm(width, width, 3), nn.Conv2d(width, outputs, 1))
            for width, outputs in ((config.box_width, 4 * BINS), (config.class_width, config.text_dim))
        )
        normed = config.version == 2
        self.contrast: ContrastiveHead | None = ContrastiveHead(config.text_dim, use_batch_norm=normed)

    def forward(self, x: Tensor, texts: Tensor) -> Level:
        bins = channels_last(self.box[2], self.box[1](self.box[0](x)))
        hidden = self.embed[1](self.embed[0](x))
        embedded = channels_last(self.embed[2], hidden)
        return Level(bins, embedded if self.contrast is None else self.contrast(embedded, texts), hidden)

    def embeddings(self, hidden: Tensor) -> Tensor:
        """From rows of `Level.hidden` to the vectors that the texts are compared with."""
        assert self.contrast is not None
        return self.contrast.normalized(channels_last(self.embed[2], hidden[None, None]))[0, 0]


class YoloWorld(nn.Module):
    texts: Tensor | None  # the vocabulary, once it is fixed

    def __init__(self, config: YoloWorldConfig) -> None:
        super().__init__()
        self.config = config
        c1, c2, c3, c4, c5 = config.widths
        stages = [
            layer
            for inputs, width, blocks in zip((c1, c2, c3, c4), (c2, c3, c4, c5), (1, 2, 2, 1), strict=True)
            for layer in (ConvNorm(inputs, width, 3, 2), CSPLayer(width, blocks * config.depth))
        ]
        self.backbone = nn.ModuleList([ConvNorm(3, c1, 3, 2), *stages, PyramidPooling(c5)])

        def guided(*sizes: tuple[int, int]) -> nn.ModuleList:
            return nn.ModuleList(
                TextGuidedCSPLayer(*pair, config.text_dim, depth=config.depth) for pair in sizes
            )

        self.top_down = guided((c5 + c4, c4), (c4 + c3, c3))
        self.pooling = ImagePoolingAttention((c3, c4, c5), config.text_dim) if config.version == 1 else None
        self.downsample = nn.ModuleList(ConvNorm(width, width, 3, 2) for width in (c3, c4))
        self.bottom_up = guided((c3 + c4, c4), (c4 + c5, c5))
        self.heads = nn.ModuleList(Head(width, config) for width in (c3, c4, c5))
        self.register_buffer("texts", None)

    def forward(self, pixel_values: Tensor, texts: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Boxes [batch, anchors, 4] in pixels, and probabilities [batch, anchors, texts], in float32.

        `pixel_values` is [batch, 3, height, width], from 0 to 1. A fixed vocabulary takes no `texts`.
        """
        shape = pixel_values.shape
        if len(shape) != 4 or shape[1] != 3 or any(side % STRIDES[-1] or not side for side in shape[2:]):
            raise ValueError(
                f"pixel_values must be [batch, 3, height, width], in multiples of 32, not {list(shape)}"
            )
        if (texts is None) == (self.texts is None):
            raise ValueError("give texts, unless the vocabulary is fixed, and then give none")
        texts = self.texts if texts is None else texts
        assert texts is not None
        images, texts = pixel_values.movedim(1, 3), batched_texts(texts, shape[0], self.config.text_dim)
        if len(texts) == 1 and glue.inferring_on_cpu(images) and is_writable(self):
            run = FusedPass(self, Scratch(images), shape[0], *shape[2:])
            run.backbone(images)
            boxes, _ = run.heads(texts)
            return boxes, run.scores(texts)
        return decoded(self.levels(self.features(images), texts))

    def features(self, x: Tensor) -> list[Tensor]:
        """The maps that no text changes."""
        taps = []
        for index, layer in enumerate(self.backbone):
            x = layer(x)
            if index in TAPS:
                taps.append(x)
        return taps

    def levels(self, features: Sequence[Tensor], texts: Tensor) -> list[Level]:
        c3, c4, c5 = features
        n4 = self.top_down[0](torch.cat([_doubled(c5), c4], 3), texts)
        maps = [self.top_down[1](torch.cat([_doubled(n4), c3], 3), texts)]
        updated = texts if self.pooling is None else self.pooling([maps[0], n4, c5], texts)
        for shrink, layer, side in zip(self.downsample, self.bottom_up, (n4, c5), strict=True):
            maps.append(layer(torch.cat([shrink(maps[-1]), side], 3), updated))
        return [head(x, texts) for head, x in zip(self.heads, maps, strict=True)]

    @torch.no_grad()
    def fix(self, texts: Tensor) -> None:
        """Folds the batch norms, and all that follows from texts [texts, dim] alone, into the weights."""
        self.texts = texts
        for module in list(self.modules()):
            if isinstance(module, ConvNorm):
                module.fold()
        # In v1 the later guides depend on the image, and the head needs each embedding's length.
        for layer in *self.top_down, *(self.bottom_up if self.pooling is None else ()):
            layer.attn.fix(texts[None])
        for head in self.heads if self.pooling is None else ():
            assert isinstance(head, Head) and head.contrast is not None
            assert isinstance(head.embed[2], nn.Conv2d)
            weight, bias, _, _ = head.contrast.folded(head.embed[2], texts)
            set_weights(head.embed[2], weight[:, :, None, None], bias)
            head.contrast = None


def decoded(levels: Sequence[Level]) -> tuple[Tensor, Tensor]:
    """The boxes and probabilities of all anchors."""
    boxes = [boxes_from_bins(level.bins, stride) for level, stride in zip(levels, STRIDES, strict=True)]
    logits = [level.logits.flatten(1, 2) for level in levels]
    return torch.cat(boxes, 1), torch.cat(logits, 1).float().sigmoid()


def _doubled(x: Tensor) -> Tensor:
    return x.repeat_interleave(2, 1).repeat_interleave(2, 2)
