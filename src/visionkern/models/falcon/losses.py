"""The losses of Falcon's heads, each summed over its instances."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor


def centre_bins(centres: Tensor, count: int) -> Tensor:
    return (centres * count).round().clamp(0, count - 1).long()


def size_bins(sizes: Tensor, count: int) -> Tensor:
    """Even steps of the logarithm, from one bin's width to the whole side."""
    return ((sizes.log2() / math.log2(count) + 1) * (count - 1)).round().clamp(0, count - 1).long()


def as_decoded(boxes: Tensor, centres: int, sizes: int) -> Tensor:
    """The x, y, height and width that decoding would feed back, if it chose the right bins."""
    steps = size_bins(boxes[:, 2:], sizes) / (sizes - 1) - 1
    return torch.cat([centre_bins(boxes[:, :2], centres) / centres, (steps * math.log2(sizes)).exp2()], 1)


def mask_loss(logits: Tensor, masks: Tensor) -> Tensor:
    """Cross entropy and Dice, of [instances, height, width]. Dice weighs small masks as large ones."""
    logits, masks = logits.float().flatten(1), masks.float().flatten(1)
    chances = logits.sigmoid()
    dice = 1 - (2 * (chances * masks).sum(1) + 1) / (chances.sum(1) + masks.sum(1) + 1)
    return (F.binary_cross_entropy_with_logits(logits, masks, reduction="none").mean(1) + dice).sum()


def gram_loss(features: Tensor, anchor: Tensor) -> Tensor:
    """The mean squared change in the cosines between patches, of two [patches, dim].

    It is expanded into products of [dim, dim], as those of [patches, patches] grow with the image.
    """
    ours, theirs = F.normalize(features.float(), dim=1), F.normalize(anchor.float(), dim=1)
    pairs = (ours, ours), (ours, theirs), (theirs, theirs)
    own, shared, other = ((a.T @ b).square().sum() for a, b in pairs)
    return (own - 2 * shared + other) / len(ours) ** 2
