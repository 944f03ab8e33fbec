import cmath
import copy
import json
import math
import pickle
import unicodedata
from dataclasses import replace

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from PIL import ExifTags, Image

from visionkern.data.annotations import check_images, read_dataset
from visionkern.data.dataset import Category, Instance

SQUARE = [2, 2, 6, 2, 6, 6, 2, 6]
COCO = {
    "images": [
        {"id": 7, "file_name": "été/café.png", "width": 20, "height": 10, "split": "val"},
        {"id": 8, "file_name": "b.png", "width": 2, "height": 2, "split": "test"},
    ],
    "categories": [{"id": 3, "name": "crêpe"}, {"id": 90, "name": "RBC", "phrase": "red blood cell"}],
    "annotations": [
        {"id": 1, "image_id": 7, "category_id": 90, "bbox": [2, 2, 4, 4.5], "segmentation": [SQUARE]},
        {"id": 2, "image_id": 7, "category_id": 3, "bbox": [19, 1, 2, 0], "area": 0, "iscrowd": 0},
        {
            "id": 3,
            "image_id": 8,
            "category_id": 3,
            "iscrowd": 1,
            "segmentation": {"size": [2, 2], "counts": [2, 2]},
        },
    ],
}


def nfd(text):
    return unicodedata.normalize("NFD", text)


def as_strings(value):
    if isinstance(value, dict):
        return {key: as_strings(item) for key, item in value.items()}
    return [as_strings(item) for item in value] if isinstance(value, list) else str(value)


@pytest.fixture
def read(tmp_path):
    (tmp_path / "images/été").mkdir(parents=True)
    Image.new("RGB", (20, 10)).save(tmp_path / "images/été/café.png")
    Image.new("RGB", (2, 2)).save(tmp_path / "images/b.png")

    def read(content=COCO, encoding="utf-8", **options):
        text = content if isinstance(content, str) else json.dumps(content, ensure_ascii=False)
        (tmp_path / "val.json").write_bytes(text.encode(encoding))
        return read_dataset(tmp_path / "val.json", **options)

    return read


def changed(kind, index=0, content=COCO, **values):
    content = copy.deepcopy(content)
    content[kind][index].update(values)
    return content


def test_coco(read, tmp_path):
    dataset = read()
    first, second = dataset.samples
    assert dataset.categories == (Category(3, "crêpe", "crêpe"), Category(90, "RBC", "red blood cell"))
    assert (first.id, first.path, first.size) == (7, tmp_path / "images/été/café.png", (20, 10))
    assert first.instances == (
        Instance((2, 2, 6, 6.5), 1, segmentation=[SQUARE]),
        Instance((19, 1, 21, 1), 0, area=0),
    )
    assert (second.instances[0].box, second.instances[0].crowd) == ((1, 0, 2, 2), True)


@pytest.mark.parametrize(
    ("content", "encoding"),
    [
        (COCO, "utf-8-sig"),
        (COCO, "utf-16"),
        (as_strings(COCO), "utf-8"),
        (nfd(json.dumps(COCO, ensure_ascii=False, indent=1)).replace("\n", "\r\n"), "utf-8"),
        (changed("annotations", image_id=7.0, category_id=" 90 ", iscrowd=False), "utf-8"),
        *(
            (changed("images", file_name=name), "utf-8")
            for name in (
                r"été\café.png",
                r"C:\Users\zoë\été\café.png",
                "/old/été/café.png",
                r".\images\été\café.png",
                "%C3%A9t%C3%A9/caf%C3%A9.png",
                "/data/local-files/?d=%C3%A9t%C3%A9/caf%C3%A9.png",
                "https://bucket.example/été/café.png?Expires=1&Signature=a/b",
            )
        ),
    ],
)
def test_files_as_people_save_them_read_like_clean_ones(read, content, encoding):
    assert read(content, encoding) == read()


@pytest.mark.parametrize("folder", [None, "images"])
@pytest.mark.parametrize(
    "name", [r"..\..\media\upload\4\b.png", "images/1/b.png", r"images\b.png", "data/upload/4/b.png"]
)
def test_label_studios_paths(read, tmp_path, name, folder):
    content = changed("images", 1, file_name=name, width=None, height=None)
    assert read(content, images=folder and tmp_path / folder).samples[1] == read().samples[1]


@pytest.mark.parametrize("name", ["a%20b.png", r"a\b.png", " b.png", "c:b.png", "what?a=b.png"])
def test_a_files_own_odd_name_is_kept(read, tmp_path, name):
    Image.new("RGB", (2, 2)).save(tmp_path / "images" / name)
    assert read(changed("images", 1, file_name=name)).samples[1].path.name == name


def test_an_absolute_path_names_that_file_unless_a_folder_is_given(read, tmp_path):
    (other := tmp_path / "cam_b/b.png").parent.mkdir()
    Image.new("RGB", (2, 2), "red").save(other)
    content = changed("images", 1, file_name=str(other))
    assert read(content).samples[1].path == read(content, images=tmp_path).samples[1].path == other
    with pytest.warns(UserWarning, match="full paths exist too"):
        assert read(content, images=tmp_path / "images").samples[1].path == tmp_path / "images/b.png"


def test_two_images_never_become_one_file(read, tmp_path):
    Image.new("RGB", (20, 10)).save(tmp_path / "b.png")
    with pytest.raises(ValueError, match=r"image 8: b.png and images/b.png are two images"):
        read(changed("images", file_name="images/b.png"))
    content = changed("images", 1, changed("images", file_name="/a/b.png"), file_name="/c/b.png")
    with pytest.raises(ValueError, match=r"image 8: /c/b.png and /a/b.png are two images"):
        read(content)


def test_fields_that_name_two_images_are_refused(read, tmp_path):
    with pytest.raises(ValueError, match=r"image 8: its file name is of .*b.png, but its path is of .*café"):
        read(changed("images", 1, path="/datasets/été/café.png"))
    Image.new("RGB", (2, 2)).save(tmp_path / "copy.png")
    for other in {"path": "copy.png"}, {"coco_url": "http://mscoco.org/images/8"}, {"coco_url": ""}:
        assert read(changed("images", 1, **other)) == read()
    assert read(changed("images", 1, file_name="gone/b.png", path="/datasets/b.png")) == read()


@given(degrees=st.floats(-360, 360))
@example(degrees=90)
@settings(max_examples=20)
def test_a_box_that_cvat_turned_is_the_box_around_its_corners(tmp_path_factory, degrees):
    turned = {"bbox": [8, 1, 2, 8], "segmentation": [], "attributes": {"rotation": degrees}}
    path = tmp_path_factory.getbasetemp() / "turned.json"
    path.write_text(json.dumps(changed("annotations", **turned)))
    points = [9 + 5j + complex(x, y) * cmath.rect(1, math.radians(degrees)) for x in (-1, 1) for y in (-4, 4)]
    xs, ys = [point.real for point in points], [point.imag for point in points]
    box = read_dataset(path).samples[0].instances[0].box
    assert box == pytest.approx((min(xs), min(ys), max(xs), max(ys)))


@pytest.mark.parametrize("values", [{"rotation": 45}, {"rotation": "left"}])
def test_a_shape_that_has_its_outline_is_not_turned(read, values):
    assert read(changed("annotations", attributes=values)) == read()


@pytest.mark.parametrize(
    ("attributes", "crowd"),
    [({"occluded": False}, False), ({"occluded": False, "is_crowd": True}, True), ({}, True), (None, True)],
)
def test_cvats_masks_are_objects_and_cocos_crowds_are_crowds(read, attributes, crowd):
    assert read(changed("annotations", 2, attributes=attributes)).samples[1].instances[0].crowd == crowd


@pytest.mark.parametrize("name", ["food", "crêpe"])
def test_roboflows_parent_is_no_class_while_it_has_no_box(read, name):
    children = [each | {"supercategory": name} for each in COCO["categories"]]
    content = COCO | {"categories": [{"id": 0, "name": name, "supercategory": "none"}, *children]}
    assert read(content) == replace(read(), parent_id=0)
    assert len(read(changed("annotations", 0, content, category_id="0")).categories) == 3
    assert len(read(changed("categories", 0, content, supercategory=name)).categories) == 3


def test_an_image_is_found_in_the_form_that_the_disk_has(read, tmp_path):
    (tmp_path / "images/été").rename(tmp_path / nfd("images/été"))
    assert read().samples[0].path.is_file()


def test_a_relative_path_is_not_taken_for_another_folders_file(read, tmp_path):
    assert (
        read(changed("images", 1, file_name="other/b.png")).samples[1].path == tmp_path / "images/other/b.png"
    )


@pytest.mark.parametrize(
    ("kind", "values", "message"),
    [
        ("annotations", {"id": None}, "the annotation at index 0: has no 'id'"),
        ("annotations", {"id": "2"}, "annotation 2: an earlier annotation has this id"),
        ("annotations", {"image_id": 9}, "annotation 1: its image_id 9 is not"),
        ("annotations", {"category_id": 4}, r"category_id 4 is not among the categories \(3, 90\)"),
        ("annotations", {"category_id": None}, "has no 'category_id'"),
        ("annotations", {"bbox": [1, 1, -2, 2]}, "negative size"),
        ("annotations", {"bbox": [1, 1, float("nan"), 2]}, "finite number"),
        ("annotations", {"bbox": [1, 1, "2,5", 2]}, "such as 12.5, not '2,5'"),
        ("annotations", {"bbox": [1, 1, 2]}, r"\[x, y, width, height\]"),
        ("annotations", {"bbox": [21, 1, 2, 2]}, "outside the 20 x 10 image"),
        ("annotations", {"iscrowd": "maybe"}, "0 or 1"),
        ("annotations", {"area": -1}, "square pixels"),
        ("annotations", {"tokens_positive": [[0, 1]]}, "no 'caption'"),
        ("annotations", {"segmentation": SQUARE}, "segmentation must be"),
        ("annotations", {"segmentation": [SQUARE[1:]]}, "an x and a y"),
        ("annotations", {"segmentation": [[*SQUARE, 1e9, 0]]}, "far outside"),
        ("annotations", {"segmentation": {"size": [20, 10], "counts": [200]}}, r"is \[10, 20\]"),
        ("annotations", {"segmentation": {"size": [10, 20], "counts": "5é"}}, "damaged"),
        ("images", {"width": 0}, "image 7: its size is 0 x 10"),
        ("images", {"file_name": None}, "has no 'file_name'"),
        ("images", {"caption": " "}, "caption is empty"),
        ("categories", {"name": ""}, "category 3: name is empty"),
    ],
)
def test_a_fault_is_named_once(read, kind, values, message):
    with pytest.raises(ValueError, match=f"val.json: .*{message}") as error:
        read(changed(kind, **values))
    assert len(error.value.problems) == 1


def test_every_fault_is_in_one_error(read):
    bad = [{"id": i, "image_id": 1} for i in range(103)]
    with pytest.raises(ValueError, match=r"(?s)has 103 problems.*annotation 99: .*and 3 more") as error:
        read(COCO | {"annotations": bad})
    assert pickle.loads(pickle.dumps(error.value)).problems[-1].startswith("annotation 102: ")


@pytest.mark.parametrize(
    ("content", "encoding", "message"),
    [
        ("{", "utf-8", "not JSON.*line 1"),
        ("[]", "utf-8", "an object with 'images'"),
        (COCO, "cp1252", "save it as UTF-8"),
        ({"images": [], "annotations": []}, "utf-8", "lists no images"),
    ],
)
def test_a_file_of_another_kind_is_named(read, content, encoding, message):
    with pytest.raises(ValueError, match=message):
        read(content, encoding)


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=4),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.sampled_from(["size", "counts"]), inner),
    max_leaves=6,
)


@settings(max_examples=30)
@given(value=JSON)
def test_any_value_in_any_field_reads_or_is_named(tmp_path_factory, value):
    path = tmp_path_factory.getbasetemp() / "any_value.json"
    extra = {
        "images": ["caption", "tokens_positive_eval", "neg_category_ids", "path"],
        "annotations": ["area", "text", "attributes"],
        "categories": ["supercategory"],
    }
    for kind in COCO:
        for key in [*COCO[kind][0], *extra.get(kind, [])]:
            path.write_text(json.dumps(changed(kind, **{key: value})))
            try:
                assert len(read_dataset(path).samples) == 2
            except ValueError as error:
                assert error.problems


def test_splits_and_folders(read, tmp_path):
    assert [sample.id for sample in read(split="test").samples] == [8]
    assert read_dataset(tmp_path) == read_dataset(tmp_path, split="val") == read()
    assert read(images=tmp_path / "images/été").samples[1].path == tmp_path / "images/été/b.png"
    with pytest.raises(ValueError, match="they have test, val"):
        read(split="train")
    with pytest.raises(ValueError, match="is not a folder"):
        read(images=tmp_path / "photos")
    (tmp_path / "test.json").touch()
    with pytest.raises(ValueError, match=r"no train.json, but test.json, val.json"):
        read_dataset(tmp_path, split="train")


def test_lvis(read, tmp_path):
    url = "http://images.cocodataset.org/val2017/b.png"
    content = changed("images", 1, file_name=None, coco_url=url, neg_category_ids=[90])
    content = changed("images", 1, content, not_exhaustive_category_ids=[3])
    dataset = read(changed("categories", 0, content, name="aerosol_can", frequency="c"))
    sample = dataset.samples[1]
    assert (sample.path, sample.absent, sample.incomplete) == (tmp_path / "images/b.png", {1}, {0})
    assert dataset.categories[0] == Category(3, "aerosol_can", "aerosol can", "c")


def test_mdetr(read):
    image = COCO["images"][0] | {
        "caption": "a cat",
        "dataset_name": "flickr",
        "tokens_positive_eval": [[[0, 5]]],
    }
    content = {"images": [image], "annotations": [COCO["annotations"][1] | {"tokens_positive": [[2, 5]]}]}
    (sample,) = read(content).samples
    assert (sample.caption, sample.subset, sample.phrases) == ("a cat", "flickr", (((0, 5),),))
    assert (sample.instances[0].spans, sample.instances[0].class_id) == (((2, 5),), None)
    with pytest.raises(ValueError, match=r"\[2, 6\] is not inside the caption 'a cat'"):
        read(changed("annotations", 0, content, tokens_positive=[[2, 6]]))


def test_saco_takes_its_boxes_from_its_masks(read):
    image = COCO["images"][1] | {"text_input": "a cat", "is_instance_exhaustive": 0}
    annotation = COCO["annotations"][2] | {"bbox": [0.5, 0, 0.5, 1], "area": 0.5}
    (sample,) = read({"images": [image], "annotations": [annotation]}).samples
    assert (sample.caption, sample.exhaustive) == ("a cat", False)
    assert (sample.instances[0].box, sample.instances[0].area) == ((1, 0, 2, 2), None)


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tiff"])
def test_images_are_checked_upright(read, tmp_path, suffix):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.new("RGB", (10, 20)).save(tmp_path / f"turned.{suffix}", exif=exif)
    dataset = read(changed("images", file_name=f"turned.{suffix}"))
    check_images(dataset)
    with pytest.raises(ValueError, match=r"is 20 x 10 when upright.*EXIF"):
        check_images(replace(dataset, samples=(replace(dataset.samples[0], size=(10, 20)),)))


@pytest.mark.parametrize(
    ("suffix", "options"), [("jpg", {}), ("jpg", {"progressive": True}), ("png", {}), ("bmp", {})]
)
def test_an_image_that_is_cut_off_is_named(read, tmp_path, photos, suffix, options):
    photos[0].resize((200, 200)).save(path := tmp_path / f"cut.{suffix}", **options)
    dataset = read(changed("images", file_name=path.name, width=200, height=200))
    check_images(dataset)
    path.write_bytes(path.read_bytes()[:-500])
    with pytest.raises(ValueError, match=r"image 7: .*cut\..*(truncated|cut off)"):
        check_images(dataset)


def test_missing_and_unreadable_images_are_all_named(read, tmp_path):
    (tmp_path / "images/b.png").write_text("<html>")
    with pytest.raises(ValueError, match=r"(?s)image 7: .*gone.png is missing.*image 8: .*not an image"):
        check_images(read(changed("images", file_name="gone.png")))
