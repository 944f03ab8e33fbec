import json

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from pycocotools import mask as coco

from visionkern import Generation, Masks, Result
from visionkern.data.plot import draw
from visionkern.data.tags import placed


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


def test_instances_are_chosen_as_in_numpy(result):
    result.track_ids, result.frame = torch.tensor([4, -1]), 0
    assert len(result) == 2 and not len(result[[]]) and result[[]] and Result(text="a") and not list(Result())
    for chosen in (
        1,
        -1,
        slice(1, None),
        [1],
        torch.tensor([1]),
        result.scores < 0.5,
        [False, True],
        np.int8(1),
    ):
        one = result[chosen]
        assert (one.labels, one.spans, one.polygons, one.track_ids.tolist()) == ([""], [[]], [[]], [-1])
        assert one.masks == result.masks[1:] and one.boxes.tolist() == [[110, 90, 70, -5]] and one.frame == 0
    assert result[::-1][::-1] == result == Result.from_dict(result.to_dict())
    assert [x.labels for x in result] == [[x] for x in result.labels]
    assert result.to_supervision().tracker_id.tolist() == [4, -1]
    for wrong, error in (
        (2, IndexError),
        ([True], IndexError),
        ("boxes", TypeError),
        (0.0, TypeError),
        (True, TypeError),
    ):
        with pytest.raises(error):
            result[wrong]
    assert "frame" not in Result().to_dict()


def test_a_result_is_shown_cropped_and_saved(result, tmp_path):
    assert result._repr_jpeg_() is None
    result.labels, picture = ["cat", "cat"], Image.effect_noise((120, 80), 50).convert("RGB")
    assert repr(result) == "<Result 120 x 80, 2 cat, with masks>" and len(repr(Result(text="a" * 999))) < 99
    first, inverted = result.of(picture)[:].crops()
    assert first == picture.crop((10, 30, 50, 70)) and inverted.size == (1, 1)
    assert result._repr_jpeg_().startswith(b"\xff\xd8")
    assert Image.open(result.save(tmp_path / "a/b.PNG")).tobytes() == result.plot().tobytes()
    assert Result.from_dict(json.loads(result.save(tmp_path / "b.json").read_text())) == result
    with pytest.raises(FileExistsError):
        result.save(tmp_path / "b.json")
    with pytest.raises(ValueError, match="not as 'b"):
        result.save(tmp_path / "b.txt")
    bare = Result(size=result.size, boxes=result.boxes, class_ids=torch.tensor(result.label_numbers()))
    assert result.plot(labels=False, scores=False, masks=False) == bare.plot(picture) != result.plot()


@given(st.lists(st.tuples(*[st.integers(-20, 400)] * 2, *[st.integers(3, 30)] * 2), min_size=1, max_size=60))
def test_tags_hide_neither_each_other_nor_a_small_object(rows):
    boxes = [(x, y, x + width, y + height) for x, y, width, height in rows]
    tags, objects = np.zeros((2, 400, 400), int)
    for x1, y1, x2, y2 in np.clip(boxes, 0, None):
        objects[y1 + 1 : max(0, y2 - 1), x1 + 1 : max(0, x2 - 1)] = 1
    for tag in placed((400, 400), boxes, dict.fromkeys(range(len(boxes)), ("cat 0.50", "cat")), set()):
        tags[tag.box[1] : tag.box[3], tag.box[0] : tag.box[2]] += 1
    assert (tags + objects).max() <= 1
    assert [x.instance for x in placed((400, 400), boxes, {0: ["cat"]}, {0})] == [0]


def test_a_long_label_shows_that_it_was_cut():
    def drawn(label):
        return draw(Image.new("RGB", (600, 60)), [0], boxes=torch.tensor([[0.0, 30, 9, 39]]), labels=[label])

    assert drawn("a" * 61) == drawn("a" * 59 + "…") != drawn("a" * 60)


@given(*[st.integers(1, 9)] * 2, *[st.integers(0, 2)] * 4, st.sampled_from([0, 0.5, 1]))
def test_masks_are_pasted_and_united_as_their_pixels_are(width, height, left, right, top, bottom, share):
    dense = torch.rand(2, height, width) < share
    masks = Masks.from_packed(torch.from_numpy(np.packbits(dense, 2)), (width, height))
    pasted = masks.pasted((left, top), size := (left + width + right, top + height + bottom))
    wanted = torch.nn.functional.pad(dense, (left, right, top, bottom))
    assert pasted == Masks.from_packed(torch.from_numpy(np.packbits(wanted, 2)), size)
    assert torch.equal(pasted.united([[0, 1], [1]]).dense(), torch.stack([wanted.any(0), wanted[1]]))
