"""The losses of DETR and DQ-DETR, summed over targets and layers. A class is a phrase of one token."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from .framing import corners
from .modules import Prediction

WEIGHTS = {"phrase": 1.0, "l1": 5.0, "giou": 2.0}
_PHRASE_COST = 2.0
_GROUPS, _NOISE, _MOST_NOISED = 5, 0.4, 500


class Targets(NamedTuple):
    boxes: Tensor  # [targets, 4]: centre x, centre y, width and height, from 0 to 1
    tokens: Tensor  # bool [targets, tokens]


def noised_anchors(boxes: Tensor, generator: torch.Generator) -> Tensor:
    """[groups, targets, 4]. A crowded image gets fewer groups."""
    groups = max(1, min(_GROUPS, _MOST_NOISED // max(1, len(boxes))))
    reach = torch.cat([boxes[:, 2:] / 2, boxes[:, 2:]], 1) * _NOISE
    return (boxes + reach * (2 * torch.rand(groups, *boxes.shape, generator=generator) - 1)).clamp(0, 1)


def generalized_iou(a: Tensor, b: Tensor) -> Tensor:
    """Of boxes as centres and sides, which broadcast."""
    (a_low, a_high), (b_low, b_high) = corners(a).chunk(2, -1), corners(b).chunk(2, -1)
    shared = _area((a_high.minimum(b_high) - a_low.maximum(b_low)).clamp(min=0))
    either = _area(a[..., 2:]) + _area(b[..., 2:]) - shared
    hull = _area(a_high.maximum(b_high) - a_low.minimum(b_low))
    return shared / either.clamp(min=1e-12) - (hull - either) / hull.clamp(min=1e-12)


@torch.no_grad()
def match(prediction: Prediction, targets: Targets) -> tuple[Tensor, Tensor]:
    """The pairs and the targets that go together in each layer, both as [layers, matches]."""
    boxes = prediction.boxes[:, :, None]
    costs = WEIGHTS["l1"] * (boxes - targets.boxes).abs().sum(3)
    costs -= WEIGHTS["giou"] * generalized_iou(boxes, targets.boxes)
    costs -= _PHRASE_COST * prediction.logits.softmax(2)[..., :-1] @ targets.tokens.T.float()
    # A NaN shows in the loss, where the loop reports it.
    costs = costs.nan_to_num().cpu()
    found = [torch.stack([*map(torch.from_numpy, linear_sum_assignment(cost))]) for cost in costs]
    pairs, owners = torch.stack(found).to(boxes.device).unbind(1)
    return pairs, owners


def losses(prediction: Prediction, targets: Targets, learned: int, unmatched: float) -> dict[str, Tensor]:
    """Weighted. Pairs after the first `learned` are the noised groups, which need no matching.

    `unmatched` is the weight of a pair that is to find nothing.
    """
    (boxes, logits), device = prediction, prediction.boxes.device
    pairs, owners = match(Prediction(boxes[:, :learned], logits[:, :learned]), targets)
    noised = torch.arange(boxes.shape[1] - learned, device=device).expand(len(boxes), -1)
    count = max(1, len(targets.boxes))
    # All the groups together weigh as much as the matches.
    shares = torch.ones(pairs.shape[1] + noised.shape[1], device=device)
    shares[pairs.shape[1] :] = count / max(1, noised.shape[1])
    pairs, owners = torch.cat([pairs, learned + noised], 1), torch.cat([owners, noised % count], 1)
    chosen = torch.arange(len(boxes), device=device)[:, None], pairs

    wanted = torch.zeros_like(logits)
    wanted[..., -1] = unmatched
    spread = F.pad(targets.tokens / targets.tokens.sum(1, keepdim=True), (0, 1))
    wanted[chosen] = spread[owners] * shares[:, None]
    found, true = boxes[chosen], targets.boxes[owners]
    sums = {
        "phrase": -(wanted * logits.log_softmax(2)).sum(),
        "l1": ((found - true).abs().sum(2) * shares).sum(),
        "giou": ((1 - generalized_iou(found, true)) * shares).sum(),
    }
    return {name: WEIGHTS[name] * value for name, value in sums.items()}


def _area(sides: Tensor) -> Tensor:
    return sides[..., 0] * sides[..., 1]
