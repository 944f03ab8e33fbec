"""A setting that changes a checkpoint's answer is applied, or the load is refused."""

import json
import shutil
from unittest import mock

import pytest
import torch
import transformers
from falcon_perception.data import ImageProcessor, resize_image_if_necessary
from PIL import Image

import visionkern as vk
from python_tests.jobs.journals import as_first_format, stopped_after
from python_tests.peers import detr, florence2
from visionkern.apps.cli import main
from visionkern.models.falcon import ocr
from visionkern.models.falcon.framing import Framing

from .test_load import edit_json

A4 = Image.new("RGB", (1654, 2339))


@pytest.fixture
def edited(tmp_path):
    def edited(source, file, inside=None, **changes):
        folder = shutil.copytree(source, tmp_path / "edited", dirs_exist_ok=True)
        edit_json(folder / file, lambda content: (content[inside] if inside else content).update(changes))
        return folder

    return edited


@pytest.mark.parametrize(
    "settings",
    [
        {"do_resize": False},
        {"size": {"max_height": 230, "max_width": 230}, "pad_size": {"height": 230, "width": 230}},
        {"pad_size": {"height": 400, "width": 333}},
        {"pad_size": {"height": 400, "width": 333}, "do_pad": False},
    ],
)
def test_detr_resizes_and_pads_as_transformers_does(detr_peer, photos, edited, tmp_path, settings):
    folder = edited(detr_peer[0], "preprocessor_config.json", **settings)
    vk.load(folder).save(tmp_path / "saved")
    for source, photo in (folder, photos[1]), (tmp_path / "saved", photos[2].rotate(90, expand=True)):
        wanted = detr.predict(
            detr_peer[1], transformers.DetrImageProcessorPil.from_pretrained(source), photo, 0
        )
        result, order = vk.load(source).predict(photo, threshold=0), wanted["scores"].argsort(descending=True)
        torch.testing.assert_close(result.scores, wanted["scores"][order], rtol=0, atol=1e-4)
        torch.testing.assert_close(result.boxes, wanted["boxes"][order], rtol=0, atol=0.05)


def test_an_image_that_is_not_resized_has_a_limit(detr_peer, edited):
    model = vk.load(edited(detr_peer[0], "preprocessor_config.json", do_resize=False))
    with pytest.raises(ValueError, match="at most 8192, not 9000; give image_size"):
        model.predict(Image.new("RGB", (9000, 10)))


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"do_resize": False}, "do_resize"),
        ({"do_center_crop": True, "crop_size": {"height": 96, "width": 96}}, "do_center_crop"),
        ({"do_pad": True, "pad_size": {"height": 192, "width": 192}}, "pad_size"),
        ({"size": {"shortest_edge": 160}}, "size is"),
        ({"size": 160}, "size is"),
    ],
)
def test_florence_refuses_a_framing_that_it_lacks(florence_peer, edited, settings, named):
    with pytest.raises(vk.CheckpointError, match=f"{named}.*load a copy"):
        vk.load(edited(florence_peer[0], "processor_config.json", "image_processor", **settings))


def test_a_crop_that_cuts_nothing_is_no_reason_to_refuse(florence_peer, edited):
    crop = {"do_center_crop": True, "crop_size": {"height": 160, "width": 160}}
    assert vk.load(
        edited(florence_peer[0], "processor_config.json", "image_processor", **crop)
    ).image_size == (160, 160)


@pytest.mark.parametrize(
    "setting",
    [
        {"repetition_penalty": 1.3},
        {"suppress_tokens": [7]},
        {"sequence_bias": [[[7], 2.0]]},
        {"exponential_decay_length_penalty": [5, 1.1]},
        {"min_p": 0.1, "do_sample": True},
        {"eos_token_id": [2, 9]},
        {"decoder_start_token_id": 0},
    ],
    ids=max,
)
def test_florence_refuses_a_search_that_it_lacks(florence_peer, edited, setting):
    with pytest.raises(vk.CheckpointError, match=f"generation_config.json sets {max(setting)} to"):
        vk.load(edited(florence_peer[0], "generation_config.json", **setting))


@pytest.mark.parametrize(
    "lengths", [{"max_length": 7}, {"max_length": 12, "min_length": 11, "sequence_bias": []}]
)
def test_florence_takes_the_lengths_that_count_the_start_token(florence_peer, edited, photos, lengths):
    model = vk.load(edited(florence_peer[0], "generation_config.json", **lengths))
    options = {name: x for name, x in lengths.items() if x}
    wanted = florence2.generate(*florence_peer[1:], photos[0], "<CAPTION>", **options)
    assert model.predict(photos[0], task="caption").generations[0].token_ids == wanted
    assert (len(wanted), model.search.min_new_tokens + 1) == (
        lengths["max_length"],
        lengths.get("min_length", 1),
    )


def test_without_a_generation_config_the_text_config_counts(florence_peer, edited):
    folder = edited(florence_peer[0], "config.json", "text_config", num_beams=5, min_p=0.1)
    (folder / "generation_config.json").unlink()
    assert vk.load(folder).search.num_beams == 5


def test_a_sampling_setting_is_refused_once_a_call_samples(florence_peer, edited, photos, tmp_path):
    vk.load(edited(florence_peer[0], "generation_config.json", min_p=0.1)).save(tmp_path / "saved")
    for model in vk.load(tmp_path / "edited"), vk.load(tmp_path / "saved"):
        assert model.predict(photos[0], max_new_tokens=2).generations
        with pytest.raises(ValueError, match="samples with min_p"):
            model.predict(photos[0], do_sample=True)


def test_another_activation_in_detrs_backbone_is_refused(detr_peer, edited):
    with pytest.raises(vk.CheckpointError, match="hidden_act must be relu"):
        vk.load(edited(detr_peer[0], "config.json", "backbone_config", hidden_act="gelu"))


def patches(model, **options):
    pixels = model.framing(options).frame(A4, torch.device("cpu")).pixels
    return pixels.shape[0] * pixels.shape[1] // 256


def test_falcon_ocr_takes_the_recipe_of_its_version(falcon_peers, edited, photos, tmp_path):
    first = vk.load(edited(falcon_peers["ocr"][0], "config.json", max_seq_len=8192))
    later = vk.load(edited(falcon_peers["ocr"][0], "config.json", max_seq_len=16384))
    later.save(tmp_path / "saved")
    saved = vk.load(tmp_path / "saved")
    for model, count, tokens, kind in (
        (first, 2880, 4096, "table"),
        *((each, 6528, 8192, "text") for each in (later, saved)),
    ):
        assert (patches(model), model._search({"batch_size": 1}).settings.max_new_tokens) == (count, tokens)
        with mock.patch.object(ocr, "instruction", side_effect=ocr.instruction) as asked:
            model.predict(photos[0], kind="table", image_size=64, max_new_tokens=1)
        assert asked.call_args.args[1] == kind
    page = resize_image_if_necessary(A4, 64, 1536)
    (theirs,) = ImageProcessor(16, 1, max_pixels=10_035_200).preprocess([page])
    assert later.framing({}).frame(A4, torch.device("cpu")).pixels.shape == theirs.shape[-3:]


def test_a_falcon_ocr_saved_without_a_recipe_keeps_the_one_that_it_was_trained_by(falcon_peers, tmp_path):
    vk.load(falcon_peers["ocr"][0]).save(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text()) | {"max_seq_len": 16384}
    for name in "max_pixels", "max_new_tokens", "prompts_by_kind":
        del config[name]
    (tmp_path / "config.json").write_text(json.dumps(config))
    model = vk.load(tmp_path)
    assert patches(model) == 2880 and model.module.config.prompts_by_kind


def test_a_larger_image_size_is_not_capped(falcon):
    assert patches(falcon, image_size=(1536, 1536)) == 6528
    assert patches(falcon, image_size=(1536, 1536), max_pixels=1_003_520) <= 3920


def test_a_job_that_the_first_release_began_ends_by_its_recipe(falcon_peers, edited, photos, tmp_path):
    folder = edited(falcon_peers["ocr"][0], "config.json", max_seq_len=16384)
    (tmp_path / "pages").mkdir()
    for name in "abc":
        photos[1].resize((1600, 200)).save(tmp_path / f"pages/{name}.png")
    out = tmp_path / "out.jsonl"
    job = [*map(str, ("label", tmp_path / "pages", "--model", folder, "--out", out, "--max-new-tokens", 1))]
    with mock.patch.object(Framing, "frame", autospec=True, side_effect=Framing.frame) as frame:
        with stopped_after(1):
            assert main(job) == 130
        assert frame.call_args.args[0].longest == 1536
        as_first_format(out, [tmp_path / "pages"])
        with stopped_after(2):
            assert main(job) == 130
        assert main(job) == 0
        assert frame.call_args.args[0] == Framing(64, 1024, 1_003_520)
