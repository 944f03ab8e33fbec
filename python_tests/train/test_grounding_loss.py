import math

import pytest
import torch
import torchvision
from hypothesis import given
from hypothesis import strategies as st

from visionkern.models.detr.framing import corners
from visionkern.models.detr.losses import Targets, generalized_iou, losses, match, noised_anchors
from visionkern.models.detr.modules import Prediction


def test_generalized_iou_is_torchvisions():
    a, b = torch.rand(20, 4), torch.rand(30, 4)
    wanted = torchvision.ops.generalized_box_iou(corners(a), corners(b))
    torch.testing.assert_close(generalized_iou(a[:, None], b), wanted)


def test_losses_worked_out_on_paper():
    """The second pair is half as wide as the target and shares its centre. Two noised pairs sit on it."""
    target = [0.5, 0.5, 0.4, 0.2]
    boxes = torch.tensor([[0.1, 0.1, 0.1, 0.1], [0.5, 0.5, 0.2, 0.2], target, target])
    chances = torch.tensor([[0.1, 0.1, 0.1, 0.7], [0.4, 0.2, 0.1, 0.3], *[[0.5, 0.25, 0.125, 0.125]] * 2])
    prediction = Prediction(boxes.expand(3, 4, 4), chances.log().expand(3, 4, 4))
    found = losses(prediction, Targets(torch.tensor([target]), torch.tensor([[True, True, False]])), 2, 0.05)
    phrase = -0.05 * math.log(0.7) - math.log(0.4 * 0.2) / 2 - math.log(0.5 * 0.25) / 2
    wanted = {"phrase": 3 * phrase, "l1": 3 * 5 * 0.2, "giou": 3 * 2 * 0.5}
    assert {name: float(x) for name, x in found.items()} == pytest.approx(wanted, rel=1e-5)


def test_the_phrase_decides_between_equal_boxes():
    logits = torch.tensor([[[0.0, 5, 0], [5, 0, 0], [0, 0, 5]]])
    targets = Targets(torch.full((2, 4), 0.5), torch.eye(2, dtype=torch.bool))
    pairs, owners = match(Prediction(torch.full((1, 3, 4), 0.5), logits), targets)
    assert pairs.tolist() == [[0, 1]] and owners.tolist() == [[1, 0]]


@given(st.sampled_from([0, 1, 4, 9, 600]), st.integers(0, 99))
def test_any_number_of_targets_has_nearby_anchors_and_finite_gradients(count, seed):
    boxes = 0.05 + 0.9 * torch.rand(count, 4)
    noised = noised_anchors(boxes, torch.Generator().manual_seed(seed))
    assert ((noised - boxes).abs() <= torch.cat([0.2 * boxes[:, 2:], 0.4 * boxes[:, 2:]], 1) + 1e-6).all()
    pairs = 4 + noised.shape[0] * count
    prediction = Prediction(
        torch.rand(2, pairs, 4, requires_grad=True), torch.randn(2, pairs, 6, requires_grad=True)
    )
    total = sum(
        losses(prediction, Targets(boxes, torch.eye(5).bool()[torch.arange(count) % 5]), 4, 0.05).values()
    )
    assert total > 0 and all(x.isfinite().all() for x in torch.autograd.grad(total, prediction))
