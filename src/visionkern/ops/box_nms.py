"""Non-maximum suppression of boxes."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..reference import box_nms as reference
from ..reference import traceable_nms
from ..reference.box_nms import Detections
from ..reference.capture import exporting
from .checks import FLOATS, INDICES, expect, expect_unmapped
from .registry import define

MAX_BOXES = 1 << 24  # of one image; also of its candidates and its detections
MAX_SCORES = 1 << 30
# Of detection_nms, in the order of its schema.
OPTIONS = (
    "score_threshold",
    "iou_threshold",
    "max_detections",
    "max_candidates",
    "multi_label",
    "class_agnostic",
)

_REALS = (*FLOATS, torch.float64)


def nms(boxes: Tensor, scores: Tensor, iou_threshold: float) -> Tensor:
    """Greedy non-maximum suppression of boxes, with the result of torchvision's CPU `nms` on every device.

    The IoU is computed in float32, and float64 inputs go to the reference. At thresholds from 0 up, an empty,
    inverted or NaN box is kept and suppresses nothing. The result's length depends on the data, so the call
    waits for a GPU.

    Args:
        boxes: `[n, 4]` as x1, y1, x2, y2, in any float dtype. `n` is up to 2²⁴.
        scores: `[n]` in any float dtype.
        iou_threshold: a box is dropped if its IoU with a kept one of higher score is above it.

    Returns:
        The int64 indices of the kept boxes by falling score, with NaN first and ties to the lower index.
    """
    _expect_tensors(boxes=boxes, scores=scores)
    expect_unmapped("nms", boxes, scores)
    return _suppress(boxes, scores, None, iou_threshold)


def batched_nms(boxes: Tensor, scores: Tensor, idxs: Tensor, iou_threshold: float) -> Tensor:
    """As `nms`, but a box suppresses only those of its own class.

    Classes are never parted by shifting their coordinates, so the result is exact for any number of them.

    Args:
        boxes: `[n, 4]` as x1, y1, x2, y2, in any float dtype. `n` is up to 2²⁴.
        scores: `[n]` in any float dtype.
        idxs: `[n]`, each box's class or other group, as real numbers of any dtype.
        iou_threshold: a box is dropped if its IoU with a kept one of its class and of higher score is above
            it.

    Returns:
        The int64 indices of the kept boxes by falling score, with NaN first and ties to the lower index.
    """
    _expect_tensors(boxes=boxes, scores=scores, idxs=idxs)
    expect_unmapped("batched_nms", boxes, scores, idxs)
    if idxs.is_complex():
        raise TypeError(f"idxs must be real numbers, not {idxs.dtype}")
    if idxs.is_floating_point():  # as a detector's rows of box, score and class hold them
        idxs = idxs.unique(return_inverse=True)[1]
    return _suppress(boxes, scores, idxs if idxs.dtype in INDICES else idxs.long(), iou_threshold)


def detection_nms(
    boxes: Tensor,
    scores: Tensor,
    *,
    score_threshold: float = 0.25,
    iou_threshold: float = 0.7,
    max_detections: int = 300,
    max_candidates: int = 30000,
    multi_label: bool = False,
    class_agnostic: bool = False,
    class_ids: Tensor | None = None,
) -> Detections:
    """A detector's whole post-processing for a batch: a score threshold, top-k and per-class NMS.

    Overlaps are judged as in `nms`. Ties go to the lower box and then the lower class, and a NaN score is no
    candidate. Shapes are fixed, so it never waits for a GPU, and a CUDA graph can hold it.

    Args:
        boxes: `[batch, n, 4]` as x1, y1, x2, y2, in any float dtype. `n` is up to 2²⁴.
        scores: `[batch, n, classes]` in any float dtype, up to 2³⁰ for an image.
        score_threshold: a candidate's score is above it.
        iou_threshold: a candidate is dropped if its IoU with a kept one of higher score is above it.
        max_detections: the length to which each image's result is cut or padded.
        max_candidates: how many of an image's best candidates go through NMS.
        multi_label: a box is a candidate with every class that passes, and not only its best.
        class_agnostic: boxes of different classes suppress each other too.
        class_ids: int32 or int64 `[batch, n]`, each box's class. scores is then `[batch, n, 1]`, and a box
            with a negative id is no candidate.

    Returns:
        Each image's detections by falling score, and their counts. Floats are float32, unless given float64.
    """
    _expect_tensors(boxes=boxes, scores=scores)
    if class_ids is not None:
        _expect_tensors(boxes=boxes, class_ids=class_ids)
    args = score_threshold, iou_threshold, max_detections, max_candidates, multi_label, class_agnostic
    for name, count in ("max_detections", max_detections), ("max_candidates", max_candidates):
        if not (isinstance(count, int) or hasattr(count, "__index__")):
            raise TypeError(f"{name} must be an integer, not {count!r}")
    _expect_detection(_REALS, _REALS, boxes, scores, class_ids, *args[:5])
    if torch.float64 in (boxes.dtype, scores.dtype):
        if exporting():
            return Detections(*traceable_nms.detection_nms(boxes, scores, class_ids, *args))
        options: dict[str, Any] = dict(zip(OPTIONS, args, strict=True))
        return reference.detection_nms(boxes, scores, class_ids=class_ids, **options)
    return Detections(*_detection(_detached(boxes).float(), _detached(scores), class_ids, *args))


def _suppress(boxes: Tensor, scores: Tensor, idxs: Tensor | None, iou_threshold: float) -> Tensor:
    if boxes.shape == (0,):  # as `torch.tensor([])` makes of no boxes
        boxes = boxes.view(0, 4)
    _expect_batched(_REALS, boxes, scores, idxs, iou_threshold)
    if exporting():
        _, kept = traceable_nms.batched_nms(boxes, scores, idxs, iou_threshold)
        return kept[kept >= 0]
    if torch.float64 in (boxes.dtype, scores.dtype):
        return _by_reference(boxes, scores, idxs, iou_threshold)
    count, kept = _batched(_detached(boxes).float(), _detached(scores).float(), idxs, iou_threshold)
    length = count.item()
    if torch.compiler.is_compiling():
        torch._check(length >= 0)
        torch._check(length <= len(kept))
    return kept[:length]


def _detached(x: Tensor) -> Tensor:
    return x.detach() if x.requires_grad else x


def _expect_tensors(boxes: Tensor, **others: Tensor) -> None:
    for name, x in ("boxes", boxes), *others.items():
        if not isinstance(x, Tensor):
            raise TypeError(f"{name} must be a torch.Tensor, not {type(x).__name__}")
        if x.device != boxes.device:
            raise ValueError(f"{name} must be on {boxes.device} with the boxes, not on {x.device}")


def _expect_threshold(name: str, value: float) -> None:
    if not -math.inf <= value <= math.inf:
        raise ValueError(f"{name} must be a number, usually from 0 to 1, not {value}")


def _expect_batched(
    dtypes: Sequence[torch.dtype], boxes: Tensor, scores: Tensor, idxs: Tensor | None, iou_threshold: float
) -> None:
    expect("boxes", boxes, ("n", 4), dtypes)
    expect("scores", scores, boxes.shape[:1], dtypes)
    expect("idxs", idxs, boxes.shape[:1], INDICES)
    _expect_threshold("iou_threshold", iou_threshold)
    if boxes.shape[0] > MAX_BOXES:
        raise ValueError(f"NMS takes up to {MAX_BOXES} boxes, not {boxes.shape[0]}; drop low scores first")


def _expect_detection(
    box_dtypes: Sequence[torch.dtype],
    score_dtypes: Sequence[torch.dtype],
    boxes: Tensor,
    scores: Tensor,
    class_ids: Tensor | None,
    score_threshold: float,
    iou_threshold: float,
    max_detections: int,
    max_candidates: int,
    multi_label: bool,
) -> None:
    expect("boxes", boxes, ("batch", "n", 4), box_dtypes)
    batch, count, _ = boxes.shape
    if class_ids is None:
        expect("scores", scores, (batch, count, "classes"), score_dtypes)
    else:
        expect("with class_ids, scores", scores, (batch, count, 1), score_dtypes)
        expect("class_ids", class_ids, (batch, count), INDICES)
    _expect_threshold("score_threshold", score_threshold)
    _expect_threshold("iou_threshold", iou_threshold)
    if not 1 <= max_detections <= MAX_BOXES:
        raise ValueError(f"max_detections must be 1 to {MAX_BOXES}, not {max_detections}")
    size = count * scores.shape[2]
    if count > MAX_BOXES or size > MAX_SCORES:
        raise ValueError(f"an image can have up to {MAX_BOXES} boxes and 2^30 scores, not {count} and {size}")
    if not 1 <= max_candidates < 1 << 63 or (multi_label and max_candidates > MAX_BOXES and size > MAX_BOXES):
        raise ValueError(f"max_candidates must be 1 to {MAX_BOXES}, not {max_candidates}")


def _batched_outputs(
    boxes: Tensor, scores: Tensor, idxs: Tensor | None, iou_threshold: float
) -> tuple[Tensor, Tensor]:
    _expect_batched((torch.float32,), boxes, scores, idxs, iou_threshold)
    return boxes.new_empty(1, dtype=torch.int64), boxes.new_empty(scores.shape, dtype=torch.int64)


def _by_reference(boxes: Tensor, scores: Tensor, idxs: Tensor | None, iou_threshold: float) -> Tensor:
    if idxs is None:
        return reference.nms(boxes, scores, iou_threshold)
    return reference.batched_nms(boxes, scores, idxs, iou_threshold)


def _padded_reference(boxes: Tensor, **rest: Any) -> tuple[Tensor, Tensor]:
    kept = _by_reference(boxes, **rest)
    return kept.new_tensor([len(kept)]), torch.cat([kept, kept.new_full((len(boxes) - len(kept),), -1)])


def _detection_outputs(boxes: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    _expect_detection((torch.float32,), FLOATS, boxes, *rest[:-1])
    shape = boxes.shape[0], rest[4]
    integers = (boxes.new_empty(each, dtype=torch.int64) for each in (shape, shape, shape[:1]))
    return boxes.new_empty((*shape, 4)), boxes.new_empty(shape), *integers


# Gives the count, and the indices padded with -1, so that its shapes do not depend on the data.
_batched = define(
    "batched_nms(Tensor boxes, Tensor scores, Tensor? idxs, float iou_threshold) -> (Tensor, Tensor)",
    _batched_outputs,
    _padded_reference,
    traceable=traceable_nms.batched_nms,
)
_detection = define(
    "detection_nms(Tensor boxes, Tensor scores, Tensor? class_ids, float score_threshold, "
    "float iou_threshold, int max_detections, int max_candidates, bool multi_label, bool class_agnostic)"
    " -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    _detection_outputs,
    lambda **args: tuple(reference.detection_nms(**args)),
    traceable=traceable_nms.detection_nms,
)
