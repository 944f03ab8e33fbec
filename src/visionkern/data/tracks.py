"""Follows objects from frame to frame, with the ByteTrack of Roboflow's trackers."""

from typing import Any

import numpy as np
import torch

from ..extras import needs_extra
from .result import Result


class Tracker:
    """Call it on results in their order. Each video, and each run of stills, has its own ids."""

    def __init__(self) -> None:
        with needs_extra("track", "tracking"):
            import trackers  # noqa: F401
        self._video: tuple[str | None, Any] | None = None

    def __call__(self, result: Result) -> Result:
        from trackers import ByteTrackTracker

        if result.error:
            return result
        if result.boxes is None:
            raise ValueError("tracking follows boxes, and this task gives none")
        source = None if result.frame is None else result.source
        if self._video is None or self._video[0] != source or result.frame == 0:
            # The families' scores have no common scale, so `threshold` alone says what counts.
            self._video = source, ByteTrackTracker(track_activation_threshold=0, high_conf_det_threshold=0)
        found = Result(boxes=result.boxes, scores=result.scores).to_supervision()
        found.data["place"] = np.arange(len(result))
        found = self._video[1].update(found)
        result.track_ids = torch.full((len(result),), -1)
        if len(found):
            result.track_ids[found.data["place"]] = torch.from_numpy(found.tracker_id).long()
        return result
