import pytest
import torch

import visionkern as vk

CHECKS = "python_tests.hosts.ultralytics_checks"


@pytest.mark.parametrize("version", [1, 2])
def test_outputs_hooks_and_fusing(ultralytics, yolo_files, version):
    for calls in ultralytics.call(f"{CHECKS}:outputs", yolo_files[version]):
        assert calls["max_sigmoid_attention"] == 4 and calls["convolve"] > 50
        assert not calls["aten::silu_"]


@pytest.mark.parametrize("version", [1, 2])
def test_training_and_new_weights(ultralytics, yolo_files, version):
    ultralytics.call(f"{CHECKS}:training", yolo_files[version])  # raises what it asserts


@pytest.mark.parametrize("version", [1, 2])
def test_random_edits(ultralytics, yolo_files, version):
    ultralytics.call(f"{CHECKS}:edited", yolo_files[version])  # raises what it asserts


def test_predict_and_save(ultralytics, yolo_files, tmp_path, photos):
    (theirs, ours), calls = ultralytics.call(
        f"{CHECKS}:predictions", yolo_files[2], str(tmp_path / "saved.pt")
    )
    assert len(theirs) > 3 and calls["convolve"] > 50
    torch.testing.assert_close(ours, theirs, atol=0.01, rtol=0)
    assert vk.load(tmp_path / "saved.pt").predict(photos[2]) == vk.load(yolo_files[2]).predict(photos[2])
