"""The ops of YOLO-World's neck and head. Only `max_sigmoid_attention` has a gradient.

The others write in place, into views too.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..reference import detection as reference
from .checks import FLOATS, autocast, expect, expect_head_size, expect_writable
from .registry import define, recomputed

MAX_COUNT = 1 << 30  # of the pixels of a call, and of texts, classes and channels
MAX_STEP = 1 << 15  # of strides and windows

_FLOAT32 = (torch.float32,)


def max_sigmoid_attention(features: Tensor, guide: Tensor, bias: Tensor) -> Tensor:
    """The gate of YOLO-World's neck: `sigmoid(max over texts of features·guide / sqrt(dim) + bias)`.

    It follows autocast and has gradients. Neither pass stores the pixels × texts matrix of dot products. Of
    texts that tie, the first gets the gradient.

    Args:
        features: `[batch, height, width, heads, dim]` in float32, bfloat16 or float16. `dim` is 1 to 256.
        guide: `[batch or 1, texts, heads, dim]` in the same dtype, with at least one text.
        bias: `[heads]` in any of those three dtypes.

    Returns:
        `[batch, height, width, heads]` in the dtype of features.
    """
    for name, x in ("features", features), ("guide", guide), ("bias", bias):
        if not isinstance(x, Tensor):
            raise TypeError(f"{name} must be a torch.Tensor, not {type(x).__name__}")
    return _max_sigmoid_attention(*autocast(features, guide), bias)


def _expect_counts(least: int, **counts: int) -> None:
    for name, count in counts.items():
        if not least <= count <= MAX_COUNT:
            raise ValueError(f"the number of {name} must be {least} to 2^30, not {count}")


def _expect_step(name: str, step: int, least: int = 1) -> None:
    if not least <= step <= MAX_STEP:
        raise ValueError(f"{name} must be {least} to {MAX_STEP}, not {step}")


def _gate_shape(features: Tensor, guide: Tensor) -> Sequence[int]:
    expect("features", features, ("batch", "height", "width", "heads", "dim"), FLOATS)
    batch, height, width, heads, dim = features.shape
    expect("guide", guide, ("batch or 1", "texts", heads, dim), (features.dtype,))
    if guide.shape[0] != batch and guide.shape[0] != 1:
        raise ValueError(f"guide must have a batch of {batch}, as features has, or 1, not {guide.shape[0]}")
    expect_head_size("features", features)
    _expect_counts(1, texts=guide.shape[1])
    _expect_counts(0, gates=batch * height * width * heads)
    return batch, height, width, heads


def _gate_outputs(features: Tensor, guide: Tensor, bias: Tensor) -> tuple[Tensor]:
    shape = _gate_shape(features, guide)
    expect("bias", bias, shape[3:], FLOATS)
    return (features.new_empty(shape),)


def _gate_gradient(grads: Sequence[Tensor], args: dict[str, Any]) -> dict[str, Tensor | None]:
    texts = best_texts(args["features"].detach(), args["guide"].detach())
    return recomputed(reference.gate_of_texts)(grads, args | {"texts": texts})


_max_sigmoid_attention = define(
    "max_sigmoid_attention(Tensor features, Tensor guide, Tensor bias) -> Tensor",
    _gate_outputs,
    reference.max_sigmoid_attention,
    _gate_gradient,
)
# The text that sets each gate, for the backward pass.
best_texts = define(
    "best_texts(Tensor features, Tensor guide) -> Tensor",
    lambda features, guide: (features.new_empty(_gate_shape(features, guide), dtype=torch.int64),),
    reference.best_texts,
)


def _logits_shape(
    features: Tensor, weight: Tensor, bias: Tensor, spread: Tensor | None, shift: Tensor | None
) -> tuple[int, int, int]:
    expect("features", features, ("batch", "anchors", "channels"), FLOATS)
    batch, anchors, channels = features.shape
    expect("weight", weight, ("classes", channels), (features.dtype,))
    classes = weight.shape[0]
    expect("bias", bias, (classes,), _FLOAT32)
    expect("spread", spread, (batch, anchors, "dim"), (features.dtype,))
    expect("shift", shift, (1,), _FLOAT32)
    _expect_counts(1, classes=classes, channels=channels)
    _expect_counts(0, anchors=batch * anchors, values=0 if spread is None else spread.shape[2])
    return batch, anchors, classes


def _class_scores_outputs(scores: Tensor, *head: Any) -> tuple[()]:
    expect("scores", scores, _logits_shape(*head), _FLOAT32)
    expect_writable(scores=scores)
    return ()


def _best_class_outputs(scores: Tensor, class_ids: Tensor, *rest: Any) -> tuple[()]:
    *head, first_id = rest
    shape = _logits_shape(*head)[:2]
    expect("scores", scores, shape, _FLOAT32)
    expect("class_ids", class_ids, shape, (torch.int32,))
    expect_writable(scores=scores, class_ids=class_ids)
    if not -MAX_COUNT <= first_id <= MAX_COUNT:
        raise ValueError(f"first_id must be -2^30 to 2^30, not {first_id}")
    return ()


_HEAD = "Tensor features, Tensor weight, Tensor bias, Tensor? spread, Tensor? shift"

# sigmoid((features @ weight.T + bias) / max(the norm of spread's row, 1e-12) + shift).
class_scores = define(
    f"class_scores(Tensor(a!) scores, {_HEAD}) -> ()", _class_scores_outputs, reference.class_scores
)
# The best of each row of those scores, and first_id plus its class. Ties go to the lower class. A row with a
# NaN logit gets a NaN score, and some class.
best_class = define(
    f"best_class(Tensor(a!) scores, Tensor(b!) class_ids, {_HEAD}, int first_id) -> ()",
    _best_class_outputs,
    reference.best_class,
)


def _decode_boxes_outputs(boxes: Tensor, bins: Tensor, stride: int) -> tuple[()]:
    expect("bins", bins, ("batch", "height", "width", 4 * reference.BINS), FLOATS)
    batch, height, width, _ = bins.shape
    expect("boxes", boxes, (batch, height * width, 4), _FLOAT32)
    expect_writable(boxes=boxes)
    _expect_counts(0, anchors=batch * height * width)
    _expect_step("stride", stride)
    return ()


# Each anchor's box as x1, y1, x2, y2 in pixels, from the logits of the distances to its four sides.
decode_boxes = define(
    "decode_boxes(Tensor(a!) boxes, Tensor bins, int stride) -> ()",
    _decode_boxes_outputs,
    reference.decode_boxes,
)


def _max_pool_outputs(out: Tensor, x: Tensor, size: int, stride: int) -> tuple[()]:
    expect("x", x, ("batch", "height", "width", "channels"), FLOATS)
    batch, height, width, channels = x.shape
    _expect_step("size", size, 0)
    _expect_counts(1, rows=height, columns=width)
    grid: Sequence[int | str] = "height", "width"
    if size:
        _expect_step("stride", stride)
        grid = [(side - size % 2) // stride + 1 for side in (height, width)]
    expect("out", out, (batch, *grid, channels), (x.dtype,))
    expect_writable(out=out)
    _expect_counts(0, pixels=math.prod(out.shape[:3]), channels=channels)
    return ()


# Channels last, with a padding of size // 2. A size of 0 pools adaptively to the height and width of `out`,
# and ignores the stride. `out` and x may share a buffer, but no element.
max_pool = define(
    "max_pool(Tensor(a!) out, Tensor x, int size, int stride) -> ()", _max_pool_outputs, reference.max_pool
)
