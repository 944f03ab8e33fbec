import math

import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from pycocotools import mask as coco

from visionkern import ops, reference


def pack(masks):
    return torch.from_numpy(np.packbits(masks.numpy(), axis=-1))


def scene(count, height, width):
    """Speckled boxes, of which some are empty, in a few clusters."""
    corners = torch.rand(4, 2, 2).sort().values[torch.randint(4, (count,))] + 0.08 * torch.randn(count, 2, 2)
    y, x = (
        (corners[:, i, :1] * side <= torch.arange(side)) & (torch.arange(side) < corners[:, i, 1:] * side)
        for i, side in enumerate([height, width])
    )
    return y[:, :, None] & x[:, None] & (torch.rand(count, height, width) < 0.9)


def framed(masks, margin):
    """A view with set bits all around it."""
    frame = torch.nn.functional.pad(masks, (margin, margin, 1, 1), value=255)
    return frame[:, 1:-1, margin : margin + masks.shape[2]]


def test_known_values(backend):
    rows = ["1100", "1111", "0000", "1110", "0000", "0001"]
    masks = torch.tensor([[[bit == "1" for bit in row]] for row in rows])
    for given_masks in masks, pack(masks), (masks.to(torch.uint8) * 0x82).view(torch.bool):
        assert ops.mask_nms(given_masks, torch.tensor([1, 2, 2, 1, 0, 3]), 0.5).tolist() == [5, 1, 2, 0, 4]
        assert ops.mask_nms(given_masks, torch.zeros(6), 0.49).tolist() == [0, 2, 4, 5]
    assert ops.mask_nms(masks, torch.tensor([0, math.nan, 0, math.inf, 0, 0]), 0).tolist() == [1, 2, 4]
    assert ops.mask_nms(masks[[0, 0]], torch.tensor([2**40, 2**40 + 1]), 1).tolist() == [1, 0]
    assert ops.mask_nms(masks[:0], torch.zeros(0), 0.5).dtype == torch.int64


@settings(max_examples=12)
@given(st.integers(0, 12), st.integers(0, 9), st.integers(0, 700), st.floats(0, 1), st.sampled_from([1, 4]))
@example(70, 3, 32, 0.6, 4)
@example(3, 130, 2080, 0.1, 4)  # more than one slab on a GPU
def test_kernels_equal_the_reference_exactly(kernels, count, height, width, threshold, margin):
    masks, scores = scene(count, height, width), torch.randint(5, (count,)).half()
    wanted = reference.mask_nms(masks, scores, threshold)
    for given_masks in masks, pack(masks):
        assert torch.equal(ops.mask_nms(framed(given_masks, margin), scores, threshold), wanted)


@pytest.mark.parametrize(("height", "width"), [(5, 77), (135, 2080)])
def test_one_pixel_decides(backend, height, width):
    masks, scores = torch.rand(2, height, width) < 0.7, torch.ones(2)
    rles = coco.encode(np.asfortranarray(masks.movedim(0, 2).numpy().astype(np.uint8)))
    iou = float(coco.iou(rles[:1], rles[1:], [0])[0, 0])
    for given_masks in masks, pack(masks):
        assert len(ops.mask_nms(given_masks, scores, iou)) == 2
        assert len(ops.mask_nms(given_masks, scores, math.nextafter(iou, 0))) == 1


@pytest.mark.parametrize("bad", [-1, 3, 2**32])
def test_a_bad_order_reaches_no_memory(kernels, bad):
    args = torch.ones(3, 2, 4, dtype=torch.uint8), torch.tensor([bad, 0, 1]), 0.5
    if "cuda" in kernels or "emulated" in kernels:
        assert torch.ops.visionkern.mask_nms(*args).tolist() == [False, True, False]
    else:
        with pytest.raises(ValueError, match="there are 3 masks"):
            torch.ops.visionkern.mask_nms(*args)


def test_mistakes_are_named():
    masks, scores = torch.ones(2, 1, 1, dtype=torch.bool), torch.ones(2)
    for error, message, *args in [
        (TypeError, "torch.bool or torch.uint8", masks.float(), scores, 0.5),
        (TypeError, "scores must be a torch.Tensor", masks, [1, 2], 0.5),
        (ValueError, "masks must have shape", masks[0], scores, 0.5),
        (ValueError, r"scores must have shape \[2\]", masks, scores[:1], 0.5),
        (ValueError, "0 to 1", masks, scores, 50),
        (ValueError, "up to 32768 masks", masks.expand(2, 2**16, 2**16), scores, 0.5),
    ]:
        with pytest.raises(error, match=message):
            ops.mask_nms(*args)
