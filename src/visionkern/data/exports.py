"""Where labelling tools write COCO's fields with a meaning of their own."""

import math
from contextlib import suppress
from typing import Any

from . import fields


def as_meant(annotation: dict[str, Any]) -> dict[str, Any]:
    """An annotation of CVAT's, which its `attributes` show, as COCO would have it."""
    attributes, segmentation = annotation.get("attributes"), annotation.get("segmentation")
    if not isinstance(attributes, dict):
        return annotation
    if isinstance(segmentation, dict) and "occluded" in attributes:
        # Its iscrowd says only that the shape is a mask.
        return annotation | {"iscrowd": attributes.get("is_crowd", attributes.get("iscrowd", 0))}
    with suppress(ValueError):  # a user's own attribute may have that name
        if not segmentation and (degrees := fields.number(attributes.get("rotation"), "rotation")):
            return annotation | {"bbox": _around_turned(annotation.get("bbox"), degrees)}
    return annotation


def parent_class(categories: list[Any], annotations: list[Any]) -> int | None:
    """The id of Roboflow's first category, which stands for the project and has no box of its own."""
    if len(categories) < 2 or categories[0].get("supercategory") != "none":
        return None
    (first, *others), id_ = categories, fields.whole(categories[0]["id"], "id")
    if first["name"] == "none" or any(each.get("supercategory") != first["name"] for each in others):
        return None
    used = (each.get("category_id") for each in annotations if isinstance(each, dict))
    return None if any(str(its).strip().removesuffix(".0") == str(id_) for its in used) else id_


def _around_turned(bbox: Any, degrees: float) -> list[float]:
    """CVAT gives a box as it was before it was turned about its centre."""
    left, top, right, bottom = fields.corners(bbox)
    cos, sin = (abs(round(ratio(math.radians(degrees)), 12)) for ratio in (math.cos, math.sin))
    width, height = (right - left) * cos + (bottom - top) * sin, (right - left) * sin + (bottom - top) * cos
    return [(left + right - width) / 2, (top + bottom - height) / 2, width, height]
