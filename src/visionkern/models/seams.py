"""Merges what the tiles of an image found, and what the whole did, into one result."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from .. import ops
from ..data.result import OF_INSTANCES, Result
from ..data.rle import Masks

Window = tuple[int, int, int, int]
Boxes = NDArray[np.floating[Any]]

_NEAR = 0.01  # a box this share of a tile from its edge may go on beyond it
_REPEAT_IOU, _PIECE_IOU = 0.6, 0.5


def merged(whole: Result, parts: Sequence[Result], tiles: Sequence[Window]) -> Result:
    """NMS drops repeats of whole objects. A piece that a seam cut joins the object that it is part of."""
    assert whole.size is not None
    size, frames = whole.size, [*tiles, (0, 0, *whole.size)]
    results = [*(_moved(x, tile, size) for x, tile in zip(parts, tiles, strict=True)), whole]
    found = _joined(results)
    assert found.boxes is not None and found.scores is not None
    seen = np.repeat(np.array(frames, np.float32), [*map(len, results)], 0)
    boxes, classes = found.boxes.numpy(), np.array(found.label_numbers(), np.int64)
    inner = seen != np.array([0, 0, *size])
    cut = (inner & ((boxes - seen) * [1, 1, -1, -1] < _NEAR * (tiles[0][2] - tiles[0][0]))).any(1)
    uncut = torch.from_numpy(np.flatnonzero(~cut))
    kept = uncut[
        ops.batched_nms(
            found.boxes[uncut], found.scores[uncut], torch.from_numpy(classes)[uncut], _REPEAT_IOU
        )
    ]

    groups, of_class = {i: [i] for i in kept.tolist()}, defaultdict[int, list[int]](list)
    for i in groups:
        of_class[classes[i]].append(i)
    scores = found.scores.numpy()
    for i in sorted(np.flatnonzero(cut).tolist(), key=lambda i: -scores[i]):
        others = np.array(of_class[classes[i]], np.int64)
        fits = _shared_iou(boxes[others], seen[others], boxes[i], seen[i]) * (seen[others] != seen[i]).any(1)
        if not len(others) or fits.max() <= _PIECE_IOU:
            groups[i] = [i]
            of_class[classes[i]].append(i)
        elif cut[owner := int(others[fits.argmax()])]:
            groups[owner].append(i)
            for x in boxes, seen:
                x[owner] = *np.minimum(x[owner, :2], x[i, :2]), *np.maximum(x[owner, 2:], x[i, 2:])
        else:
            scores[owner] = max(scores[owner], scores[i])
    order = sorted(groups, key=lambda i: -scores[i])
    result = found[order]
    if found.masks is not None:
        result.masks = found.masks.united(groups[i] for i in order)
    if found.polygons is not None:
        result.polygons = [[ring for j in groups[i] for ring in found.polygons[j]] for i in order]
    if result.texts is not None:
        result.text = "\n".join(result.texts)
    return result


def _shared_iou(boxes: Boxes, frames: Boxes, box: Boxes, frame: Boxes) -> Boxes:
    """Of two boxes, within what both their frames saw."""
    mine, theirs = _within(box, frames), _within(boxes, frame)
    both = _area(_within(mine, theirs))
    return both / np.maximum(_area(mine) + _area(theirs) - both, 1e-9)


def _within(a: Boxes, b: Boxes) -> Boxes:
    return np.concatenate([np.maximum(a[..., :2], b[..., :2]), np.minimum(a[..., 2:], b[..., 2:])], -1)


def _area(boxes: Boxes) -> Boxes:
    return (boxes[:, 2:] - boxes[:, :2]).clip(0).prod(1)


def _moved(result: Result, tile: Window, size: tuple[int, int]) -> Result:
    assert result.boxes is not None
    corner = torch.tensor(tile[:2])
    return replace(
        result,
        boxes=(result.boxes + corner.repeat(2)).clamp(corner.repeat(2), torch.tensor(tile[2:] * 2)),
        quads=None if result.quads is None else result.quads + corner,
        masks=None if result.masks is None else result.masks.pasted(tile[:2], size),
        polygons=result.polygons and [[ring + corner for ring in rings] for rings in result.polygons],
    )


def _joined(results: Sequence[Result]) -> Result:
    size, joined = results[-1].size, dict[str, Any]()
    assert size is not None
    if any(x.polygons is not None for x in results):  # Florence-2 may give some tiles only boxes
        for x in (x for x in results if x.polygons is None):
            x.polygons, x.masks = [[]] * len(x), Masks.from_polygons([[]] * len(x), size)
    for name in *OF_INSTANCES, "generations":
        values = [getattr(x, name) for x in results]
        if isinstance(values[0], Tensor):
            joined[name] = torch.cat(values)
        elif isinstance(values[0], Masks):
            joined[name] = Masks(size, tuple(chain.from_iterable(x.counts for x in values)))
        elif values[0] is not None:
            joined[name] = [*chain.from_iterable(values)]
    truncated = None if results[-1].truncated is None else any(x.truncated for x in results)
    return Result(size=size, truncated=truncated, **joined)
