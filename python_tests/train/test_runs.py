"""What a run keeps and draws, when it stops, and `vk.fit`; mostly on a tiny DETR."""

import json
import shutil
from unittest import mock

import peft
import pytest
import torch
import transformers
from accelerate import tracking
from PIL import Image

import visionkern as vk
from python_tests.data.test_formats import made, voc
from python_tests.peers import florence2
from python_tests.train.shapes import PHRASES, log_of, weights_of
from visionkern.data.dataset import Category, Dataset, Instance, Sample
from visionkern.models.detr.recipe import DetrRecipe
from visionkern.models.training.settings import Settings
from visionkern.train import pictures

SMALL = {"device": "cpu", "image_size": (96, 64), "batch_size": 3}


def scoring(*values):
    return mock.patch.object(DetrRecipe, "validate", side_effect=[{"mAP": x} for x in values])


def test_detr_learns_new_classes_and_transformers_agrees(detr_peer, data, tmp_path):
    options = {
        "steps": 200,
        "validate_every": 100,
        "learning_rate": 3e-3,
        "batch_size": 6,
        "dropout": 0,
        "flips": "none",
    }
    model = vk.fit(detr_peer[0], data, out=tmp_path, freeze=["backbone"], **SMALL | options)
    assert tuple(model.classes) == PHRASES
    assert vk.metrics.evaluate(model, vk.metrics.read_dataset(data, split="val"), "box")["mAP50"] > 0.9
    peer, x = (
        transformers.DetrForObjectDetection.from_pretrained(tmp_path / "best"),
        torch.randn(1, 3, 64, 96),
    )
    torch.testing.assert_close(model.module(x)[0], peer(x).logits, rtol=0, atol=1e-3)
    assert peer.config.id2label == dict(enumerate(PHRASES))
    for name in pictures.CURVES, pictures.CONFUSION, pictures.PREDICTIONS:
        Image.open(tmp_path / name).load()


def test_detrs_loss_is_transformers(detr_peer, data):
    model, dataset = vk.load(detr_peer[0]), vk.metrics.read_dataset(data, split="train")
    recipe = DetrRecipe(model, dataset, Settings(1, image_size=(96, 64), dropout=0))
    example = recipe.example(dataset.samples[2], None)
    found, weights = recipe([example]), recipe.weights(example)
    logits, boxes = model.module(example.pixels, every_layer=True)
    config = transformers.DetrConfig(
        num_labels=3, auxiliary_loss=True, decoder_layers=len(logits), class_cost=2
    )
    labels = [{"class_labels": example.targets.tokens.int().argmax(1), "boxes": example.targets.boxes}]
    loss = transformers.loss.loss_for_object_detection.ForObjectDetectionLoss
    wanted = loss(logits[-1], labels, "cpu", boxes[-1], config, logits, boxes)[0]
    torch.testing.assert_close(sum(found[name] / weights[name] for name in found), wanted)


def test_the_best_is_kept_a_stalled_run_stops_and_an_ended_one_goes_on(train, detr_peer, tmp_path):
    def run(steps, *more, **named):
        return train(detr_peer[0], "--steps", steps, "--validate-every", 1, *more, **named)

    with scoring(0.1, 0.3):
        assert run(2)["best"]
    second = {name: x.clone() for name, x in weights_of(tmp_path / "out").items()}
    with scoring(0.2, 0.3):
        assert run(9, "--patience", 2) == run(9, "--patience", 2)
    assert [x["best"] for x in log_of(tmp_path / "out")] == [1, 1, 0, 0]
    torch.testing.assert_close(weights_of(tmp_path / "out/best"), second, rtol=0, atol=0)
    assert "whose steps is 9" in run(8, fails=True)
    with scoring(0.4):
        assert run(9, "--validate-every", 100)["step"] == 9
    torch.testing.assert_close(*(weights_of(tmp_path / x) for x in ("out", "out/best")), rtol=0, atol=0)


def test_other_validation_data_starts_the_choice_of_the_best_again(train, detr_peer, data, tmp_path):
    other = json.loads((shutil.copytree(data, tmp_path / "other") / "val.json").read_text())
    other["annotations"].pop()
    (tmp_path / "other/val.json").write_text(json.dumps(other))
    with scoring(0.9, 0.1):
        train(detr_peer[0], "--steps", 1)
        assert train(detr_peer[0], "--steps", 2, "--val", tmp_path / "other/val.json")["best"]
    assert [x.get("best") for x in log_of(tmp_path / "out")] == [None, 1]


def test_the_loss_breaks_a_tie_for_the_best(train, detr_peer, tmp_path):
    scores = [{"F1": f1, "val_loss": loss} for f1, loss in ((0, 9), (0, 5), (0, 6), (0.1, 7), (0, 1))]
    with (
        mock.patch.object(DetrRecipe, "validate", side_effect=scores),
        mock.patch.object(pictures, "_figure", return_value=b""),
    ):
        train(detr_peer[0], "--steps", 5, "--validate-every", 1)
    assert [x["best"] for x in log_of(tmp_path / "out")] == [1, 1, 0, 1, 0]


def test_without_validation_data_some_is_held_out(detr_peer, data, tmp_path, capsys):
    shutil.copytree(data, copy := tmp_path / "data", ignore=shutil.ignore_patterns("val.json"))
    loaded = vk.load(detr_peer[0])
    before = {name: x.clone() for name, x in loaded.module.state_dict().items()}
    for precision in "bfloat16", "float32":
        vk.fit(loaded, copy, out=tmp_path / precision, steps=1, precision=precision, **SMALL)
        assert "1 samples are held out" in (said := capsys.readouterr().err) and "on 5 samples" in said
    torch.testing.assert_close(loaded.module.state_dict(), before, rtol=0, atol=0)
    vk.fit(loaded, copy, out=tmp_path / "all", steps=1, hold_out=0, **SMALL)
    state = torch.load(path := tmp_path / "all/training_state.pt")
    del state["identity"]["hold_out"], state["stopped"]  # as 0.1.0 wrote it
    torch.save(state, path)
    vk.fit(loaded, copy, out=tmp_path / "all", steps=2, **SMALL)
    assert (
        "resuming at step 1 of 2 steps on 6" in capsys.readouterr().err
        and not (tmp_path / "all/best").exists()
    )


def test_fit_names_a_bad_option(detr_peer, data, tmp_path):
    with pytest.raises(TypeError, match="no option 'imgsz'"):
        vk.fit(detr_peer[0], data, out=tmp_path, imgsz=64)
    for options, said in ({"flips": "up"}, "--flips"), ({"log_with": "nobody"}, "tracker 'nobody'"):
        with pytest.raises(ValueError, match=said):
            vk.fit(detr_peer[0], data, out=tmp_path, **options)


def test_what_a_new_model_is_made_of_is_refused_for_a_trained_one(train, start, data, tmp_path):
    for option in ("--decoder", "detr"), ("--detr", "mine"), ("--text-encoder", "mine"):
        assert f"{option[0]} is for a new --model dq-detr" in train(start, *option, fails=True)
    with pytest.raises(ValueError, match="--decoder is for a new"):
        vk.fit(vk.load(start), data, out=tmp_path, decoder="detr")


def test_vocs_test_split_is_never_trained_on(detr_peer, tmp_path, capsys):
    lists = made(voc, tmp_path / "set") / "ImageSets/Main"
    for old, new in ("train", "trainval"), ("val", "test"):
        (lists / f"{old}.txt").rename(lists / f"{new}.txt")
    vk.fit(detr_peer[0], tmp_path / "set", out=tmp_path / "out", steps=1, **SMALL)
    assert "on 3 samples" in capsys.readouterr().err


def test_a_tracker_gets_every_record(train, detr_peer, tmp_path):
    tracker = mock.Mock(requires_logging_directory=True)
    with (
        mock.patch.dict(tracking.LOGGER_TYPE_TO_CLASS, tensorboard=tracker),
        mock.patch.object(tracking, "_available_trackers", [tracking.LoggerType.TENSORBOARD]),
    ):
        train(detr_peer[0], "--steps", 2, "--log-every", 1, "--log-with", "tensorboard")
    logged = [x.args[0] | {"seconds": None} for x in tracker.return_value.log.call_args_list]
    assert logged == log_of(tmp_path / "out") and tracker.return_value.finish.called


@pytest.mark.parametrize("family", ["florence2", "detr", "falcon"])
def test_an_adapter_alone_gives_the_merged_model(
    train, data, florence_peer, detr_peer, falcon_peers, tmp_path, family
):
    bases = {"florence2": florence_peer, "detr": detr_peer, "falcon": falcon_peers["perception-300m"]}
    base, own = bases[family][0], ["--text-encoder", "none"] * (family == "falcon")
    train(base, "--lora", 2, "--steps", 1, "--learning-rate", 0.03, *own, data=data / "train.json")
    merged, adapted = (vk.load(tmp_path / name).module.state_dict() for name in ("out", "out/adapter"))
    torch.testing.assert_close(adapted, merged)
    if family == "florence2":
        start, wanted = (florence2.read(folder) for folder in (base, tmp_path / "out"))
    elif family == "detr":
        kind = transformers.DetrForObjectDetection
        start = kind.from_pretrained(base, num_labels=len(PHRASES), ignore_mismatched_sizes=True)
        wanted = kind.from_pretrained(tmp_path / "out")
    else:
        return
    theirs = peft.PeftModel.from_pretrained(start, tmp_path / "out/adapter").merge_and_unload().state_dict()
    wanted = {name: x for name, x in wanted.state_dict().items() if "backbone" not in name}
    torch.testing.assert_close({name: theirs[name] for name in wanted}, wanted)


def test_florence2_learns_its_json_lines_as_they_are_written(train, data, tmp_path):
    answers = {"<OD>": "green<loc_100><loc_200><loc_500><loc_900>", "<DocVQA>How many?": "two"}
    lines = (
        json.dumps({"image": str(data / "images/2.png"), "prefix": x, "suffix": answers[x]}) for x in answers
    )
    (path := tmp_path / "asked.jsonl").write_text("\n".join(lines))
    train(
        "florence-2-tiny",
        "--from-scratch",
        "--steps",
        60,
        "--batch-size",
        2,
        "--image-size",
        32,
        "--blur",
        0,
        data=path,
    )
    model = vk.load(tmp_path / "out")
    assert model.predict(data / "images/2.png", "<DocVQA>How many?", task="generate").text == "two"
    assert model.predict(data / "images/2.png").labels == ["green"]
    assert "line 2 answers" in train(
        "florence-2-tiny", "--from-scratch", "--task", "detect", data=path, out="x", fails=True
    )
    assert "a flip would" in train(tmp_path / "out", "--flips", "both", data=path, out="x", fails=True)


def test_a_confusion_matrix_worked_out_on_paper():
    boxes = [(10 * i, 0, 10 * i + 9, 9) for i in range(5)]
    truths = (
        *(Instance(box, i) for box, i in zip(boxes, (0, 0, 1), strict=False)),
        Instance(boxes[3], 1, crowd=True),
    )
    dataset = Dataset(
        "", (Sample(0, None, (60, 9), truths),), (Category(0, "a", "a"), Category(1, "$b$", "$b$"))
    )
    found = vk.Result(
        boxes=torch.tensor([boxes[i] for i in (0, 0, 1, 3, 4)]).float(),
        labels=["a", "a", "$b$", "$b$", "$b$"],
    )
    assert pictures.confusion(dataset, [found])[1].tolist() == [[1, 1, 0], [0, 0, 1], [1, 1, 0]]


def test_a_dq_detr_run_of_the_first_release_resumes_with_the_papers_decoder(
    train, detr_peer, roberta_peer, tmp_path
):
    parts = "dq-detr", "--detr", detr_peer[0], "--text-encoder", roberta_peer[0]
    with mock.patch.object(pictures, "_figure", return_value=b""):
        train(*parts, "--steps", 1, "--decoder", "paper")
        (tmp_path / "out/training_origin.json").unlink()
        assert train(*parts, "--steps", 2)["step"] == 2
    assert not vk.load(tmp_path / "out").module.config.detr_decoder
