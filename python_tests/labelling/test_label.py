"""`visionkern label --captions`."""

import json
from pathlib import Path
from unittest import mock

import pytest
import torch
from accelerate.state import AcceleratorState
from pycocotools.coco import COCO

from python_tests.jobs.journals import as_first_format, labelled, stopped_after
from visionkern.apps.cli import main
from visionkern.data.annotations import read_dataset
from visionkern.data.dataset import Sample
from visionkern.labelling.captions import as_coco
from visionkern.models.florence2.parse import Answer, Instance

CAPTIONS = "A person beside a flag", "a cat", "A cup and a spoon on a table.", "so very"
KEEP_ALL = "--threshold", 0, "--image-threshold", 0


@pytest.fixture
def captions(photos, tmp_path):
    (tmp_path / "images").mkdir()
    for index, photo in enumerate(photos):
        photo.save(tmp_path / "images" / f"{index}.jpg")
    rows = (f"{index % 3}.jpg,{caption}\n" for index, caption in enumerate(CAPTIONS))
    (tmp_path / "captions.csv").write_text("file_name,caption\n" + "".join(rows))
    return tmp_path / "captions.csv"


@pytest.fixture
def label(captions, tmp_path, capsys):
    """Gives the counts, or what it said if it is to fail."""

    def run(*options, out="out.json", status=0):
        usual = "label", "--captions", captions, "--out", tmp_path / out, "--device", "cpu", "--clip", "none"
        found, said = main([*map(str, (*usual, *options))]), capsys.readouterr()
        assert found == status, said.err
        return said.err if status else json.loads(said.out)

    return run


@pytest.fixture
def yolo(yolo_files, clip_folder):
    return "--model", yolo_files[2], "--text-encoder", clip_folder, "--image-size", 64, *KEEP_ALL


def test_label_then_train_then_label_again(label, yolo, clip_folder, tmp_path, capsys):
    counts = label(*yolo, "--clip", clip_folder)
    assert counts["captions"] == 4 and counts["boxes"] == len(COCO(tmp_path / "out.json").anns) > 3
    for sample in (dataset := read_dataset(tmp_path / "out.json")).samples:
        assert sample.model_labelled and sample.path.is_file()
        for each in sample.instances:
            assert [sample.caption[slice(*x)] for x in each.spans] == [dataset.categories[each.class_id].name]
    training = "train", tmp_path / "out.json", "--out", tmp_path / "next", *yolo[:6], "--device", "cpu"
    assert main([*map(str, (*training, "--steps", 1, "--batch-size", 2))]) == 0
    AcceleratorState._reset_state(True)
    capsys.readouterr()
    assert label("--model", tmp_path / "next", *KEEP_ALL, out="again.json")["labelled"] == 3


def test_what_only_one_model_finds_is_listed_for_review(label, yolo, falcon_peers, tmp_path):
    alone = label(*yolo)["boxes"]
    three = label(
        *yolo, *yolo[:2], "--model", falcon_peers["perception-300m"][0], "--agree", 2, out="three.json"
    )
    assert three["boxes"] == alone and three["review"] > 0
    doubted = json.loads((tmp_path / "three.review.json").read_text())["annotations"]
    assert {tuple(each["models"]) for each in doubted} == {(falcon_peers["perception-300m"][0].name,)}
    assert str(tmp_path.parent) not in (tmp_path / "three.json").read_text()


def test_a_phrase_with_a_disputed_box_is_marked_as_incomplete():
    cat, dog = ({"phrase": x, "box": [0, 0, 5, 5], "score": 1, "models": [0]} for x in ("cat", "dog"))
    record = {"size": [9, 9], "phrases": {"cat": [], "dog": []}, "accepted": [cat, dog], "review": [dog]}
    made = as_coco([Sample(1, Path("a.jpg"), (0, 0), (), "")], [record], "accepted", Path(), ["m"])
    doubted = as_coco([Sample(1, Path("a.jpg"), (0, 0), (), "")], [record], "review", Path(), ["m"])
    assert doubted["categories"] == made["categories"][1:]
    assert made["images"][0]["not_exhaustive_category_ids"] == [2] and made["categories"][1]["name"] == "dog"


def test_florence2s_scores_of_coordinates_drop_no_box(label, florence_peer, tmp_path):
    model = "--model", florence_peer[0], "--image-size", 64
    unsure = Instance("", 0.01, torch.tensor([[1.0, 1], [9, 9]]))
    with mock.patch.object(Answer, "instances", return_value=[unsure]):
        counts = label(*model, "--max-new-tokens", 2)
    assert (counts["boxes"], counts["truncated"]) == (6, 3)
    assert all(x["truncated"] for x in json.loads((tmp_path / "out.json").read_text())["images"])


def test_no_file_is_written_when_nothing_passes(label, yolo, tmp_path):
    assert "no box" in label(*yolo, "--threshold", 1, status=1) and not list(tmp_path.glob("out.*"))


@pytest.mark.hub
def test_detr_labels_the_phrases_that_end_in_one_of_its_classes(label, tmp_path):
    label("--model", "detr-resnet-50", "--threshold", 0.9, "--image-size", 480)
    names = {each.name for each in read_dataset(tmp_path / "out.json").categories}
    assert names == {"person", "cat", "cup", "spoon"}


def test_an_interrupted_job_resumes_only_as_it_began(label, yolo, tmp_path):
    with stopped_after(2):
        label(*yolo, status=130)
    assert "whose threshold is 0" in label(*yolo, "--threshold", 0.5, status=1)
    assert label(*yolo) == label(*yolo, out="whole.json")
    assert (tmp_path / "out.json").read_text() == (tmp_path / "whole.json").read_text()
    assert {x.name for x in tmp_path.iterdir()} == {"images", "captions.csv", "out.json", "whole.json"}
    assert "may hold your work" in label(*yolo, status=1)


def test_a_resume_follows_the_captions_and_the_images(label, yolo, captions, photos, tmp_path):
    with stopped_after(3):
        label(*yolo, status=130)
    captions.write_text(
        captions.read_text().replace("caption\n", "caption\n2.jpg,a dog\n").replace("cup", "mug")
    )
    photos[0].save(tmp_path / "images/1.jpg")
    with labelled() as again:
        label(*yolo)
    assert [Path(name).name for name in again] == ["2.jpg", "1.jpg", "2.jpg", "0.jpg"]
    assert not list(tmp_path.glob("*progress*"))
    label(*yolo, out="whole.json")
    assert (tmp_path / "out.json").read_text() == (tmp_path / "whole.json").read_text()


def test_a_journal_of_format_1_resumes(label, yolo, captions, tmp_path):
    with stopped_after(2):
        label(*yolo, status=130)
    as_first_format(tmp_path / "out.json", captions=[(f"{i % 3}.jpg", x) for i, x in enumerate(CAPTIONS)])
    captions.write_text(captions.read_text() + "2.jpg,a dog\n")
    with labelled() as again:
        label(*yolo)
    label(*yolo, out="whole.json")
    assert len(again) == 3 and (tmp_path / "out.json").read_text() == (tmp_path / "whole.json").read_text()
    assert not list(tmp_path.glob("*progress*"))


def test_a_job_without_captions_leaves_the_work_of_one_with_them(label, yolo, tmp_path, capsys):
    with stopped_after(2):
        label(*yolo, status=130)
    other = "label", tmp_path / "images", "--out", tmp_path / "out.json", *yolo[:2]
    assert main([*map(str, other)]) == 1 and "file of captions" in capsys.readouterr().err


def test_a_bad_image_is_named_and_the_rest_are_labelled(label, yolo, tmp_path):
    (tmp_path / "images/1.jpg").write_text("no image")
    assert "1.jpg" in label(*yolo, status=1)
    assert [each.path.name for each in read_dataset(tmp_path / "out.json").samples] == ["0.jpg", "2.jpg"]


@pytest.mark.parametrize(
    ("options", "said"),
    [(("--agree", 2), "--agree"), (("--relabel",), "needs a --clip"), (("--threshold", 2), "--threshold")],
)
def test_bad_options_are_named(label, yolo, options, said):
    assert said in label(*yolo, *options, status=1)


def test_an_option_of_the_other_mode_is_refused(label, yolo):
    assert "--quantize does not go with --captions" in label(*yolo, "--quantize", "int8", status=1)


def test_a_model_that_cannot_do_its_part_is_named(label, yolo, falcon_peers):
    assert "detects nothing" in label("--model", falcon_peers["ocr"][0], status=1)
    assert "not 'clip'" in label(*yolo, "--clip", falcon_peers["ocr"][0], status=1)
