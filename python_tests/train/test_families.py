"""Each family learns a few pictures by heart, alone and with LoRA, and its peer opens what it saves."""

import json
import random
import subprocess
from unittest import mock

import pytest
import torch
from accelerate.state import AcceleratorState
from PIL import Image

import visionkern as vk
from python_tests.peers import trained
from python_tests.train.shapes import PHRASES, TORCHRUN, log_of, weights_of
from visionkern.data.annotations import read_dataset
from visionkern.models.falcon.framing import Framing
from visionkern.models.falcon.recipe import FalconSettings
from visionkern.models.training import lora
from visionkern.train.families import recipe_for
from visionkern.train.run import Trainer

NO_HARD_NEGATIVES = "--text-encoder", "none"


def assert_the_peer_agrees(folder, data, box_pixels):
    peer = trained.peer_of(model := vk.load(folder), folder)
    for index in range(3):
        found = trained.differences(model, peer, Image.open(data / f"images/{index}.png"), list(PHRASES))
        assert found["boxes"] == index and found["answers"] == 0
        assert found["box pixels"] <= box_pixels and found["mask pixels"] <= 2


def test_florence2_learns_and_transformers_agrees(train, data, tmp_path):
    scores = train("florence-2-tiny", "--from-scratch", "--steps", 150, "--image-size", 64)
    assert scores["F1"] == 1 and scores["absent_found"] == 0
    assert_the_peer_agrees(tmp_path / "out", data, 1)  # it cuts them to integers


def test_falcon_learns_and_falcon_perception_agrees(train, data, tmp_path):
    options = "--steps", 150, "--upsampled", 0.1, "--stage", "all"
    scores = train("falcon-perception-tiny", "--from-scratch", *options, *NO_HARD_NEGATIVES)
    assert scores["F1"] == scores["mask_F1"] == 1 and scores["absent_found"] == 0
    assert_the_peer_agrees(tmp_path / "out", data, 1e-3)


def test_falcon_ocr_learns_to_read(train, pages):
    assert train("falcon-ocr-tiny", "--from-scratch", "--steps", 80, data=pages)["CER"] == 0


def test_yolo_world_learns_and_keeps_its_vocabulary(train, data, clip_folder, tmp_path):
    # The batch norms take most of these steps to forget their first statistics.
    options = "--steps", 220, "--image-size", "96x64", "--mosaic", 0, "--scale", 0, "--flips", "none"
    options += "--text-encoder", clip_folder
    assert train("yolo-world-n", "--from-scratch", *options)["mAP50"] > 0.9
    with mock.patch("transformers.CLIPTokenizer", None):
        model = vk.load(tmp_path / "out")
        assert tuple(model.vocabulary) == PHRASES and len(model.predict(data / "images/2.png").boxes) == 2


@pytest.fixture
def checkpoints(start, florence_peer, falcon_peers, yolo_files, clip_folder, data, pages):
    """For each family: a checkpoint that its peer wrote, its data, and its settings."""
    return {
        "dq-detr": (start, data, {}),
        "florence2": (florence_peer[0], pages, {"tasks": ("all",), "queries": 4}),
        "falcon": (falcon_peers["perception"][0], data, {"text_encoder": "none", "upsampled": 0.3}),
        "falcon-300m": (falcon_peers["perception-300m"][0], data, {"text_encoder": "none", "gram": 1}),
        "ocr": (falcon_peers["ocr"][0], pages, {}),
        "yolo-v1": (yolo_files[1], data, {"text_encoder": str(clip_folder)}),
        "yolo-v2": (yolo_files[2], data, {"text_encoder": str(clip_folder)}),
    }


FAMILIES = "dq-detr", "florence2", "falcon", "falcon-300m", "ocr", "yolo-v1", "yolo-v2"


def flags(settings):
    pairs = {"task" if name == "tasks" else name: x for name, x in settings.items()}.items()
    return [y for name, x in pairs for y in (f"--{name.replace('_', '-')}", x[0] if name == "task" else x)]


@pytest.mark.parametrize("family", FAMILIES)
def test_every_adapter_learns_and_merging_changes_no_loss(checkpoints, family):
    source, folder, settings = checkpoints[family]
    model = vk.load(source, **settings if family.startswith("yolo") else {})
    dataset, names = read_dataset(folder, split="train"), list(model.module.state_dict())
    kind = recipe_for(model, family)
    settings = kind.settings_type(1, image_size=(96, 96), lora=2, dropout=0, **{"queries": 3} | settings)
    recipe = kind(model, dataset, settings).eval()
    examples = [recipe.example(each, random.Random(i)) for i, each in enumerate(dataset.samples)]
    adapters = {name: x for name, x in recipe.module.named_parameters() if x.requires_grad}
    assert adapters and all("lora_" in name for name in adapters)
    plain = sum(recipe(examples).values()).detach()
    for x in adapters.values():
        x.data.normal_(0, 0.05)
    (adapted := sum(recipe(examples).values())).backward()
    assert [name for name, x in adapters.items() if x.grad is None] == []
    with lora.merged(recipe.module):
        assert sorted(recipe.module.state_dict()) == sorted(names)
        merged = sum(recipe(examples).values())
    assert float(merged.detach()) == pytest.approx(float(adapted.detach()), rel=1e-4) != float(plain)


@pytest.mark.parametrize(
    ("family", "rank"), [("florence2", 2), ("falcon", 0), ("falcon-300m", 2), ("yolo-v1", 0)]
)
def test_an_interrupted_run_resumes_to_the_same_bits(train, checkpoints, tmp_path, family, rank):
    source, data, settings = checkpoints[family]
    options = source, "--steps", 3, "--batch-size", 3, "--save-every", 0, "--lora", rank, *flags(settings)
    options += "--images", data / "images", "--learning-rate", 1e-3
    real = Trainer.gradients

    def failing(self, examples):
        if self.step == 2:
            raise ValueError("interrupted")
        return real(self, examples)

    with mock.patch.object(Trainer, "gradients", failing):
        assert "interrupted" in train(*options, data=data / "train.json", fails=True)
    early = {name: x.clone() for name, x in weights_of(tmp_path / "out").items()}
    for out in "out", "whole":
        train(*options, data=data / "train.json", out=out)
    torch.testing.assert_close(
        late := weights_of(tmp_path / "out"), weights_of(tmp_path / "whole"), rtol=0, atol=0
    )
    assert log_of(tmp_path / "out") == log_of(tmp_path / "whole")
    assert any(not torch.equal(early[name], x) for name, x in late.items()) and vk.load(tmp_path / "out")


@pytest.mark.parametrize("family", ["dq-detr", "florence2", "falcon-300m", "ocr", "yolo-v2"])
def test_validating_with_lora_changes_no_later_step(train, checkpoints, tmp_path, family):
    source, data, settings = checkpoints[family]
    settings = settings | ({"tasks": ("detect",)} if family == "florence2" else {})
    options = (
        source,
        "--steps",
        2,
        "--batch-size",
        3,
        "--lora",
        2,
        "--images",
        data / "images",
        *flags(settings),
    )
    train(*options, data=data / "train.json")
    train(*options, "--validate-every", 0.5, data=data, out="validated")
    torch.testing.assert_close(*(weights_of(tmp_path / out) for out in ("out", "validated")), rtol=0, atol=0)


def test_the_upsampler_alone_learns_through_batches_without_masks(train, falcon_peers, data, tmp_path):
    source, frozen = falcon_peers["perception"][0], ("backbone", "embeddings", "heads")
    options = "--steps", 6, "--batch-size", 1, *NO_HARD_NEGATIVES, "--images", data / "images"
    train(source, *options, *(x for part in frozen for x in ("--freeze", part)), data=data / "train.json")
    before, after = weights_of(source), weights_of(tmp_path / "out")
    assert {x.partition(".")[0] for x in before if not torch.equal(before[x], after[x])} == {"itok_upsampler"}


@pytest.mark.parametrize("family", ["florence2", "falcon", "yolo-v2"])
def test_bfloat16_gives_nearly_the_same_loss(train, checkpoints, family):
    source, data, settings = checkpoints[family]
    options = source, "--steps", 1, "--batch-size", 3, "--images", data / "images", *flags(settings)
    exact = train(*options, data=data / "train.json")["loss"]
    AcceleratorState._reset_state(True)
    rough = train(*options, "--precision", "bfloat16", data=data / "train.json", out="rough")["loss"]
    assert rough == pytest.approx(exact, rel=0.1) and rough != exact


@pytest.mark.parametrize("family", ["dq-detr", "florence2", "yolo-v2"])
def test_the_families_that_a_t4_trains_in_float16_keep_their_losses_in_it(checkpoints, family):
    source, folder, settings = checkpoints[family]
    model = vk.load(source, **settings if family.startswith("yolo") else {})
    dataset, kind = read_dataset(folder, split="train"), recipe_for(model, family)
    settings = kind.settings_type(1, image_size=(64, 64), dropout=0, **{"queries": 3} | settings)
    recipe = kind(model, dataset, settings).train()
    examples = [recipe.example(each, random.Random(i)) for i, each in enumerate(dataset.samples[:3])]
    with torch.no_grad():
        exact = recipe(examples)
        with torch.autocast("cpu", torch.float16):
            rough = recipe(examples)
    # A sum in float16 would overflow on a real batch.
    assert {x.dtype for x in rough.values()} == {torch.float32}
    assert 0 < abs(float(sum(rough.values()) / sum(exact.values())) - 1) < 0.1


def test_two_processes_train_falcon_as_one_though_one_has_no_box(train, checkpoints, data, tmp_path):
    source, _, settings = checkpoints["falcon"]
    options = (
        "--steps",
        3,
        "--hold-out",
        0,
        "--batch-size",
        2,
        "--images",
        data / "images",
        "--image-size",
        96,
    )
    options += "--log-every", 1, "--learning-rate", 1e-3, "--device", "cpu", *flags(settings)
    command = "-m", "visionkern", "train", data / "train.json", "--model", source, "--out", tmp_path / "two"
    subprocess.run([*TORCHRUN, *map(str, (*command, *options))], check=True, capture_output=True)
    train(source, *options, data=data / "train.json")
    two, one = ([record["loss"] for record in log_of(tmp_path / out)] for out in ("two", "out"))
    assert two == pytest.approx(one, rel=1e-3)


@pytest.mark.parametrize(
    ("model", "options", "said"),
    [
        ("florence-2-tiny", ("--lora", 4), "adapts a trained model"),
        ("florence-2-tiny", ("--mosaic", 1), "its own options are --task"),
        ("florence-2-tiny", ("--task", "ocr"), "needs annotations with a 'text'"),
        ("florence-2-tiny", ("--task", "<od>"), "there are all, detect"),
        ("falcon-perception-tiny", ("--stage", "distil"), "needs a --teacher"),
        ("falcon-perception-tiny", ("--upsampled", 2), "upsampled"),
        ("falcon-ocr-tiny", (), "text"),
        ("my-model", (), "florence-2-tiny"),
    ],
)
def test_bad_options_are_named(train, tmp_path, model, options, said):
    assert said in train(model, "--from-scratch", *options, fails=True) and not (tmp_path / "out").exists()


def test_models_that_cannot_be_trained_are_named(train, florence, yolo_files, tmp_path):
    vk.cpt.CPT(vk.cpt.Florence2Scorer(florence)).save(tmp_path / "cpt")
    assert "train takes DETR, DQ-DETR" in train(tmp_path / "cpt", fails=True)
    vk.load(yolo_files[2]).reparameterize().save(tmp_path / "folded")
    assert "folded in" in train(tmp_path / "folded", fails=True)


def test_a_quantised_model_is_refused(florence_peer, falcon_peers, data):
    for folder in florence_peer[0], falcon_peers["perception"][0]:
        model = vk.load(folder, quantize="int8")
        with pytest.raises(ValueError, match="without quantize to train"):
            recipe_for(model, "")(model, read_dataset(data, split="train"), FalconSettings(1, gram=1))


@pytest.mark.hub
def test_falcon_learns_a_teachers_features_and_the_gram_loss_holds_them(train, data, tmp_path):
    options = "--stage", "distil", "--teacher", "facebook/dinov2-small", "--steps", 40, "--log-every", 1
    train("falcon-perception-tiny", "--from-scratch", *options, "--batch-size", 2, out="distilled")
    first, *_, last = log_of(tmp_path / "distilled")
    assert last["distillation"] < 0.6 * first["distillation"] and last["coord"] == 0

    def drift(weight):
        options = "--gram", weight, "--steps", 15, "--learning-rate", 1e-3, "--upsampled", 0, "--log-every", 1
        options += "--images", data / "images"
        return (
            train(tmp_path / "distilled", *options, data=data / "train.json", out=str(weight))["gram"]
            / weight
        )

    assert 0 < drift(100) < drift(0.01) / 3
    assert json.loads((tmp_path / "100" / "config.json").read_text())["max_image_size"] == 96


def test_a_run_that_the_first_release_began_reads_its_labels_as_it_did(train, data, tmp_path):
    content = json.loads((data / "train.json").read_text())
    children = [each | {"supercategory": "shapes"} for each in content["categories"]]
    content["categories"] = [{"id": 9, "name": "shapes", "supercategory": "none"}, *children]
    first, second, *_ = content["annotations"]
    first |= {"segmentation": [], "attributes": {"occluded": False, "rotation": 30}}
    mask = {"size": [64, 96], "counts": [64, 64, 64 * 94]}
    second |= {"segmentation": mask, "iscrowd": 1, "attributes": {"occluded": False}}
    (path := tmp_path / "labels.json").write_text(json.dumps(content))
    options = "florence-2-tiny", "--from-scratch", "--steps", 1, "--images", data / "images"
    with mock.patch("visionkern.train.state.commits_in", return_value=None):
        record = train(*options, "--hold-out", 0, data=path)
    stored = torch.load(tmp_path / "out/training_state.pt")["identity"]
    assert stored["data"] == "6 samples, 57ac413260cc"  # as 0.1.0 wrote it
    assert "whose data is" in train(*options, data=path, fails=True)
    (tmp_path / "out/training_origin.json").unlink()
    assert train(*options, data=path) == record


def test_a_falcon_run_that_the_first_release_began_keeps_its_cap(train, falcon_peers, tmp_path):
    def cap():
        train(falcon_peers["perception-300m"][0], "--steps", 1, "--image-size", 1536, "--freeze", "heads")
        return framing.call_args.args[0].max_pixels

    with mock.patch.object(Framing, "bounded", autospec=True, side_effect=Framing.bounded) as framing:
        assert cap() > 1536**2
        (tmp_path / "out/training_origin.json").unlink()
        assert cap() == 1_003_520
