"""Candidate regions, from whatever form they were given in."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from ...data.result import Result
from ...data.rle import Masks
from ..predictor import Predictor
from .settings import MAX_REGIONS

Detector = Predictor | Callable[[Image.Image], Any]

_FORMS = "regions must be pixel boxes [n, 4], bool masks [n, height, width], a vk.Masks or a vk.Result"


@dataclass(frozen=True)
class Regions:
    boxes: Tensor  # float32 [n, 4]
    masks: Masks | None = None

    def __len__(self) -> int:
        return len(self.boxes)

    def __getitem__(self, indices: list[int]) -> "Regions":
        return Regions(self.boxes[indices], None if self.masks is None else self.masks[indices])


def read_regions(given: Any, size: tuple[int, int], most: int | None = None) -> Regions:
    """`most` cuts a detector's regions down to its best. Without it, too many are an error."""
    if isinstance(given, Result):
        regions = _from_result(given, size)
    else:
        given = given if isinstance(given, Masks) else _from_arrays(given)
        if isinstance(given, Masks):
            _expect_size("masks are", given.size, size)
            regions = Regions(_bounds(given), given)
        else:
            _expect_boxes(given, size)
            regions = Regions(given)
    if most is None and len(regions) > MAX_REGIONS:
        raise ValueError(
            f"there are {len(regions)} regions, and CPT takes at most {MAX_REGIONS}; keep the likeliest"
        )
    return regions[list(range(len(regions)))[:most]]


def by_path(regions: Mapping[Any, Any]) -> dict[str, Any]:
    """Each image's regions under its absolute path."""
    if not all(isinstance(key, str | os.PathLike) for key in regions):
        raise TypeError("a mapping of regions must have the images' paths as its keys")
    return {os.path.abspath(key): value for key, value in regions.items()}


def box_iou(first: Tensor, second: Tensor) -> Tensor:
    """[n, m] of boxes [n, 4] and [m, 4], of which the first have areas."""
    a, b = first.double()[:, None], second.double()[None]
    shared = (a[..., 2:].minimum(b[..., 2:]) - a[..., :2].maximum(b[..., :2])).clamp(0).prod(2)
    return shared / ((a[..., 2:] - a[..., :2]).prod(2) + (b[..., 2:] - b[..., :2]).prod(2) - shared)


def _from_result(result: Result, size: tuple[int, int]) -> Regions:
    """Best first. A model may give a box with nothing in it, which is no mistake of the caller's."""
    if result.error is not None or (result.boxes is None and result.masks is None):
        cause = result.error or "it has no boxes or masks, which the tasks detect, ground and segment give"
        raise ValueError(f"this result cannot supply regions: {cause}")
    _expect_size("result is", result.size or size, size)
    if result.masks is not None:
        _expect_size("masks are", result.masks.size, size)
    if result.boxes is None:
        return read_regions(result.masks, size)
    boxes = _from_arrays(result.boxes)
    if isinstance(boxes, Masks):
        raise ValueError("a result's boxes must be [n, 4]")
    for name, values in ("masks", result.masks), ("scores", result.scores):
        if values is not None and len(values) != len(boxes):
            raise ValueError(f"the result has {len(boxes)} boxes but {len(values)} {name}")
    _expect_finite(boxes)
    scores = torch.zeros(len(boxes)) if result.scores is None else torch.as_tensor(result.scores).cpu()
    order = scores.argsort(descending=True, stable=True)
    usable = ~(_inverted(boxes) | _outside(boxes, size))
    return Regions(boxes, result.masks)[order[usable[order]].tolist()]


def _from_arrays(given: Any) -> Tensor | Masks:
    try:
        array = _array(given)
    except (RuntimeError, TypeError, ValueError):
        raise ValueError(f"{_FORMS}; these differ in shape, or are not numbers") from None
    if array.dtype.kind not in "biuf":
        raise TypeError(f"{_FORMS}, not {given!r:.60}")
    if array.shape == (0,) or (array.shape[1:] == (4,) and array.dtype != bool):
        return torch.from_numpy(array.astype(np.float32)).view(-1, 4)
    if array.ndim != 3:
        raise ValueError(f"{_FORMS}, not of shape {list(array.shape)}; put a single one in a list")
    if array.dtype != bool and not all(((x == 0) | (x == 1) | (x == 255)).all() for x in array):
        raise ValueError("masks must be bool, or hold 0 with 1 or 255; threshold them first")
    packed = np.packbits(array.astype(bool, copy=False), axis=2)
    return Masks.from_packed(torch.from_numpy(packed), (array.shape[2], array.shape[1]))


def _array(given: Any) -> Any:
    if isinstance(given, Tensor):
        return (given.float() if given.is_floating_point() else given).numpy(force=True)
    if isinstance(given, Sequence) and not isinstance(given, str | bytes):
        return np.array([_array(item) for item in given])
    return np.asarray(given)


def _bounds(masks: Masks) -> Tensor:
    boxes = []
    for index, mask in enumerate(masks):
        columns, rows = (np.flatnonzero(mask.numpy().any(axis)).tolist() for axis in (0, 1))
        if not rows:
            raise ValueError(f"mask {index} is empty, so there is nothing to tint; leave it out")
        boxes.append([columns[0], rows[0], columns[-1] + 1, rows[-1] + 1])
    return torch.tensor(boxes, dtype=torch.float32).view(-1, 4)


def _inverted(boxes: Tensor) -> Tensor:
    return (boxes[:, :2] >= boxes[:, 2:]).any(1)


def _outside(boxes: Tensor, size: tuple[int, int]) -> Tensor:
    return ((boxes[:, :2] >= torch.tensor(size)) | (boxes[:, 2:] <= 0)).any(1)


def _expect_boxes(boxes: Tensor, size: tuple[int, int]) -> None:
    _expect_finite(boxes)
    _refuse(boxes, _inverted(boxes), "must be x1, y1, x2, y2 with x1 < x2 and y1 < y2")
    _refuse(boxes, _outside(boxes, size), f"lies outside the image of {size[0]} x {size[1]} pixels")
    if len(boxes) and boxes.max() <= 1 and (boxes != boxes.round()).any():
        raise ValueError("these boxes look like fractions of the image; multiply them up to pixels")


def _expect_finite(boxes: Tensor) -> None:
    _refuse(boxes, ~boxes.isfinite().all(1), "must be four finite numbers")


def _refuse(boxes: Tensor, bad: Tensor, cause: str) -> None:
    if bad.any():
        index = int(bad.nonzero()[0])
        raise ValueError(f"box {index}, {boxes[index].tolist()}, {cause}")


def _expect_size(what: str, given: Sequence[int], size: tuple[int, int]) -> None:
    if tuple(given) != size:
        raise ValueError(
            f"the {what} of {given[0]} x {given[1]} pixels, but the upright image is {size[0]} x {size[1]}; "
            "give regions of this image at its own size"
        )
