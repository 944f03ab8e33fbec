"""Box NMS by torchvision's CPU kernel, one class at a time, and boxes that test it."""

import math

import torch
import torchvision

from visionkern.ops.cases.box_nms import scene

KINDS = ["clustered", "whole", "scales", "tiny", "huge", "odd", "outlier", "nested"]


def batched_nms(boxes, scores, labels, threshold):
    kept = torch.zeros_like(labels, dtype=torch.bool)
    for label in labels.unique():
        (members,) = (labels == label).nonzero(as_tuple=True)
        kept[members[torchvision.ops.nms(boxes[members], scores[members], threshold)]] = True
    order = scores.argsort(descending=True, stable=True)
    return order[kept[order]]


def boxes_of(kind, count):
    boxes = scene(count, 1)[0]
    if kind == "whole":  # many are equal or empty, and many IoUs are simple fractions
        return (boxes / 40).round()
    if kind == "scales":
        return boxes * 2.0 ** torch.randint(-3, 3, (count, 1)) - 300
    if kind == "tiny":  # subnormal areas
        return boxes * 2.0**-78
    if kind == "huge":  # areas, and sums of them, that overflow
        return boxes * 2.0**57
    if kind == "odd":
        odd = torch.tensor([math.nan, math.inf, -math.inf, 0, 700, 3e38, -3e38])[torch.randint(7, (count, 4))]
        boxes = boxes.where(torch.rand(count, 1) < 0.9, boxes.roll(2, 1))
        return boxes.where(torch.rand(count, 4) < 0.93, odd)
    if kind == "outlier":
        boxes[:1] = torch.tensor([1e30, 0, 2e30, 1])
    if kind == "nested":
        sides = 1.03 ** torch.randint(400, (count, 1))
        return torch.cat([-sides, -sides, sides, sides], 1)
    return boxes
