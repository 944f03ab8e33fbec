"""The option `region`: a box of pixels."""

from typing import Any

import torch

Box = tuple[float, float, float, float]


def read_region(region: Any) -> Box | None:
    if region is None:
        return None
    try:
        box = torch.as_tensor(region, dtype=torch.float32, device="cpu")
    except (RuntimeError, TypeError, ValueError):
        box = torch.empty(0)
    if box.shape != (4,) or not box.isfinite().all() or (box[:2] >= box[2:]).any():
        raise ValueError(
            f"region must be a pixel box (x1, y1, x2, y2) with x1 < x2 and y1 < y2, not {region!r}"
        )
    x1, y1, x2, y2 = box.tolist()
    return x1, y1, x2, y2


def touches(box: Box, size: tuple[int, int]) -> bool:
    return box[0] < size[0] and box[1] < size[1] and min(box[2:]) > 0


def expect_inside(region: Box, size: tuple[int, int]) -> None:
    if not touches(region, size):
        raise ValueError(f"region {list(region)} lies outside the image of {size[0]} x {size[1]} pixels")
