import json
from unittest import mock

import numpy as np
import onnx
import onnxruntime
import pytest
import torch

import visionkern as vk
from visionkern.apps.cli import main
from visionkern.export import graph
from visionkern.models.detr import exporting
from visionkern.models.dq_detr.predictor import DqDetrPredictor


@pytest.fixture
def export(tmp_path, capsys):
    def run(model, *options, fails=False):
        arguments = (
            "export",
            "--model",
            model,
            "--out",
            tmp_path / "m.onnx",
            "--image-size",
            "96x64",
            *options,
        )
        status, said = main([*map(str, arguments)]), capsys.readouterr()
        assert status == fails, said.err
        return said.err if fails else json.loads(said.out)

    return run


def outputs_of(path, picture, batch):
    """By the file's own metadata."""
    onnx.checker.check_model(model := onnx.load(path), full_check=True)
    assert {x.domain for x in model.opset_import} == {""}
    metadata = {x.key: x.value for x in model.metadata_props}
    steps = json.loads(metadata["preprocessing"])
    pixels = (
        ((np.asarray(picture) / 255 - steps["mean"]) / steps["std"]).transpose(2, 0, 1).astype(np.float32)
    )
    found = onnxruntime.InferenceSession(path).run(None, {"images": np.stack([pixels] * batch)})
    return json.loads(metadata["classes"]), *(torch.from_numpy(x[-1]) for x in found)


@pytest.mark.parametrize("family", ["detr", "dq-detr"])
def test_a_set_predictor_gives_predicts_best_box(export, detr_peer, roberta_peer, photos, tmp_path, family):
    source, names = detr_peer[0], []
    if family == "dq-detr":
        DqDetrPredictor.warm_started(str(source), str(roberta_peer[0])).save(source := tmp_path / "model")
        names = ["red square", "cup"]
    export(source, *(f"--prompt={name}" for name in names))
    classes, boxes, scores = outputs_of(tmp_path / "m.onnx", picture := photos[0].resize((96, 64)), 2)
    wanted = vk.load(source).predict(picture, names or None, threshold=0, image_size=(96, 64))
    best = scores.amax(1).argmax()
    torch.testing.assert_close(
        (boxes[best], scores.max()), (wanted.boxes[0], wanted.scores[0]), rtol=0, atol=1e-3
    )
    assert classes[scores[best].argmax()] == wanted.labels[0]


@pytest.mark.parametrize(
    ("version", "options"), [(2, ()), (1, ("--nms", "--threshold", 0.02, "--max-detections", 7))]
)
def test_ultralytics_predicts_with_yolo_world(
    export, yolo_files, ultralytics, photos, tmp_path, version, options
):
    export(yolo_files[version], *options)
    photos[0].resize((192, 96)).save(photo := tmp_path / "photo.png")
    names, rows = ultralytics.from_onnx(tmp_path / "m.onnx", photo, conf=0.02, max_det=7)
    model = vk.load(yolo_files[version])
    wanted = model.predict(photo, threshold=0.02, max_detections=7, image_size=(96, 64), canvas="full")
    assert names == model.vocabulary and len(rows) > 0
    torch.testing.assert_close(
        rows,
        torch.cat([wanted.boxes, wanted.scores[:, None], wanted.class_ids[:, None]], 1),
        rtol=0,
        atol=0.01,
    )


def test_a_graph_that_differs_is_not_written(export, detr_peer, tmp_path):
    with mock.patch.object(exporting, "corners", lambda boxes: boxes):
        assert "differ from predict's" in export(detr_peer[0], fails=True)
    assert not list(tmp_path.iterdir())


def test_a_graph_that_keeps_a_suppressed_box_is_not_written(export, yolo_files):
    def keeping_all(boxes, scores, **rule):
        return suppressed(boxes, scores, **rule | {"iou_threshold": 1, "max_detections": 9999})

    suppressed = graph._suppressed
    with mock.patch.object(graph, "_suppressed", keeping_all):
        assert "differ from predict's" in export(
            yolo_files[2], "--nms", "--threshold", 0.02, "--max-detections", 3, fails=True
        )


def test_mistakes_are_named(export, detr_peer, florence_peer, falcon_peers, tmp_path):
    assert "already loads in transformers" in export(florence_peer[0], fails=True)
    assert "already loads in falcon-perception" in export(falcon_peers["ocr"][0], fails=True)
    for *options, said in (
        ("--nms", "needs no NMS"),
        ("--threshold", 0.1, "needs --nms"),
        ("--prompt", "unicorn", "no class 'unicorn'"),
        ("--out", "m.pt", "must end in .onnx"),
    ):
        assert said in export(detr_peer[0], *options, fails=True)
    (tmp_path / "m.onnx").write_text("mine")
    assert "--overwrite" in export(detr_peer[0], fails=True)
