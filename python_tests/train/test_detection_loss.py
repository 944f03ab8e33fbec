"""YOLO-World's loss, against Ultralytics'."""

import pytest
import torch
import torch.nn.functional as F

import visionkern as vk
from visionkern.models.yolo_world.losses import Truths, losses


def scene(seed, counts, sides):
    torch.manual_seed(seed)
    owners = torch.arange(len(counts)).repeat_interleave(torch.tensor(counts))
    centres, halves = torch.rand(len(owners), 2) * 96 + 16, torch.empty(len(owners), 2).uniform_(*sides) / 2
    # IoU has no gradient where a predicted edge meets a true one. Unshifted, two scenes have such a pair.
    boxes = torch.cat([centres - halves, centres + halves], 1).add(0.1).clamp(0, 128)
    images, texts = torch.rand(len(counts), 3, 128, 160), F.normalize(torch.randn(len(counts), 7, 512), dim=2)
    return images, texts, boxes, torch.randint(7, owners.shape), owners


def our_losses(module, images, texts, boxes, ids, owners, trust=1.0):
    mine = [owners == image for image in range(len(images))]
    truths = [Truths(boxes[its], ids[its], torch.full((int(its.sum()),), trust)) for its in mine]
    return losses(module(images, texts, raw=True), truths)


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize(
    ("counts", "sides"),
    [((3, 0, 5), (10, 90)), ((40, 25), (20, 70)), ((30, 30), (2, 24)), ((0, 0), (1, 2))],
    ids=["few", "crowded", "tiny", "none"],
)
def test_the_loss_and_its_gradient_are_those_of_ultralytics(ultralytics, yolo_files, version, counts, sides):
    batch, module = scene(version, counts, sides), vk.load(yolo_files[version]).module.train()
    wanted, gradient = ultralytics.loss(yolo_files[version], *batch)
    found = our_losses(module, *batch)
    torch.testing.assert_close(found, wanted, rtol=1e-4, atol=1e-5)
    sum(found.values()).backward()
    assert (module.backbone[0].conv.weight.grad - gradient).norm() < 1e-3 * gradient.norm()


def test_boxes_that_are_not_trusted_teach_only_their_texts(yolo_files):
    batch, module = scene(0, (3, 4), (20, 70)), vk.load(yolo_files[2]).module.train()
    whole, half, none = (our_losses(module, *batch, trust) for trust in (1.0, 0.5, 0.0))
    assert whole["region_text"] == none["region_text"] and none["ciou"] == none["dfl"] == 0 < whole["ciou"]
    torch.testing.assert_close([2 * half["ciou"], 2 * half["dfl"]], [whole["ciou"], whole["dfl"]])
