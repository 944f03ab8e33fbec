"""Runs an exported model in ONNX Runtime, and holds it to `predict`."""

import json
import os
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
import torch
from PIL import Image
from torch import Tensor

from ..data.result import Result
from ..models.exported import Network
from ..models.predictor import Predictor
from .graph import CANDIDATES, INPUT, ROWS

_SCORE, _SHARE = (
    2e-3,
    2e-3,
)  # the most that a score may differ, and a box's edge as a share of the longer side
_BEST = 20


def checked(
    model: Predictor,
    network: Network,
    exported: onnx.ModelProto,
    nms: Mapping[str, Any] | None,
    image: Image.Image | None,
) -> tuple[dict[str, tuple[int, ...]], dict[str, float]]:
    """The shapes of the outputs to keep, and the largest differences. A wrong answer raises ValueError.

    The pixels are normalised by the file's own metadata. A batch of three shows that its size is free.
    """
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    first = (image or _pattern()).resize(network.size)
    pictures = [first, *(first.transpose(Image.Transpose(axis)) for axis in (0, 1))]
    steps = json.loads({x.key: x.value for x in exported.metadata_props}["preprocessing"])
    pixels = (np.stack([np.asarray(x) for x in pictures]) / steps["divide_by"] - steps["mean"]) / steps["std"]
    (options := onnxruntime.SessionOptions()).log_severity_level = 3
    session = onnxruntime.InferenceSession(exported.SerializeToString(), options, ["CPUExecutionProvider"])
    values = session.run(None, {INPUT: pixels.transpose(0, 3, 1, 2).astype(np.float32)})
    outputs = {
        x.name: torch.from_numpy(value) for x, value in zip(session.get_outputs(), values, strict=True)
    }
    errors = []
    for index, picture in enumerate(pictures):
        found = model.predict(picture, image_size=network.size, threshold=0, **network.asked)
        boxes, scores = (outputs[name][index] for name in CANDIDATES)
        if network.letterboxed and nms is None:
            centres, sides, scores = outputs[ROWS][index].T.tensor_split([2, 4], 1)
            boxes = torch.cat([centres - sides / 2, centres + sides / 2], 1)
        errors.append(_nearest(found, boxes, scores, network, 0))
        if nms is not None:
            rows, rule = outputs[ROWS][index], {**nms, "threshold": nms["score_threshold"]}
            del rule["score_threshold"]
            found = model.predict(picture, image_size=network.size, **rule, **network.asked)
            scores = rows[:, 4:5] * (rows[:, 5:] == torch.arange(len(network.names)))
            errors.append(_nearest(found, rows[:, :4], scores, network, rule["threshold"] + _SCORE))
            # A box that should have been suppressed moves all the lower scores down a place.
            ours, theirs = (_best_scores(x, rule["threshold"]) for x in (found.scores, rows[:, 4]))
            errors.append(torch.tensor([0, (ours - theirs).abs().max()]))
    edge, score = map(float, torch.stack(errors).amax(0))
    if not (edge <= _SHARE * max(network.size) and score <= _SCORE):
        raise ValueError(
            f"nothing was written, as ONNX Runtime's boxes differ from predict's by {edge:.3g} pixels and "
            f"its scores by {score:.3g}; try another --image, in case two boxes tie on this one"
        )
    shapes = {name: tuple(outputs[name].shape) for name in ([ROWS] if network.letterboxed else CANDIDATES)}
    return shapes, {"box_difference": edge, "score_difference": score}


def _nearest(found: Result, boxes: Tensor, scores: Tensor, network: Network, least: float) -> Tensor:
    """How far the best boxes are from their likest candidates, at most: in an edge, and in score."""
    assert found.boxes is not None and found.scores is not None and found.labels is not None
    if network.letterboxed:
        boxes = boxes.clamp(min=0).minimum(torch.tensor(network.size * 2))
    worst = torch.zeros(2)
    for box, score, label in list(zip(found.boxes, found.scores, found.labels, strict=True))[:_BEST]:
        if score > least:
            errors = torch.stack(
                [(boxes - box).abs().amax(1), (scores[:, network.names.index(label)] - score).abs()], 1
            )
            worst = worst.maximum(errors[(errors / torch.tensor([max(network.size), 1])).sum(1).argmin()])
    return worst


def _best_scores(scores: Any, least: float) -> Tensor:
    return torch.cat([scores, torch.full((_BEST,), float(least))]).topk(_BEST).values


def _pattern() -> Image.Image:
    cells = np.random.default_rng(0).integers(0, 256, (9, 12, 3), np.uint8)
    return Image.fromarray(cells)
