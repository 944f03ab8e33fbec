"""From a mask to the one polygon that a YOLO row can hold."""

import numpy as np
from numpy.typing import NDArray

Points = NDArray[np.float64]

_MOST_PARTS = 64  # the largest are kept, since joining takes time for each


def outline(mask: NDArray[np.bool_]) -> Points | None:
    """[n, 2] in pixels, or None if it is empty. Parts and holes are joined by lines of no width."""
    from contourpy import contour_generator

    rows, columns = np.flatnonzero(mask.any(1)), np.flatnonzero(mask.any(0))
    if not len(rows):
        return None
    window = np.pad(mask[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1], 1)
    lines = contour_generator(z=window.astype(np.float32), line_type="Separate").lines(0.5)
    rings = sorted((_corners(np.asarray(line)[:-1]) for line in lines), key=_area, reverse=True)
    whole = rings[0]
    for ring in rings[1:_MOST_PARTS]:
        here = int(np.square(whole - ring.mean(0)).sum(1).argmin())
        ring = np.roll(ring, -int(np.square(ring - whole[here]).sum(1).argmin()), 0)
        whole = np.concatenate([whole[: here + 1], ring, ring[:1], whole[here:]])
    return np.asarray(whole + np.array([columns[0], rows[0]]) - 0.5)


def _corners(ring: Points) -> Points:
    before, after = ring - np.roll(ring, 1, 0), np.roll(ring, -1, 0) - ring
    return ring[before[:, 0] * after[:, 1] != before[:, 1] * after[:, 0]]


def _area(ring: Points) -> float:
    x, y = ring.T
    return abs(float(x @ np.roll(y, -1) - y @ np.roll(x, -1))) / 2
