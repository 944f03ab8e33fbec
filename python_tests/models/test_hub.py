"""Checkpoints on the hub: revisions, subfolders, what is downloaded, and what is recorded."""

import json
import logging
import shutil
from pathlib import Path

import pytest
from accelerate.state import AcceleratorState
from huggingface_hub import constants

import visionkern as vk
from python_tests.jobs.journals import as_first_format, labelled, stopped_after
from python_tests.peers import florence2, lora
from python_tests.train import shapes
from visionkern.apps.cli import main
from visionkern.models.families import short_names

from .test_load import edit_json, edit_weights


@pytest.fixture
def found(photos):
    def found(source, **options):
        model = source if isinstance(source, vk.Predictor) else vk.load(source, **options)
        return model.predict(photos[1], threshold=0, image_size=64)

    return found


@pytest.fixture
def other_detr(detr_peer, tmp_path):
    folder = shutil.copytree(detr_peer[0], tmp_path / "other")
    edit_weights(folder, lambda tensors: tensors["class_labels_classifier.weight"].neg_())
    return folder


@pytest.fixture
def command(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def command(line, status=0):
        capsys.readouterr()
        assert main([*line.split(), "--device", "cpu"]) == status, capsys.readouterr().err
        return capsys.readouterr()

    return command


def test_a_revision_is_a_branch_or_a_commit(hub, detr_peer, other_detr, found):
    first = hub.push("my/detr", detr_peer[0])
    second, third = hub.push("my/detr", other_detr), hub.push("my/detr", detr_peer[0], "refs/pr/6")
    assert found(other_detr) != found(detr_peer[0])
    for revision, commit, folder in (None, second, other_detr), (first, first, detr_peer[0]):
        model = vk.load("my/detr", revision=revision)
        assert model.commits == {"my/detr": commit} and found(model) == found(folder)
    assert vk.load("my/detr", revision="refs/pr/6").commits == {"my/detr": third}
    assert vk.load(other_detr).commits == {}


def test_only_what_is_read_is_downloaded_and_nothing_is_said(hub, detr_peer, found, tmp_path, caplog):
    root = tmp_path / "repository"
    inside = shutil.copytree(detr_peer[0], root / "runs/best [1]")
    for folder in root, inside:
        for name in "instances_val.json", "modeling.py", "optimizer.pt", "pytorch_model.bin":
            (folder / name).write_text("large")
    (root / "config.json").write_text("{}")
    hub.push("my/detr", root)
    logging.getLogger("huggingface_hub").addHandler(caplog.handler)
    try:
        for source in "my/detr", root:
            assert found(source, subfolder="runs/best [1]/") == found(detr_peer[0])
        names = "config.json", "model.safetensors", "preprocessor_config.json"
        assert sorted(hub.sent) == [("my/detr", f"runs/best [1]/{name}") for name in names]
        with pytest.raises(vk.CheckpointError, match=r"no config\.json in nowhere"):
            vk.load("my/detr", subfolder="nowhere")
    finally:
        logging.getLogger("huggingface_hub").removeHandler(caplog.handler)
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]
    with pytest.raises(vk.CheckpointError, match="give that as subfolder"):
        vk.load("my/detr")


def test_what_was_loaded_once_loads_offline(hub, florence_peer, detr_peer, found, tmp_path, monkeypatch):
    florence_peer[1].save_pretrained(sharded := tmp_path / "sharded", max_shard_size="2MB")
    florence_peer[2].save_pretrained(sharded)
    hub.push("microsoft/Florence-2-base", sharded)
    hub.push("my/detr", detr_peer[0])
    (tmp_path / "microsoft").mkdir()
    monkeypatch.chdir(tmp_path)  # a folder of the publisher's name is no reason to stay local
    wanted, commits = found("my/detr"), vk.load().commits
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert found("my/detr") == wanted and vk.load("Florence-2-base").commits == commits
    with pytest.raises(vk.CheckpointError, match=r"^my/other: .*check the name and the network"):
        vk.load("my/other")


def test_a_short_name_stays_at_its_commit(hub, falcon_peers, detr_peer):
    for name in "falcon-ocr", "falcon-ocr-v1":
        repository, commit, _ = short_names()[name]
        hub.push(repository, falcon_peers["ocr"][0], commit=commit)
        hub.push(repository, detr_peer[0])
        assert vk.load(name).commits == {repository: commit} and vk.load(name).family == "Falcon OCR"
        assert vk.load(name, revision="main").family == "DETR"


def test_a_yolo_world_is_one_download(hub, yolo_files, tmp_path):
    with pytest.raises(vk.CheckpointError, match=r"https://github\.com/\S+/yolov8s-worldv2\.pt"):
        vk.load("yolo-world-s")
    (folder := tmp_path / "released").mkdir()
    for version, name in (1, "yolo-world-v1-s"), (2, "yolo-world-s"):
        shutil.copy(yolo_files[version], folder / short_names()[name].file)
    commit = hub.push(repository := short_names()["yolo-world-s"].repository, folder)
    model = vk.load("YOLO-World-v1-S")
    assert (model.module.config.version, model.commits, len(hub.sent)) == (1, {repository: commit}, 1)


def test_a_saved_cpt_loads_with_its_folders(hub, florence, detr_peer, photos, tmp_path):
    model = vk.cpt.CPT(vk.cpt.Florence2Scorer(florence), vk.load(detr_peer[0]))
    model.save(tmp_path / "cpt")
    hub.push("my/cpt", tmp_path / "cpt")
    loaded, options = vk.load("my/cpt"), {"regions": [[0, 0, 99, 99], [99, 99, 200, 200]]}
    assert loaded.predict(photos[1], "a cat", **options) == model.predict(photos[1], "a cat", **options)
    assert loaded.detector.family == "DETR"


def test_an_adapter_finds_its_base_at_the_revision_that_it_names(hub, florence_peer, detr_peer, tmp_path):
    lora.make(florence2.read(florence_peer[0]), adapter := tmp_path / "adapter", **lora.AS_RELEASED)
    named = {"base_model_name_or_path": "my/base", "revision": "refs/pr/6"}
    edit_json(adapter / "adapter_config.json", lambda config: config.update(named))
    commits = {"my/base": hub.push("my/base", florence_peer[0], "refs/pr/6")}
    hub.push("my/base", detr_peer[0])
    commits["my/adapter"] = hub.push("my/adapter", adapter)
    model, local = vk.load("my/adapter"), vk.load(adapter, base=florence_peer[0])
    assert model.commits == commits
    assert all(map(lambda a, b: a.equal(b), model.module.parameters(), local.module.parameters()))


def test_a_refusal_gets_the_advice_that_fits(hub, detr_peer):
    hub.push("my/detr", detr_peer[0])
    hub.push("my/gated", detr_peer[0])
    hub.gated.add("my/gated")
    for source, options, advice in (
        ("my/gated", {}, "gated; accept its terms at https://huggingface.co/my/gated, and log in"),
        ("my/absent", {}, "not on the hub; check the name or, if it is private, log in"),
        ("my/detr", {"revision": "v9"}, "no branch, tag or commit 'v9'"),
        ("my/detr", {"subfolder": "../x"}, "subfolder must be a folder inside it"),
        ("my/detr", {"base": "my/gated"}, "base is for an adapter"),
        (str(detr_peer[0]), {"revision": "main"}, "revision is for a hub id"),
    ):
        with pytest.raises(vk.CheckpointError, match=advice) as caught:
            vk.load(source, **options)
        assert str(caught.value).startswith(source) and "\n" not in str(caught.value)


def test_a_job_records_its_commit_and_resumes_with_it(hub, detr_peer, other_detr, command, tmp_path):
    shapes.write_dataset(tmp_path / "data")
    job, commit = "label data/images --model my/detr --threshold 0 --out", hub.push("my/detr", detr_peer[0])
    with stopped_after(2):
        command(f"{job} resumed.json", status=130)
    hub.push("my/detr", other_detr)
    assert json.loads(command(f"{job} resumed.json").out)["commits"] == {"my/detr": commit}
    command(f"{job} whole.json --revision {commit}")
    command(f"{job} newest.json")
    resumed, whole, newest = (
        json.loads(Path(f"{x}.json").read_text()) for x in ("resumed", "whole", "newest")
    )
    assert resumed == whole and resumed["annotations"] != newest["annotations"]
    assert resumed["info"]["commits"] == {"my/detr": commit}


def test_a_journal_without_commits_resumes(hub, detr_peer, command, tmp_path):
    shapes.write_dataset(tmp_path / "data")
    hub.push("my/detr", detr_peer[0])
    with stopped_after(2):
        command(job := "label data/images --model my/detr --out out.jsonl", status=130)
    as_first_format("out.jsonl", ["data/images"])
    with labelled() as again:
        assert json.loads(command(job).out)["images"] == 6 == 2 + len(again)


def test_a_run_records_its_commit_and_resumes_with_it(hub, florence_peer, detr_peer, command, tmp_path):
    shapes.write_dataset(tmp_path / "data")
    (tmp_path / "data/val.json").unlink()
    shutil.copytree(florence_peer[0], tmp_path / "repository/icon_caption")
    commit = hub.push("my/parser", tmp_path / "repository")
    run = "train data --model my/parser --subfolder icon_caption --out run --steps 1 --batch-size 1"
    try:
        command(run)
        hub.push("my/parser", detr_peer[0])
        assert "resuming" in command(run).err
    finally:
        AcceleratorState._reset_state(True)
    origin = {"model": "my/parser --subfolder icon_caption", "commits": {"my/parser": commit}}
    assert json.loads(Path("run/training_origin.json").read_text()) == origin
