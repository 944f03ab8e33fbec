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
_SAME_IOU = 0.6


def merged(whole: Result, parts: Sequence[Result], tiles: Sequence[Window]) -> Result:
    """NMS drops repeats of whole objects. A piece that a seam cut joins the object that it is part of."""
    assert whole.size is not None
    size, frames = whole.size, np.array([*tiles, (0, 0, *whole.size)], np.float32)
    side = float((frames[0, 2:] - frames[0, :2]).max())
    results = [_moved(x, tile, size) for x, tile in zip(parts, tiles, strict=True)]
    assert whole.boxes is not None
    # What a tile can hold, the tiles see better.
    results.append(whole[(whole.boxes[:, 2:] - whole.boxes[:, :2]).amax(1) > side])
    found = _joined(results)
    assert found.boxes is not None and found.scores is not None
    seen = np.repeat(frames, [*map(len, results)], 0)
    boxes, classes = found.boxes.numpy(), np.array(found.label_numbers(), np.int64)
    cut = (((boxes - seen) * [1, 1, -1, -1] < _NEAR * side) & (seen != frames[-1])).any(1)
    uncut = torch.from_numpy(np.flatnonzero(~cut))
    kept = uncut[
        ops.batched_nms(found.boxes[uncut], found.scores[uncut], torch.from_numpy(classes)[uncut], _SAME_IOU)
    ]

    groups, of_class = {i: [i] for i in kept.tolist()}, defaultdict[int, list[int]](list)
    for i in groups:
        of_class[classes[i]].append(i)
    scores = found.scores.numpy()
    for i in sorted(np.flatnonzero(cut).tolist(), key=lambda i: -scores[i]):
        groups[i], kin = [i], of_class[classes[i]]
        while (owner := _likest(i, kin, boxes, seen)) is not None and cut[owner]:
            # The two together may fit a third.
            kin.remove(owner)
            groups[i] += groups.pop(owner)
            scores[i] = max(scores[i], scores[owner])
            for x in boxes, seen:
                x[i] = *np.minimum(x[owner, :2], x[i, :2]), *np.maximum(x[owner, 2:], x[i, 2:])
        if owner is None:
            kin.append(i)
        else:
            scores[owner] = max(scores[owner], scores[i])
            del groups[i]
    order = sorted(groups, key=lambda i: -scores[i])
    result = found[order]
    if found.masks is not None:
        result.masks = found.masks.united(groups[i] for i in order)
    if found.polygons is not None:
        result.polygons = [[ring for j in groups[i] for ring in found.polygons[j]] for i in order]
    if result.texts is not None:
        result.text = "\n".join(result.texts)
    return result


def _likest(piece: int, others: list[int], boxes: Boxes, seen: Boxes) -> int | None:
    """By the IoU within what both were seen in. Two that one tile saw are two objects."""
    frames = seen[others]
    mine, theirs = _within(boxes[piece], frames), _within(boxes[others], seen[piece])
    both = _area(_within(mine, theirs))
    fits = both / np.maximum(_area(mine) + _area(theirs) - both, 1e-9) * (frames != seen[piece]).any(1)
    return others[fits.argmax()] if fits.max(initial=0) > _SAME_IOU else None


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
