"""A forked worker predicts, whatever the parent's threads were doing."""

import multiprocessing
import sys
import threading

import pytest
import torch
from PIL import Image

import visionkern as vk
from visionkern.runtime import recorder

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")
IMAGE = Image.linear_gradient("L").convert("RGB")


def holds_in_a_child(check):
    child = multiprocessing.get_context("fork").Process(target=lambda: sys.exit(not check()))
    child.start()
    child.join(60)
    child.kill()
    child.join()
    return child.exitcode == 0


def test_after_the_parent_has_used_its_threads(detr_peer):
    torch.set_num_threads(2)
    model = vk.load(detr_peer[0])
    wanted = model.predict(IMAGE, threshold=0, image_size=128)
    stream = model.predict_many([IMAGE] * 3, threshold=0, image_size=128, batch_size=1)
    next(stream)  # the child has no reader's thread
    assert holds_in_a_child(lambda: list(stream) == [wanted] * 2)
    assert list(stream) == [wanted] * 2 and torch.get_num_threads() == 2


@pytest.mark.parametrize("family", ["florence", "yolo"])
def test_while_another_thread_is_inside_a_prediction(request, monkeypatch, family):
    if family == "florence":
        model, options = vk.load(request.getfixturevalue("florence_peer")[0]), {"max_new_tokens": 4}
    else:
        model, options = vk.load(request.getfixturevalue("yolo_files")[2]), {"image_size": 64, "threshold": 0}
    wanted, inside, go_on = model.predict(IMAGE, **options), threading.Event(), threading.Event()
    model.module.train()
    model.clear_cache()

    def add(*args, real=recorder._Recorder._add):
        if threading.current_thread() is other:  # with a recording half made
            inside.set()
            go_on.wait()
        real(*args)

    monkeypatch.setattr(recorder._Recorder, "_add", add)
    other = threading.Thread(target=lambda: [model.predict(IMAGE, **options) for _ in range(2)])
    other.start()
    try:
        assert inside.wait(60)
        assert holds_in_a_child(
            lambda: alike(model.predict(IMAGE, **options), wanted) and model.module.training
        )
    finally:
        go_on.set()
        other.join()


def alike(got, wanted):
    return got.generations == wanted.generations and torch.allclose(got.boxes, wanted.boxes, atol=1e-3)
