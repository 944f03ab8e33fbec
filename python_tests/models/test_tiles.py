import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import visionkern as vk
from visionkern.models.seams import merged
from visionkern.models.tiles import windows


@given(st.integers(1, 900), st.integers(1, 900), st.integers(32, 400), st.floats(0, 0.5))
def test_tiles_cover_the_image_and_overlap(width, height, side, overlap):
    tiles = windows((width, height), side, overlap)
    assert bool(tiles) == (max(width, height) > side)
    for axis, length in enumerate((width, height) if tiles else ()):
        starts, ends = np.array(sorted({tile[axis::2] for tile in tiles})).T
        assert (starts[0], ends[-1]) == (0, length) and (ends - starts == min(side, length)).all()
        assert (ends[:-1] - starts[1:] >= max(0, side * overlap - 1)).all()


def seen(masks, window):
    """By a model that is right about all that it sees."""
    x1, y1, x2, y2 = window
    ids, parts = zip(*((i, x) for i, x in enumerate(masks[:, y1:y2, x1:x2])), strict=True)
    ids = [i for i in ids if parts[i].any()]
    boxes = [[*x.min(0)[::-1], *x.max(0)[::-1] + 1] for x in (np.argwhere(parts[i]) for i in ids)]
    packed, size = torch.from_numpy(np.packbits(np.stack(parts)[ids], 2)), (x2 - x1, y2 - y1)
    boxes = torch.tensor(np.array(boxes)).float().view(-1, 4)
    found = {"scores": torch.rand(len(ids)), "labels": ["cell"] * len(ids)}
    return vk.Result(size=size, boxes=boxes, masks=vk.Masks.from_packed(packed, size), **found)


@given(
    st.lists(st.tuples(*[st.integers(0, 69)] * 2, *[st.integers(3, 80)] * 2), min_size=4, max_size=4),
    st.booleans(),
)
def test_objects_come_whole_and_once_wherever_the_seams_are(rows, whole_sees):
    torch.manual_seed(sum(map(sum, rows)))
    masks, size = np.zeros((4, 300, 300), bool), (300, 300)
    for i, (x, y, width, height) in enumerate(rows):
        masks[i, 150 * (i // 2) + y :, 150 * (i % 2) + x :][:height, :width] = True
    tiles, wanted = windows(size, 64, 0.2), seen(masks, (0, 0, *size))
    found = merged(wanted[:] if whole_sees else wanted[[]], [seen(masks, x) for x in tiles], tiles)
    assert sorted(zip(found.boxes.tolist(), found.masks.counts, strict=True)) == sorted(
        zip(wanted.boxes.tolist(), wanted.masks.counts, strict=True)
    )
    assert found.scores.tolist() == sorted(found.scores.tolist(), reverse=True)


@pytest.mark.parametrize("family", ["detr", "yolo", "florence", "falcon"])
def test_every_family_is_tiled(request, photos, family):
    get = request.getfixturevalue
    model, options = {
        "detr": lambda: (vk.load(get("detr_peer")[0]), {"threshold": 0}),
        "yolo": lambda: (vk.load(get("yolo_files")[2]), {"threshold": 0.01, "max_detections": 9}),
        "florence": lambda: (get("florence"), {"prompt": "cat", "task": "segment", "max_new_tokens": 20}),
        "falcon": lambda: (get("falcon"), {"prompt": "cat", "task": "segment", "max_new_tokens": 12}),
    }[family]()
    photo, options = photos[1], options | {"image_size": 64}
    tiles, found = windows(photo.size, 256, 0.1), model.predict(photo, tile=256, **options)
    whole, *parts = (model.predict(x, **options) for x in (photo, *map(photo.crop, tiles)))
    wanted = merged(whole, parts, tiles)
    torch.testing.assert_close(found.boxes, wanted.boxes, rtol=0, atol=0.01)
    assert len(found) and found.plot().size == photo.size and vk.Result.from_dict(found.to_dict()) == found
    bad, same = model.predict_many([b"", photo], tile=256, on_error="record", **options)
    assert bad.error and same == found and model.predict(photo, tile=500, **options) == whole


def test_mistakes_are_named(florence, photos):
    for options, said in (
        ({"tile": 64, "task": "caption"}, "finding objects"),
        ({"tile": 64, "task": "<CAPTION>", "max_new_tokens": 2}, "no boxes"),
        ({"tile_overlap": 0.2}, "needs tile"),
        ({"tile": 64, "tile_overlap": 64}, "from 0 to 0.5"),
        ({"tiles": 64}, "did you mean 'tile'"),
    ):
        with pytest.raises(ValueError, match=said):
            florence.predict(photos[1], **options)
    with pytest.raises(ValueError, match="limit is 10,000"):
        windows((9000, 9000), 32, 0)
