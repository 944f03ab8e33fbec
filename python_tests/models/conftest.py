from dataclasses import replace

import pytest

import visionkern as vk
from python_tests.peers.hub import serving
from visionkern.models.dq_detr.predictor import DqDetrPredictor


@pytest.fixture
def hub(tmp_path):
    with serving(tmp_path / "hub cache") as hub:
        yield hub


@pytest.fixture(params=["yolo-1", "yolo-2", "detr", "dq"])
def detector(request):
    """A model that sees small images in their own shapes, with a prompt and options."""
    get, name = request.getfixturevalue, request.param
    if name.startswith("yolo"):
        model = vk.load(get("yolo_files")[int(name[-1])], device="cpu")
        return model, None, {"image_size": 64, "threshold": 0, "iou_threshold": 1, "embeddings": True}
    if name == "detr":
        model, prompt = vk.load(get("detr_peer")[0], device="cpu"), None
    else:
        model = DqDetrPredictor.warm_started(str(get("detr_peer")[0]), str(get("roberta_peer")[0]))
        for parameter in (x for x in model.module.parameters() if not x.any()):
            parameter.data.normal_(0, 0.05)
        prompt = ["cat", "dog"] * 7  # which make two captions
    model.preprocessing = replace(model.preprocessing, size={"shortest_edge": 50})
    return model, prompt, {"threshold": 0}
