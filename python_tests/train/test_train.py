"""`visionkern train`, on a tiny DQ-DETR."""

import json
import random
import shutil
import subprocess
import sys
import time
from unittest import mock

import pytest
import torch
from safetensors.torch import save_file

import visionkern as vk
from python_tests.disks import files_capped_at, held_by_another
from python_tests.train import shapes
from python_tests.train.shapes import TORCHRUN, log_of, weights_of
from visionkern.apps.cli import main
from visionkern.models.dq_detr import recipe as dq_detr
from visionkern.models.training.settings import Settings
from visionkern.train import state


@pytest.fixture
def command(data, start, tmp_path):
    def arguments(*options, data=data, out="out"):
        usual = "--device", "cpu", "--image-size", "96x64", "--batch-size", 2, "--validate-every", 1000
        return [*map(str, ("train", data, "--model", start, "--out", tmp_path / out, *usual, *options))]

    return arguments


def test_it_learns_to_box_only_what_is_asked_for(command, data, detr_peer, roberta_peer, tmp_path, capsys):
    new = "--model", "dq-detr", "--detr", detr_peer[0], "--text-encoder", roberta_peer[0]
    assert (
        main(command(*new, "--steps", 600, "--learning-rate", 4e-4, "--dropout", 0, "--freeze", "backbone"))
        == 0
    )
    scores = json.loads(capsys.readouterr().out)
    assert scores["mAP50"] > 0.9 and scores["CMAP50"] > 0.9
    model, labels = vk.load(tmp_path / "out"), json.loads((data / "train.json").read_text())["annotations"]
    present = {shapes.PHRASES[each["category_id"]] for each in labels if each["image_id"] == 2}
    for phrase in shapes.PHRASES:
        found = model.predict(data / "images/2.png", f"There is a {phrase}.", task="ground")
        assert set(found.labels) == ({phrase} if phrase in present else set())


def test_a_killed_run_resumes_to_the_same_bits(command, tmp_path):
    options = "--steps", 12, "--log-every", 5, "--flips", "both", "--save-every", 0
    program = sys.executable, "-m", "visionkern"
    with subprocess.Popen([*program, *command(*options)], stderr=subprocess.DEVNULL) as process:
        while process.poll() is None and not (tmp_path / "out" / "config.json").exists():
            time.sleep(0.01)
        process.kill()
    assert 0 < torch.load(tmp_path / "out" / state.STATE_FILE)["step"] < 12
    assert main(command(*options[:-1], 5)) == main(command(*options[:-1], 5, out="whole")) == 0
    torch.testing.assert_close(weights_of(tmp_path / "out"), weights_of(tmp_path / "whole"), rtol=0, atol=0)
    assert log_of(tmp_path / "out") == log_of(tmp_path / "whole")


def test_two_processes_and_micro_batches_give_the_gradients_of_one(data, start, tmp_path):
    subprocess.run([*TORCHRUN, shapes.__file__, start, data, tmp_path], check=True, capture_output=True)
    wanted = shapes.gradients(start, data, tmp_path)
    assert sum(bool(x.any()) for x in wanted[1].values()) > 100
    for found in (
        *(torch.load(tmp_path / f"{rank}.pt") for rank in (0, 1)),
        shapes.gradients(start, data, tmp_path, 1),
    ):
        torch.testing.assert_close(found, wanted, rtol=1e-3, atol=1e-4)


def test_the_command_runs_under_torchrun(command, tmp_path):
    options = "--steps", 3, "--dropout", 0, "--batch-size", 3, "--log-every", 1
    done = subprocess.run(
        [*TORCHRUN, "-m", "visionkern", *command(*options)], check=True, capture_output=True
    )
    assert json.loads(done.stdout)["step"] == 3 and main(command(*options, out="one")) == 0
    two, one = ([record["loss"] for record in log_of(tmp_path / out)] for out in ("out", "one"))
    assert two == pytest.approx(one, rel=1e-2)


def test_frozen_parts_stay_and_mixed_precision_keeps_float32_weights(command, start, tmp_path):
    assert (
        main(command("--steps", 3, "--precision", "bfloat16", "--freeze", "text", "--freeze", "encoder")) == 0
    )
    before, after = weights_of(start), weights_of(tmp_path / "out")
    changed = {name.partition(".")[0] for name in before if not torch.equal(before[name], after[name])}
    assert {"backbone", "decoder", "anchors"} <= changed and not {"text_encoder", "encoder"} & changed
    assert {x.dtype for x in after.values()} == {torch.float32}


def captions_file(data, folder, spans):
    content = json.loads((data / "train.json").read_text())
    for image in content["images"]:
        image["caption"] = "it is   square"
    for annotation in content["annotations"]:
        annotation["tokens_positive"] = spans
    (folder / "captions.json").write_text(json.dumps(content))
    return folder / "captions.json"


def test_it_trains_on_captions_at_random_sizes(command, data, tmp_path, capsys):
    path = captions_file(data, tmp_path, [[8, 14]])
    arguments = command("--steps", 1, "--images", data / "images", "--val", path, data=path)
    del arguments[(at := arguments.index("--image-size")) : at + 2]
    assert main(arguments) == 0 and "CMAP50" in json.loads(capsys.readouterr().out)


def test_bad_labels_are_named_before_training(command, data, tmp_path, capsys):
    assert main(command("--images", data / "images", data=captions_file(data, tmp_path, [[6, 7]]))) == 1
    assert "image 1" in (said := capsys.readouterr().err) and "names no word" in said
    (shutil.copytree(data, tmp_path / "copy") / "images/4.png").unlink()
    assert main(command(data=tmp_path / "copy")) == 1 and "4.png" in capsys.readouterr().err
    (twins := tmp_path / "twins.json").write_text((data / "val.json").read_text().replace("green", "blue"))
    assert main(command("--val", twins, "--val-images", data / "images")) == 1
    assert "'blue' too" in capsys.readouterr().err and not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("options", "said"),
    [
        (("--freeze", "head"), "it has backbone, text"),
        ([x for part in dq_detr.DqDetrRecipe.rates for x in ("--freeze", part)], "nothing to train"),
        (("--batch-size", 0), "--batch-size"),
        (("--learning-rate", "nan"), "learning rate"),
        (("--precision", "float16"), "needs a GPU"),
    ],
)
def test_bad_options_are_named(command, capsys, options, said):
    assert main(command(*options)) == 1 and said in capsys.readouterr().err


def test_no_other_work_is_overwritten(command, start, tmp_path, capsys):
    assert (
        main(command("--steps", 1)) == main(command("--steps", 1)) == 0 and len(log_of(tmp_path / "out")) == 1
    )
    vk.load(start).save(tmp_path / "out")
    assert main(command("--steps", 1)) == 0
    torch.testing.assert_close(shapes.weights_of(tmp_path / "out"), shapes.weights_of(start), rtol=0, atol=0)
    assert main(command("--steps", 1, "--seed", 1)) == 1 and "whose seed is 0" in capsys.readouterr().err
    shutil.copytree(start, tmp_path / "model")
    assert main(command(out="model")) == 1 and "--overwrite" in capsys.readouterr().err
    assert main(command("--steps", 1, "--overwrite", out="model")) == 0


@pytest.mark.parametrize("name", ["model.safetensors", "tokenizer.json", "training_origin.json"])
def test_a_file_in_the_way_stops_a_run_at_once(command, tmp_path, capsys, name):
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / name).write_text("mine")
    assert main(command()) == 1 and f"{name} exists" in capsys.readouterr().err
    assert {x.name: x.read_text() for x in (tmp_path / "out").iterdir()} == {name: "mine"}


def test_a_full_disk_gives_one_line_and_no_partial_file(command, tmp_path, capsys):
    with files_capped_at(10_000):
        assert main(command("--steps", 1)) == 1
    assert capsys.readouterr().err.splitlines()[-1].endswith("out cannot be written: File too large")
    assert {x.name for x in (tmp_path / "out").iterdir()} == {state.LOG_FILE, state.ORIGIN_FILE}


def test_a_folder_takes_one_run_at_a_time(command, tmp_path, capsys):
    with held_by_another(tmp_path / "out"):
        assert main(command("--steps", 1)) == 1 and "another job" in capsys.readouterr().err


def test_a_run_keeps_its_frozen_weights_when_their_source_changes(command, start, tmp_path):
    source = shutil.copytree(start, tmp_path / "source")
    arguments = command("--steps", 1, "--freeze", "text", "--model", source)
    assert main(arguments) == 0
    before = {name: x.clone() for name, x in weights_of(tmp_path / "out").items()}
    save_file({name: x + 1 for name, x in before.items()}, source / "model.safetensors")
    assert main(arguments) == 0
    torch.testing.assert_close(weights_of(tmp_path / "out"), before, rtol=0, atol=0)


def test_a_saved_size_is_kept_and_dropout_reaches_the_text(start, data):
    model, dataset = vk.load(start, device="cpu"), vk.metrics.read_dataset(data, split="train")
    dq_detr.DqDetrRecipe(model, dataset, Settings(1, image_size=(64, 32)))
    recipe = dq_detr.DqDetrRecipe(model, dataset, Settings(1, dropout=0.5)).train()
    example = recipe.example(dataset.samples[1], random.Random(0))
    assert example.seen.pixels.shape[2:] == (32, 64)
    assert not torch.equal(*(model.module.text_encoder([example.token_ids]) for _ in range(2)))


def test_validation_encodes_each_image_once_and_gives_the_figures_of_eval(start, data):
    model, dataset = vk.load(start, device="cpu"), vk.metrics.read_dataset(data, split="train")
    recipe = dq_detr.DqDetrRecipe(model, dataset, Settings(1, image_size=(64, 64)))
    wanted = vk.metrics.evaluate(model, dataset, "cmap") | vk.metrics.evaluate(model, dataset, "box")
    model.module.backbone.register_forward_hook(hook := mock.Mock(return_value=None))
    found = recipe.validate(dataset)
    assert hook.call_count == len(dataset.samples)
    assert {"CMAP50", "mAP", "mAP50"} < found.keys() and found.items() <= wanted.items()


def test_a_failed_validation_loses_no_step(command, tmp_path):
    with mock.patch.object(dq_detr.DqDetrRecipe, "validate", side_effect=KeyboardInterrupt):
        assert main(command("--steps", 2)) == 130 and vk.load(tmp_path / "out")
    with mock.patch.object(dq_detr.DqDetrRecipe, "forward", side_effect=AssertionError):
        assert main(command("--steps", 2)) == 0
    assert "mAP50" in log_of(tmp_path / "out")[-1]


def test_a_loss_that_is_not_finite_stops_the_run(command, tmp_path, capsys):
    with mock.patch.dict(dq_detr.WEIGHTS, giou=float("nan")):
        assert main(command("--steps", 2)) == 1
    assert "step 1" in capsys.readouterr().err and not (tmp_path / "out" / state.STATE_FILE).exists()
