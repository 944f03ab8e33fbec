import json

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from pycocotools import mask as coco

from visionkern import Generation, Masks, Result


@pytest.fixture
def result():
    rings = [[torch.tensor([[10.0, 30], [50, 30], [50, 70], [10, 70]])], []]
    return Result(
        size=(120, 80),
        boxes=torch.tensor([[10.0, 30, 50, 70], [110, 90, 70, -5]]),  # a model may invert a box, or overshoot
        scores=torch.tensor([0.9, 0.1]),
        labels=["猫\n{0}", ""],
        masks=Masks.from_polygons(rings, (120, 80)),
        polygons=rings,
        spans=[[(0, 1)], []],
        truncated=False,
        generations=[Generation("猫", [2, 0, 2])],
    )


def test_json_round_trip(result):
    for each in result, Result("a.jpg", error="empty"), Result(size=(1, 1), boxes=torch.zeros(0, 4)):
        again = Result.from_dict(json.loads(json.dumps(each.to_dict())))
        assert again == each
        assert (again.size, again.spans, again.masks) == (each.size, each.spans, each.masks)
    assert again.boxes.shape == (0, 4) and again != result


def test_a_stored_result_of_version_1_opens():
    mask = {"size": [2, 3], "counts": "123"}
    stored = {"schema_version": 1, "size": [3, 2], "boxes": [[0, 0, 2, 2]], "class_ids": [7], "masks": [mask]}
    result = Result.from_dict(stored)
    assert result.masks[0].int().tolist() == [[0, 1, 0], [1, 0, 0]]
    assert result.to_dict().items() >= stored.items()


def test_foreign_dicts_are_refused(result):
    with pytest.raises(ValueError, match="schema_version 1, not 2"):
        Result.from_dict({"schema_version": 2})
    with pytest.raises(ValueError, match="boxes are not as"):
        Result.from_dict(result.to_dict() | {"boxes": [[1, 2, 3]]})
    with pytest.raises(ValueError, match="mask 0 is damaged"):
        Masks((3, 2), ("12",)).dense()


@given(st.integers(1, 90), st.integers(1, 90), st.floats(0, 1))
def test_masks_decode_as_pycocotools_encodes(width, height, share):
    mask = torch.rand(height, width) < share**4
    rle = coco.encode(np.asfortranarray(mask.byte().numpy()))
    masks = Masks((width, height), (rle["counts"].decode(),) * 2)
    assert torch.equal(masks.dense(), mask.expand(2, -1, -1))
    assert coco.area(masks[1:].rle()).tolist() == [mask.sum()]


def test_to_supervision(result):
    detections = result.to_supervision()
    assert detections.class_id.tolist() == result.label_numbers()
    assert detections["class_name"].tolist() == result.labels
    assert detections.mask.sum((1, 2)).tolist() == [1600, 0]
    assert len(Result(size=(1, 1), text="a cat").to_supervision()) == 0
    assert len(Result(size=(1, 1), boxes=torch.zeros(0, 4), labels=[]).to_supervision()) == 0


def test_a_class_has_one_number_and_colour_whatever_else_was_found():
    def found(*labels):
        boxes = [[10.0 + 40 * i, 30, 40 + 40 * i, 70] for i in range(len(labels))]
        return Result(size=(120, 80), boxes=torch.tensor(boxes), labels=list(labels))

    both, black = found("cat", "dog"), Image.new("RGB", (120, 80))
    assert both.label_numbers() == [1328488916, 1083579582]  # as in any other process
    assert found("Dog ", "cat").to_supervision().class_id.tolist() == both.label_numbers()[::-1]
    cat, dog = (both.plot(black).getpixel((x, 60)) for x in (10, 50))
    assert cat != dog == found("dog").plot(black).getpixel((10, 60))


def test_plot_marks_the_instance_and_leaves_the_original(result):
    black = Image.new("RGB", (120, 80))
    picture = result.plot(black)
    outline, inside, outside = (sum(picture.getpixel(at)) for at in ((10, 50), (30, 50), (60, 76)))
    assert outline > inside > outside == 0
    assert black.getbbox() is None
    assert Result(size=(120, 80), text="word " * 500).plot(black).height > 80


def test_plot_needs_the_right_image(result):
    with pytest.raises(ValueError, match="pass the image"):
        result.plot()
    with pytest.raises(ValueError, match=r"size is \(5, 5\)"):
        result.plot(Image.new("RGB", (5, 5)))
