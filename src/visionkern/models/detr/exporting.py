"""DETR as the ONNX exporter takes it."""

import torch
from torch import Tensor

from ...data.dataset import folded
from ..exported import Network
from ..steps import Size
from .framing import corners
from .predictor import DetrPredictor

USUAL_PHOTO = 640, 480  # whose shape the input has by default


def network(model: DetrPredictor, names: list[str], size: Size | None) -> Network:
    if model.preprocessing.pad_size:
        raise ValueError("its image processor has a pad_size, which is not exported; use a copy without that")
    config, size = model.module.config, size or model.seen_size(USUAL_PHOTO)
    model._plan("detect", names, {})  # which names a class that it lacks
    labels = [None if i in config.untrained else folded(x) for i, x in enumerate(config.labels)]
    shown = [*dict.fromkeys(names or model.classes)]
    # Several classes may have one name.
    groups = [[i for i, label in enumerate(labels) if label == folded(name)] for name in shown]
    columns = torch.tensor(
        [[(group * max(map(len, groups)))[i] for i in range(max(map(len, groups)))] for group in groups]
    )

    def candidates(images: Tensor) -> tuple[Tensor, Tensor]:
        logits, boxes = model.module(images)
        return corners(boxes) * torch.tensor(size * 2), logits.softmax(2)[:, :, columns].amax(3)

    return Network(
        model.module, candidates, shown, size, model.preprocessing.look, False, {"prompt": names or None}
    )
