from typing import Any

import torch
from torch import Tensor, nn

from .. import ops
from ..ops.box_nms import OPTIONS


class BatchedNMS(nn.Module):
    """Boxes [batch, n, 4] and scores [batch, n, classes] to `Detections` of fixed shapes.

    It holds the options of `ops.detection_nms` as attributes, which may be changed between calls.
    """

    def __init__(
        self,
        *,
        score_threshold: float = 0.25,
        iou_threshold: float = 0.7,
        max_detections: int = 300,
        max_candidates: int = 30000,
        multi_label: bool = False,
        class_agnostic: bool = False,
    ) -> None:
        super().__init__()
        self.score_threshold, self.iou_threshold = score_threshold, iou_threshold
        self.max_detections, self.max_candidates = max_detections, max_candidates
        self.multi_label, self.class_agnostic = multi_label, class_agnostic
        nothing = torch.empty(0, 0, 4, device="cpu")
        self.forward(nothing, nothing)  # refuses bad settings now, not at first use

    def forward(self, boxes: Tensor, scores: Tensor, class_ids: Tensor | None = None) -> ops.Detections:
        return ops.detection_nms(boxes, scores, class_ids=class_ids, **self._options())

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={value}" for name, value in self._options().items())

    def _options(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in OPTIONS}
