"""What all families share."""

import dataclasses
import itertools
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
import torch

import visionkern as vk
from visionkern.models.detr.framing import resized


@pytest.fixture(scope="module")
def model(detr_peer):
    return vk.load(detr_peer[0])


def test_every_form_of_an_image_gives_one_answer(model, photos, tmp_path):
    photos[1].save(path := tmp_path / "cat.png")
    array = np.array(photos[1])
    forms = [path, path.read_bytes(), photos[1], array, torch.from_numpy(array).permute(2, 0, 1) / 255]
    first, *others = model.predict_many(forms, threshold=0, batch_size=2)
    assert (first.source, first.size) == (str(path), (451, 300))
    assert len(others) == 4 and all(
        torch.equal(other.boxes, first.boxes) and other.source is None for other in others
    )
    first.boxes += 1  # results are ordinary tensors


def test_images_are_read_a_batch_at_a_time(model, photos):
    counter = itertools.count()
    results = model.predict_many((photos[i % 3] for i in counter), batch_size=2)
    assert [next(results).size for _ in range(3)] == [photo.size for photo in photos]
    assert torch.is_grad_enabled()
    assert next(counter) == 4


def test_errors_are_recorded_in_their_place(model, photos):
    images, prompts = [photos[0], "gone.jpg", photos[1], 7, photos[2]], ["cat", None, "zebra", None, None]
    results = list(model.predict_many(images, prompts=prompts, on_error="record"))
    assert [result.error is None for result in results] == [True, False, False, False, True]
    assert (results[1].source, results[1].boxes, results[4].size) == ("gone.jpg", None, photos[2].size)


def test_results_before_an_error_are_not_lost(model, photos):
    results = model.predict_many([photos[0], "gone.jpg", photos[1]])
    assert next(results).size == photos[0].size
    with pytest.raises(FileNotFoundError, match=r"gone\.jpg"):
        next(results)


def test_images_are_read_in_place_when_no_thread_can_start(model, photos, monkeypatch):
    wanted = list(model.predict_many(photos, threshold=0))
    monkeypatch.setattr(
        "_thread.start_new_thread", mock.Mock(side_effect=RuntimeError("can't start new thread"))
    )
    assert list(model.predict_many(photos, threshold=0)) == wanted


def test_florence2_runs_its_tower_once_for_an_image_and_its_preprocessing(florence_peer, photos, monkeypatch):
    model, features = vk.load(florence_peer[0]), []
    kind, real = type(model.module), type(model.module).image_tokens
    monkeypatch.setattr(kind, "image_tokens", lambda *args: features.append(real(*args)) or features[-1])
    for task in "caption", "ocr":
        model.predict(photos[0], task=task, max_new_tokens=3)
    assert len(features) == 1 and not features[0].is_inference()
    model.preprocessing = dataclasses.replace(model.preprocessing, image_mean=[0, 0, 0])
    model.predict(photos[0], max_new_tokens=3)
    assert len(features) == 2


def test_autocast_and_training_mode_change_nothing(detr_peer, photos):
    model = vk.load(detr_peer[0])
    wanted = model.predict(photos[0], threshold=0)
    model.module.train()
    with torch.autocast("cpu"):
        assert model.predict(photos[0], threshold=0) == wanted
    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(lambda _: model.predict(photos[0], threshold=0) == wanted, range(16)))
    assert all(module.training for module in model.module.modules())


def test_an_encoded_image_belongs_to_its_model_and_size(model, florence, photos):
    with pytest.raises(ValueError, match="another model"):
        florence.predict(model.encode(photos[0]))
    with pytest.raises(ValueError, match="another size"):
        model.predict(model.encode(photos[0]), image_size=64)


def test_an_encoded_image_takes_the_defaults_that_it_was_made_with(
    model, florence, falcon, yolo_files, photos
):
    yolo, photo = vk.load(yolo_files[2]), photos[1]
    brief, size = {"max_new_tokens": 2}, resized(model.preprocessing.size, photo.size)
    for each, prompt, given, made, defaults in [
        (model, None, {}, {}, {"image_size": size}),
        (florence, None, brief, {}, {"image_size": florence.image_size}),
        (falcon, "cat", brief, {"image_size": 64}, {"min_image_size": 64, "max_pixels": 1_003_520}),
        (yolo, None, {}, {}, {"image_size": yolo.module.config.image_size, "canvas": "fitted"}),
    ]:
        encoded = each.encode(photo, **made)
        assert each.predict(encoded, prompt, **given, **defaults) == each.predict(encoded, prompt, **given)
    with pytest.raises(ValueError, match="give canvas to encode"):
        yolo.predict(encoded, canvas="full")


@pytest.mark.parametrize(
    ("error", "message", "given"),
    [
        (ValueError, "DETR has no task 'caption'; it has detect", {"task": "caption"}),
        (ValueError, "no option 'num_beams'; it has batch_size, image_size, threshold", {"num_beams": 3}),
        (ValueError, "threshold must be a number from 0 to 1", {"threshold": 50}),
        (ValueError, "threshold must be", {"threshold": float("nan")}),
        (TypeError, "batch_size must be a whole number", {"batch_size": 1.5}),
        (ValueError, "image_size", {"image_size": (640, 0)}),
        (ValueError, "cannot be empty", {"prompt": ["cat", " "]}),
        (TypeError, "a string or a list of strings", {"prompt": 5}),
        (ValueError, "2 images but 1 prompts", {"prompts": ["cat"]}),
        (TypeError, "either prompt", {"prompts": ["cat", "dog"], "prompt": "cat"}),
        (ValueError, "on_error must be", {"on_error": "ignore"}),
    ],
)
def test_mistakes_are_named_before_any_image_is_read(model, error, message, given):
    with pytest.raises(error, match=message):
        model.predict_many(["a.jpg", "b.jpg"], **given)


def test_one_path_is_not_taken_for_a_list_of_letters(model):
    with pytest.raises(FileNotFoundError, match=r"a\.jpg"):
        model.predict_many("a.jpg")
    with pytest.raises(TypeError, match="predict takes a single one"):
        model.predict_many(b"bytes")


def test_predict_points_to_what_takes_several_images(model, photos, tmp_path):
    photos[0].save(tmp_path / "a.pdf")
    for given in [photos[0]], tmp_path, tmp_path / "a.pdf", tmp_path / "*.jpg":
        with pytest.raises((OSError, TypeError, ValueError), match="predict_many a list"):
            model(given)
    with pytest.raises(FileNotFoundError, match="download it first"):
        model("https://example.invalid/a.jpg")
