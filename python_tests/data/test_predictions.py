import json
from dataclasses import replace
from pathlib import Path

import pytest

from python_tests.metrics.scenes import dataset, result, sample, truth
from visionkern.data.predictions import as_line, read_predictions

DATA = dataset(sample(truth(0, 10)), sample())
CAT, DOG = (replace(result((0, 10, 0.5, label)), spans=None) for label in ("cat", "dog"))
ROW = {"image_id": 0, "category_id": 9, "bbox": [1, 2, 3, 4], "score": 0.5}


def line(found=CAT, source="0.png", **changes):
    return json.dumps(found.to_dict() | {"source": source} | changes) + "\n"


@pytest.fixture
def read(tmp_path):
    def read(content, data=DATA, encoding="utf-8"):
        text = content if isinstance(content, str) else json.dumps(content)
        (tmp_path / "found").write_bytes(text.encode(encoding))
        return read_predictions(tmp_path / "found", data)

    return read


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_lines_are_matched_by_source_in_any_order(read, encoding):
    text = line(DOG, r"D:\photos\1.png", scores=["0.5"]).replace("\n", "\r") + line(source="elsewhere/0.png")
    assert read(text, encoding=encoding) == [CAT, DOG]


def test_folders_tell_apart_images_of_one_name(read):
    data = replace(DATA, samples=tuple(replace(s, path=Path(f"set/{s.id}/x.png")) for s in DATA.samples))
    assert read(line(DOG, "1/x.png") + line(source="/old/0/x.png"), data) == [CAT, DOG]
    with pytest.raises(ValueError, match=r"line 1: its source could be"):
        read(line(source="x.png"), data)


def test_saved_lines_keep_to_their_captions(read):
    first = replace(DATA.samples[0], caption="a cat")
    data = replace(DATA, samples=(first, replace(first, id="b", caption="a dog")))
    found = [result((0, 10, 0.5, (2, 5))), result()]
    text = "\n".join(as_line(*pair) for pair in reversed(list(zip(data.samples, found, strict=True))))
    assert read(text, data) == found
    with pytest.raises(ValueError, match="line 2: it answers the caption 'a cat'"):
        read(text)


def test_other_images_are_left_out_with_a_warning(read):
    with pytest.warns(UserWarning, match="1 predictions are of images that are not scored"):
        assert read(line() + line(source="7.png") + line(DOG, "1.png")) == [CAT, DOG]


def test_coco_results(read):
    first, second = read([ROW | {"image_id": "0", "score": "0.25"}])
    assert (first.boxes.tolist(), first.scores.tolist(), first.labels) == ([[1, 2, 4, 6]], [0.25], ["dog"])
    assert second.boxes.shape == (0, 4)
    (found, _) = read([{"image_id": 0, "category_id": 5, "segmentation": CAT.masks.rle()[0]}])
    assert (found.boxes.tolist(), found.masks, found.scores) == ([[0, 0, 10, 10]], CAT.masks, None)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        ([CAT.to_dict()], "in a list; give one on each line"),
        ('{\n"images": []\n}', "line 1: not JSON.*one result on each line"),
        (line(), "image 1: no line is of 1.png"),
        (line() * 2, "line 2: image 0 has a prediction already"),
        (line()[:50], "line 1: not JSON"),
        (line(schema_version=2), "schema_version 1, not 2"),
        (line(size=[5, 5]), r"annotated as \[100, 10\]"),
        (line(boxes=[[1, 2, 3]]), "boxes are not as to_dict writes them"),
        (line(scores=[None]), "a score must be a finite number"),
        (line(masks=[{"size": [10, 100], "counts": "9"}]), "damaged"),
        ([ROW | {"image_id": 7}], "no image_id is among those"),
        ([ROW, ROW | {"category_id": 0}], "index 1: its category_id 0 is not among"),
        ([ROW, ROW | {"score": None}], "1 of its 2 results have a score"),
    ],
)
def test_a_fault_is_named(read, content, message):
    with pytest.raises(ValueError, match=message):
        read(content)
