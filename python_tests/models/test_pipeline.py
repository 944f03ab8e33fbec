"""What `predict_many` holds, and what it costs for each name."""

import threading
import weakref

import numpy as np
import pytest
import torch
from PIL import Image

import visionkern as vk
from visionkern.engine.ticket import Ticket
from visionkern.models import reader
from visionkern.models.steps import Prepared

BRIEF = {"max_new_tokens": 2, "num_beams": 1}
SIDE = 400
PAGE = SIDE * SIDE * 4  # bytes


@pytest.mark.parametrize(("room", "most"), [(0.5, 1), (4.5, 3), (99, 8)])
def test_the_pictures_under_way_are_bounded_in_bytes(florence, monkeypatch, room, most):
    alive, counts = weakref.WeakValueDictionary(), []

    def pages():
        for shade in range(10):
            alive[shade] = page = Image.new("RGB", (SIDE, SIDE), (shade * 20,) * 3)
            counts.append(len(alive))
            yield page

    wanted = [result.to_dict() for result in florence.predict_many(list(pages()), **BRIEF)]
    counts.clear()
    monkeypatch.setattr(reader, "MOST_BYTES", room * PAGE)
    found = list(map(vk.Result.to_dict, florence.predict_many(pages(), **BRIEF)))
    assert [each["generations"] for each in found] == [each["generations"] for each in wanted]
    assert max(counts) == max(most, 2)  # the last is still referred to while the next is made


@pytest.mark.parametrize("form", ["paths", "lazy paths", "tensors"])
def test_pictures_that_a_model_takes_at_full_size_are_bounded_too(detr_peer, monkeypatch, tmp_path, form):
    model, alive, counts = vk.load(detr_peer[0]), weakref.WeakValueDictionary(), []
    Image.new("RGB", (SIDE, SIDE)).save(path := tmp_path / "page.png")

    def counted(picture):
        alive[len(counts)] = picture
        counts.append(len(alive))
        return picture

    small = model._frame(Image.new("RGB", (1, 1)), {"image_size": (32, 32)})

    def start(batch, plan, real=model._start_batch):
        threading.Event().wait(0.003)  # lets the reader get as far ahead as it will
        return real([Prepared(small, (SIDE, SIDE))] * len(batch), plan)

    monkeypatch.setattr("visionkern.models.steps.load_image", lambda x, **_: counted(vk.load_image(x)))
    monkeypatch.setattr(reader, "MOST_BYTES", 3.5 * PAGE)
    model._frame, model._start_batch = lambda image, _: image, start
    images = [torch.zeros(3, SIDE, SIDE, dtype=torch.uint8) if form == "tensors" else path] * 12
    assert len(list(model.predict_many(iter(images) if form == "lazy paths" else images))) == 12
    assert 1 < max(counts) <= 5  # three ahead, one with the model, and one being read


def test_a_source_may_reuse_its_buffer(detr_peer, monkeypatch):
    model, buffer = vk.load(detr_peer[0]), np.zeros((40, 40, 3), np.uint8)

    def frames():
        for shade in 0, 80, 160, 240:
            buffer[:] = shade
            yield buffer

    wanted = [model.predict(frame, threshold=0, image_size=32) for frame in frames()]
    for room in 0, 3 * buffer.nbytes, 1 << 20:
        monkeypatch.setattr(reader, "MOST_BYTES", room)
        assert list(model.predict_many(frames(), threshold=0, image_size=32, batch_size=2)) == wanted


@pytest.mark.parametrize("family", ["florence", "falcon"])
def test_each_name_costs_the_same_however_many_there_are(request, monkeypatch, family):
    model, looks = request.getfixturevalue(family), []
    monkeypatch.setattr(Ticket, "done", property(lambda x, real=Ticket.done.fget: looks.append(1) or real(x)))

    def cost(names):
        looks.clear()
        result = model.predict(Image.new("RGB", (32, 32)), ["cat"] * names, max_new_tokens=2, image_size=64)
        assert len(result.generations) == names
        return len(looks)

    assert cost(160) <= 11 * cost(16)
