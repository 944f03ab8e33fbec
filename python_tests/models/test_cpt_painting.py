"""CPT's visual prompt: tints and groups."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torchvision.ops import box_iou

from visionkern.models.cpt.painting import group, paint
from visionkern.models.cpt.regions import read_regions
from visionkern.models.cpt.settings import ALPHA, PALETTE

SIZE = 21, 13
RED, BLUE = PALETTE["red"], PALETTE["blue"]
shades = st.tuples(*[st.integers(0, 255)] * 3)
seeds = st.integers(0, 2**32 - 1)


@st.composite
def boxes(draw):
    """Whole pixels, which may reach past any edge."""
    x1, y1 = (draw(st.integers(-5, side - 1)) for side in SIZE)
    return x1, y1, draw(st.integers(max(x1, 0) + 1, 30)), draw(st.integers(max(y1, 0) + 1, 30))


def noise(seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (*SIZE[::-1], 3), np.uint8))


def painted(image, regions, colours, alpha=ALPHA):
    return np.asarray(paint(image, read_regions(regions, image.size), colours, alpha))


def changed(regions):
    return painted(Image.new("RGB", SIZE), regions, [RED]).any(2)


@given(seeds, boxes(), shades, st.integers(1, 255))
def test_a_box_is_pillows_paste(seed, box, shade, level):
    image, wanted = noise(seed), noise(seed)
    layer = Image.new("RGBA", (box[2] - box[0], box[3] - box[1]), (*shade, level))
    wanted.paste(layer, box[:2], layer)
    assert np.array_equal(painted(image, [box], [shade], level / 255), wanted)
    assert image == noise(seed)


@given(seeds, st.lists(shades, min_size=1, max_size=4))
def test_each_pixel_has_the_authors_blend_with_its_smallest_mask(seed, colours):
    image, chance = noise(seed), np.random.default_rng(seed)
    areas = chance.choice(np.arange(1, SIZE[0] * SIZE[1] + 1), len(colours), replace=False)
    masks = [chance.permutation(SIZE[0] * SIZE[1]).reshape(SIZE[::-1]) < area for area in areas]
    plain = np.asarray(image).astype(int)
    wanted = plain.copy()
    for index in np.argsort(-areas):
        wanted[masks[index]] = np.round((128 * plain + 127 * np.array(colours[index])) / 255)[masks[index]]
    assert np.array_equal(painted(image, masks, colours), wanted)


def test_a_box_inside_another_keeps_its_own_colour():
    pixels = painted(noise(), [[4, 4, 6, 6], [0, 0, 10, 10]], [RED, BLUE], 1)
    assert tuple(pixels[5, 5]) == RED and tuple(pixels[8, 8]) == BLUE


@pytest.mark.parametrize(
    ("box", "rows", "columns"),
    [
        ([1.9, 2.9, 4.9, 5.1], slice(2, 5), slice(1, 4)),
        ([20.2, 12.2, 20.3, 12.3], slice(12, 13), slice(20, 21)),
        ([-1e30, -1e30, 1e30, 1e30], slice(None), slice(None)),
    ],
)
def test_corners_are_truncated_and_something_always_shows(box, rows, columns):
    wanted = np.zeros(SIZE[::-1], bool)
    wanted[rows, columns] = True
    assert np.array_equal(changed([box]), wanted)


@given(st.lists(boxes(), max_size=12), st.integers(1, 5), st.sampled_from([0, 0.1, 0.5, 1]))
def test_groups_are_the_first_that_fit(listed, colours, threshold):
    tensor = torch.tensor(listed, dtype=torch.float64).view(-1, 4)
    groups, clash = group(tensor, colours, threshold), box_iou(tensor, tensor) >= threshold
    assert sorted(index for members in groups for index in members) == list(range(len(listed)))
    for place, members in enumerate(groups):
        assert 1 <= len(members) <= colours
        assert not clash[members][:, members].triu(1).any()
        for index in members:
            for earlier in groups[:place]:
                then = [other for other in earlier if other < index]
                assert len(then) == colours or clash[index, then].any()
