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


def coco(*names, **image):
    """A dog in the first image, under ids that are not the data set's."""
    image = {"width": 100, "height": 10} | image
    return {
        "images": [{"id": i, "file_name": name} | image for i, name in enumerate(names, 1)],
        "categories": [{"id": 5, "name": "dog"}],
        "annotations": [ROW | {"image_id": 1, "category_id": 5}],
    }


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


def test_a_namesake_from_another_folder_is_not_scored(read):
    data = dataset(sample())
    data = replace(data, samples=(replace(data.samples[0], path=Path("val/x.png")),))
    with pytest.warns(UserWarning, match="1 predictions are of images that are not scored"):
        assert read(line(DOG, "train/x.png") + line(source="val/x.png"), data) == [CAT]


def test_only_the_first_page_is_the_file_itself(read):
    with pytest.warns(UserWarning, match="1 predictions"):
        assert read(line(DOG, page=2) + line(page=1) + line(DOG, "1.png")) == [CAT, DOG]


def test_a_coco_file_goes_by_names_and_not_by_its_ids(read):
    first, second = read(coco("0.png", "photos/1.png", truncated=True))
    assert (first.boxes.tolist(), first.labels, first.truncated) == ([[1, 2, 4, 6]], ["dog"], True)
    assert second.boxes.shape == (0, 4)
    assert "1.png is not among" in read(coco("0.png"))[1].error


def test_a_coco_file_of_captions_answers_each_or_their_image(read):
    content = coco("0.png", "0.png", caption="a dog")
    content["images"][1]["caption"] = "my dog"
    row = content["annotations"][0] | {"tokens_positive": [[2, 5]]}
    content["annotations"] = [row, row | {"image_id": 2}, row | {"image_id": 2, "bbox": [5, 5, 1, 1]}]
    assert [len(each.boxes) for each in read(content)] == [2, 0]
    samples = (replace(DATA.samples[0], id=text, caption=text) for text in ("my dog", "a cat", "a dog"))
    found = read(content, replace(DATA, samples=tuple(samples)))
    assert [each.spans for each in found] == [[[(2, 5)]] * 2, [], [[(2, 5)]]]


def test_results_of_roboflows_parent_are_not_scored(read):
    assert read([ROW, ROW | {"category_id": 0}], replace(DATA, parent_id=0)) == read([ROW])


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
        ('{\n"images": []\n}', "no annotations; give one result on each line"),
        (line(image_id=1), "line 1: its image_id 1 is 1.png, but its source 0.png is image 0"),
        (line(source="7.png", image_id=0), "its source 7.png is another"),
        ([ROW | {"file_name": "1.png"}], "its image_id 0 is 0.png, but its file_name 1.png is image 1"),
        (coco("7.png"), "no image is among those of scenes, such as 0.png"),
        (coco("0.png", "0.png"), "image 2: 0.png has a prediction already"),
        (coco("0.png", height=9), r"its size is \[100, 9\] here"),
        (coco("0.png") | {"annotations": [ROW]}, "its image_id 0 is not the id of any"),
        (coco("0.png") | {"annotations": [ROW | {"image_id": 1}]}, "category_id 9 is not among"),
        (json.dumps(coco("0.png"), indent=0)[:-9], r"the file: not JSON.*line \d\d"),
        (line(), "image 1: no line is of 1.png"),
        ({"source": "0.png"}, "has no annotations"),
        (line() + "{}", "line 2: has no 'schema_version'"),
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
