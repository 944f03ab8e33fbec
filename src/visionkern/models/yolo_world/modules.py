"""YOLO-World. Maps are [batch, height, width, channels], and texts are unit embeddings."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ...nn import fusion
from ...nn.csp import ConvNorm, CSPLayer, PyramidPooling, set_weights
from ...nn.detection_head import DetectionHead, detect
from ...nn.text_guided import ImagePoolingAttention, TextGuidedCSPLayer, batched_texts
from .config import STRIDES, TAPS, YoloWorldConfig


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
        sizes = config.box_width, config.class_width, config.text_dim, config.version == 2
        self.heads = nn.ModuleList(DetectionHead(width, *sizes) for width in (c3, c4, c5))
        self.register_buffer("texts", None)

    def forward(
        self,
        pixel_values: Tensor | None,
        texts: Tensor | None = None,
        *,
        features: Sequence[Tensor] | None = None,
        best: bool = False,
        embeddings: bool = False,
        raw: bool = False,
    ) -> Any:
        """Boxes [batch, anchors, 4] in pixels, and probabilities [batch, anchors, texts], in float32.

        `pixel_values` is [batch, 3, height, width], from 0 to 1, or None beside its `features`. A fixed
        vocabulary takes no `texts`. `best` and `embeddings` are those of `nn.detection_head.detect`. With
        `raw`, it gives each head's `Level`, as a loss needs them.
        """
        if (texts is None) == (self.texts is None):
            raise ValueError("give texts, unless the vocabulary is fixed, and then give none")
        texts = self.texts if texts is None else texts
        assert texts is not None
        c3, c4, c5 = self.features(pixel_values) if features is None else features  # type: ignore[arg-type]
        texts = batched_texts(texts, c3.shape[0], self.config.text_dim)
        n4 = fusion.call(self.top_down[0], c4, texts, coarse=c5)
        maps = [fusion.call(self.top_down[1], c3, texts, coarse=n4)]
        updated = texts if self.pooling is None else self.pooling([maps[0], n4, c5], texts)
        for shrink, layer, side in zip(self.downsample, self.bottom_up, (n4, c5), strict=True):
            maps.append(layer(torch.cat([shrink(maps[-1]), side], 3), updated))
        if raw:
            return [head(x, texts) for head, x in zip(self.heads, maps, strict=True)]
        return detect(list(self.heads), maps, STRIDES, texts, best, embeddings)

    def features(self, pixel_values: Tensor) -> list[Tensor]:
        """The backbone's maps, which no text changes."""
        shape = pixel_values.shape
        if len(shape) != 4 or shape[1] != 3 or any(side % STRIDES[-1] or not side for side in shape[2:]):
            raise ValueError(
                f"pixel_values must be [batch, 3, height, width], in multiples of 32, not {list(shape)}"
            )
        x, taps = pixel_values.movedim(1, 3), []
        for index, layer in enumerate(self.backbone):
            x = layer(x)
            if index in TAPS:
                taps.append(x)
        return taps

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
            assert isinstance(head, DetectionHead) and head.contrast is not None
            assert isinstance(head.embed[2], nn.Conv2d)
            weight, bias, _, _ = head.contrast.folded(head.embed[2], texts)
            set_weights(head.embed[2], weight[:, :, None, None], bias)
            head.contrast = None
