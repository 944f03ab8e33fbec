"""A YOLO-World with random weights."""

import math
from collections.abc import Iterable

import torch

from ...data.checkpoint import Checkpoint
from ...nn.detection_head import DetectionHead
from ..sentences import is_sentence_encoder
from .config import BINS, STRIDES, YoloWorldConfig
from .modules import YoloWorld
from .predictor import YoloWorldPredictor
from .weights import Loaded

_SIZES = {  # the widths, and the depth
    "n": ([16, 32, 64, 128, 256], 1),
    "s": ([32, 64, 128, 256, 512], 1),
    "m": ([48, 96, 192, 384, 576], 2),
    "l": ([64, 128, 256, 512, 512], 3),
    "x": ([80, 160, 320, 640, 640], 3),
}


def untrained(name: str, texts: Iterable[str], text_encoder: str | None = None) -> YoloWorldPredictor:
    """Version 2, for the embeddings of a CLIP or a sentence encoder, which needs no `texts`."""
    (widths, depth), dim = _SIZES[name[-1]], YoloWorldConfig.text_dim
    if text_encoder is not None:
        checkpoint = Checkpoint(text_encoder)
        key = "hidden_size" if is_sentence_encoder(checkpoint) else "projection_dim"
        dim = checkpoint.config.get(key, dim)
    box_width, class_width = max(64, widths[2] // 4), max(80, widths[2])
    module = YoloWorld(YoloWorldConfig(widths, depth, 2, dim, box_width, class_width))
    for head, stride in zip(module.heads, STRIDES, strict=True):
        assert isinstance(head, DetectionHead) and head.contrast is not None
        # Scores start at an object's chance of being at an anchor, and can reach 1 in a short run.
        torch.nn.init.constant_(head.contrast.bias, 2 * math.log(stride / 640))
        torch.nn.init.zeros_(head.contrast.logit_scale)
        # Boxes start small, so that they overlap small objects enough to be assigned to them.
        head.box[2].bias.data.copy_(-0.4 * torch.arange(BINS).repeat(4))  # type: ignore[operator]
    module.to(memory_format=torch.channels_last)
    return YoloWorldPredictor(Loaded(module.eval(), None, None, text_encoder))
