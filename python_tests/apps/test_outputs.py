"""No command destroys a file that it did not write."""

import errno
import json
import os
import random
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import pytest
import transformers
from PIL import Image

import visionkern as vk
from python_tests.disks import files_capped_at, held_by_another
from python_tests.jobs.files import write_video
from visionkern.apps.cli import main
from visionkern.data import output


def content(folder="."):
    return {str(x): x.read_bytes() if x.is_file() else None for x in Path(folder).rglob("*")}


@pytest.fixture
def run(capsys, tmp_path, monkeypatch, photos, detr_peer):
    """Runs DETR in a folder with a small dataset, and gives the lines of stderr."""
    monkeypatch.chdir(tmp_path)
    os.mkdir("images")
    images = [{"id": i, "file_name": f"{i}.jpg", "width": 90, "height": 60} for i in range(2)]
    for image, photo in zip(images, photos, strict=False):
        photo.resize((90, 60)).save(f"images/{image['file_name']}")
    write_video("clip.mp4", 1)
    classes, box = (
        [{"id": 1, "name": vk.load(detr_peer[0]).classes[0]}],
        {"id": 1, "image_id": 0, "category_id": 1},
    )
    notes = [box | {"bbox": [1, 1, 9, 9]}]
    Path("val.json").write_text(json.dumps({"images": images, "annotations": notes, "categories": classes}))

    def run(command, status=0):
        capsys.readouterr()
        found = main(
            [*command.split(), "--model", str(detr_peer[0]), "--image-size", "64", "--threshold", "0"]
        )
        said = capsys.readouterr().err.splitlines()
        assert found == status, said
        return said

    return run


def test_run_numbers_its_pictures(run):
    Path("images/0.png").write_text("the master")
    for _ in range(2):
        run("run images/0.jpg --out images")
    assert Path("images/0.png").read_text() == "the master"
    assert Path("images/0-2.png").read_bytes() == Path("images/0-3.png").read_bytes()
    run("run images/0.jpg --out images --overwrite")
    assert Image.open("images/0.png").size == (90, 60)


def test_run_writes_the_picture_that_is_named(run):
    run("run images/0.jpg images/1.jpg --out new/result.JPG")
    assert {x.name: Image.open(x).format for x in Path("new").iterdir()} == {
        "result.JPG": "JPEG",
        "result-2.JPG": "JPEG",
    }
    before = content()
    run("run images/0.jpg --out images/0.jpg --overwrite")
    assert content().items() > before.items()


@pytest.mark.parametrize(
    ("command", "name"),
    [
        ("eval val.json --save saved", "saved"),
        ("label images --out x.jsonl", "x.jsonl"),
        ("label images --out x.json", "x.json.errors.jsonl"),
        ("label clip.mp4 --out x.json", "x.json.images/clip.000000.jpg"),
        ("label images --out x", "x/labels/0.txt"),
    ],
)
def test_only_overwrite_replaces(run, command, name):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text("mine")
    before = content()
    (line,) = run(command, status=1)
    assert "--overwrite" in line and content() == before
    run(f"{command} --overwrite")
    assert b"mine" not in content().values()


def test_overwrite_spares_inputs_and_what_else_a_folder_holds(run):
    before = content()
    for command in "label images --out .", "label images/0.jpg --out images/0.jpg --format coco":
        assert "would replace the input" in run(f"{command} --overwrite", status=1)[0]
    for name in "val.json", "images/1.jpg":
        assert "would replace the input" in run(f"eval . --split val --save {name} --overwrite", status=1)[0]
    os.mkfifo("pipe.json")
    assert "is no file" in run("label images --out pipe.json --overwrite", status=1)[0]
    os.remove("pipe.json")
    assert "is a folder" in run("label clip.mp4 --out images --format coco --overwrite", status=1)[0]
    assert content() == before
    os.makedirs("theirs/images")
    Path("theirs/images/photo.jpg").write_text("mine")
    run("label images --out theirs --overwrite")
    run("label clip.mp4 --out theirs --overwrite")
    assert sorted(os.listdir("theirs/images")) == ["clip.000000.jpg", "photo.jpg"]
    assert os.listdir("theirs/labels") == ["clip.000000.txt"]


def test_previews_replace_nothing(run):
    os.mkdir("seen")
    Path("seen/0.preview.jpg").write_text("mine")
    run("label images --out x.jsonl --previews seen")
    assert Path("seen/0.preview.jpg").read_text() == "mine" and Image.open("seen/0-2.preview.jpg").size == (
        90,
        60,
    )


@pytest.mark.parametrize(
    "command",
    [
        "run images/0.jpg images/1.jpg --out images",
        "eval val.json --save to/x",
        "label clip.mp4 --out to/x.json",
        "label images --out x",
    ],
)
def test_a_full_disk_gives_one_line_and_leaves_nothing(run, command):
    before = content()
    with files_capped_at(300):
        said = run(command, status=1)
    assert [line for line in said if "error" in line] == said[-1:] and content() == before
    assert said[-1].endswith("cannot be written: File too large")


@pytest.mark.parametrize("command", ["eval val.json --save x.json", "label images --out x.json"])
def test_an_output_has_one_writer(run, command):
    with held_by_another(Path.cwd(), "x.json"):
        assert "another job" in run(command, status=1)[0]


def test_predictions_are_kept_when_eval_cannot_end_well(run):
    for flags in "", "--overwrite":
        with mock.patch("visionkern.apps.evaluate.as_line", side_effect=[f"[{flags}]", KeyboardInterrupt]):
            run(f"eval val.json --save saved.jsonl {flags}", status=130)
    assert [Path(f"saved{x}.jsonl").read_text() for x in ("", "-2")] == ["[]\n", "[--overwrite]\n"]


@pytest.mark.parametrize("kind", ["detr", "cpt"])
def test_save_replaces_only_our_checkpoints(detr_peer, florence_peer, tmp_path, kind):
    model = vk.load(detr_peer[0]) if kind == "detr" else vk.cpt.CPT(vk.cpt.Florence2Scorer(florence_peer[0]))
    with ThreadPoolExecutor(2) as ranks:
        list(ranks.map(model.save, [tmp_path / "ours"] * 2))
    for number, path in enumerate(filter(Path.is_file, (tmp_path / "ours").rglob("*"))):
        (theirs := (folder := tmp_path / str(number)) / path.relative_to(tmp_path / "ours")).parent.mkdir(
            parents=True
        )
        theirs.write_text("{}")
        before = content(folder)
        with pytest.raises(FileExistsError, match="overwrite=True"):
            model.save(folder)
        assert content(folder) == before
    model.save(folder, overwrite=True)
    assert theirs.read_bytes() == path.read_bytes()


def test_a_checkpoint_owns_only_its_own_files(detr_peer, florence, tmp_path):
    (detr := vk.load(detr_peer[0])).save(tmp_path)
    alone = content(tmp_path)
    florence.save(tmp_path)
    detr.save(tmp_path)
    assert content(tmp_path) == alone
    (tmp_path / "tokenizer.json").write_text("mine")
    with pytest.raises(FileExistsError, match="tokenizer"):
        florence.save(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    del config["visionkern_files"]  # as 0.1.0 wrote it
    (tmp_path / "config.json").write_text(json.dumps(config))
    detr.save(tmp_path)
    assert content(tmp_path) == alone | {str(tmp_path / "tokenizer.json"): b"mine"}


def test_saving_in_place_loses_neither_bits_nor_later_changes(detr_peer, tmp_path):
    folder = shutil.copytree(detr_peer[0], tmp_path / "theirs")
    with pytest.raises(FileExistsError):
        vk.load(folder, dtype="bfloat16").save(folder)
    model = vk.load(folder)
    (folder / "preprocessor_config.json").write_text("mine")
    with pytest.raises(FileExistsError, match="preprocessor_config"):
        model.save(folder)


def test_what_transformers_saved_from_our_checkpoint_is_not_ours(detr_peer, tmp_path):
    (model := vk.load(detr_peer[0])).save(tmp_path)
    transformers.AutoConfig.from_pretrained(tmp_path).save_pretrained(tmp_path)
    with pytest.raises(FileExistsError):
        model.save(tmp_path)


@pytest.mark.parametrize("links", [True, False])
@pytest.mark.parametrize("seed", range(10))
def test_what_appears_at_the_last_moment_is_not_replaced(tmp_path, monkeypatch, seed, links):
    def make(path, text):
        if chance.random() < 0.5:
            path.mkdir()
            path /= "inside"
        path.write_text(text)
        return path

    def move(new, target, overwrite):
        if target == victim:
            mine.append(make(target, "mine"))
        real(new, target, overwrite)

    chance, real, mine = random.Random(seed), output._move, []
    victim = tmp_path / chance.choice("abc")
    monkeypatch.setattr(output, "_move", move)
    if not links:
        monkeypatch.setattr(os, "link", mock.Mock(side_effect=OSError(errno.EPERM, "no hard links")))
    with pytest.raises(FileExistsError), output.staging(tmp_path, "c") as scratch:
        for name in "abc":
            make(scratch / name, "new")
        output.publish({tmp_path / name: scratch / name for name in "abc"})
    assert mine[0].read_text() == "mine" and not list(tmp_path.glob(".*"))
