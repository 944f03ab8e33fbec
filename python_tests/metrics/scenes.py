"""Small data sets and results, written in a line."""

from pathlib import Path

import torch

from visionkern import Masks, Result
from visionkern.metrics import Category, Dataset, Instance, Sample

SIZE = 100, 10
CATEGORIES = Category(5, "cat", "cat", "r"), Category(9, "K9", "dog", "f")


def strip(left, right):
    """A box of the image's height, so that an IoU is a ratio of lengths."""
    return left, 0, right, 10


def ring(box):
    x1, y1, x2, y2 = box
    return [x1, y1, x2, y1, x2, y2, x1, y2]


def truth(left, right, class_id=0, **fields):
    return Instance(strip(left, right), class_id, segmentation=[ring(strip(left, right))], **fields)


def sample(*instances, **fields):
    return {"instances": instances, **fields}


def dataset(*samples):
    made = (Sample(i, Path(f"{i}.png"), SIZE, **fields) for i, fields in enumerate(samples))
    return Dataset("scenes", tuple(made), CATEGORIES)


def result(*rows):
    """Each row is left, right, score, and a label or a span."""
    boxes = [strip(*row[:2]) for row in rows]
    return Result(
        size=SIZE,
        boxes=torch.tensor(boxes, dtype=torch.float32).view(-1, 4),
        scores=torch.tensor([row[2] for row in rows]),
        labels=[row[3] if isinstance(row[3], str) else "" for row in rows],
        spans=[[] if isinstance(row[3], str) else [row[3]] for row in rows],
        masks=Masks.from_polygons([[torch.tensor(ring(box)).view(4, 2)] for box in boxes], SIZE),
    )
