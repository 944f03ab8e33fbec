"""Batches on a GPU give what single calls give on a CPU, in order, whatever goes wrong beside them."""

import copy
import threading
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import visionkern as vk
from python_tests.backends import GPUS, STAND_IN, arranged_for_a_gpu
from visionkern.apps.server.dispatcher import Dispatcher, Job
from visionkern.data.images import DeviceImage, to_tensor
from visionkern.engine.batch import Batch
from visionkern.engine.budget import Budget
from visionkern.engine.pages import CacheLayout
from visionkern.models import frames, pipeline, steps
from visionkern.ops import backend
from visionkern.runtime.device import default_batch_size

SIDES = st.tuples(st.integers(1, 60), st.integers(1, 60))
SIZES = [(120, 80), (80, 120), (118, 90), (120, 66), (100, 100)]


@pytest.fixture(params=["arranged", *GPUS])
def gpu(request):
    real = request.param == "cuda" and not STAND_IN
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False) if real else arranged_for_a_gpu():
        yield "cuda" if real else "cpu"


def on(model, device):
    model.module.to(device)
    return model


def assert_alike(found, wanted):
    assert len(found) == len(wanted)
    for ours, theirs in zip(found, wanted, strict=True):
        assert ours.size == theirs.size
        for name, tolerance in (
            ("boxes", 0.02),
            ("scores", 1e-4),
        ):  # sorted, since near ties may come in any order
            pair = (getattr(each, name).sort(0).values for each in (ours, theirs))
            torch.testing.assert_close(*pair, rtol=0, atol=tolerance)


def batch_sizes(model, monkeypatch, most=None):
    """Of the passes from now on. A larger one than `most` runs out of memory."""
    sizes, real = [], model._start_batch

    def start(batch, plan):
        sizes.append(len(batch))
        if most is not None and len(batch) > most:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return real(batch, plan)

    monkeypatch.setattr(model, "_start_batch", start)
    return sizes


def test_a_detectors_batches_equal_single_calls(gpu, detector, photos, monkeypatch):
    (model, prompt, options), images = detector, [photos[i % 2].resize(x) for i, x in enumerate(SIZES)]
    with backend.use("reference"):
        wanted = [model.predict(image, prompt, **options) for image in images]
    sizes = batch_sizes(on(model, gpu), monkeypatch)
    tensors = [torch.from_numpy(np.array(image)).to(gpu).movedim(2, 0) for image in images]
    mixed = [images[0], tensors[1] / 255, tensors[2].contiguous(), *tensors[3:]]
    for given_ in images, mixed, images:  # eager, recorded and replayed
        assert_alike(list(model.predict_many(given_, prompt, **options)), wanted)
    assert max(sizes) >= 2


def test_a_cpu_batches_small_images_of_one_size_unless_it_has_hooks(detector, photos, monkeypatch):
    (model, prompt, options), images = detector, [photos[i % 2].resize(SIZES[i // 3]) for i in range(4)]
    wanted, sizes = [model.predict(x, prompt, **options) for x in images], batch_sizes(model, monkeypatch)
    assert_alike(list(model.predict_many(images, prompt, batch_size=3, **options)), wanted)
    model.module.register_forward_hook(lambda *_: None)
    assert_alike(list(model.predict_many(images, prompt, **options)), wanted)
    assert sizes == [3, 1] + [1] * 4


def test_a_backbone_that_was_edited_gets_no_padding(gpu, detr_peer, photos):
    model, images = vk.load(detr_peer[0], device="cpu"), [photos[0].resize(x) for x in SIZES[2:4]]
    model.preprocessing = type(model.preprocessing)({"shortest_edge": 40}, 2)
    model.module.backbone.layer2[0].conv3.padding = 1, 1
    model.module.backbone.layer2[0].downsample[0].padding = 2, 2
    with backend.use("reference"):
        wanted = [model.predict(image, threshold=0) for image in images]
    assert_alike(list(on(model, gpu).predict_many(images, threshold=0)), wanted)


@pytest.mark.parametrize("family", ["florence", "falcon"])
def test_generated_batches_equal_single_calls(gpu, request, family, photos):
    peer = request.getfixturevalue("florence_peer" if family == "florence" else "falcon_peers")
    model = vk.load((peer if family == "florence" else peer["perception"])[0], device="cpu")
    options = {"image_size": 64, "max_new_tokens": 10}
    options |= {} if family == "florence" else {"min_image_size": 32, "task": "segment", "upsample_ratio": 2}
    images, prompts = (
        [photos[i % 2].resize(x) for i, x in enumerate(SIZES)],
        ["cat", "a red bus", ["dog", "cup"], "x", "y"],
    )
    with backend.use("reference"):
        wanted = [model.predict(*pair, **options) for pair in zip(images, prompts, strict=True)]
    images[2] = torch.from_numpy(np.array(images[2])).to(gpu).movedim(2, 0)
    found = list(on(model, gpu).predict_many(images, prompts=prompts, **options))
    for ours, theirs in zip(found, wanted, strict=True):
        assert [x.token_ids for x in ours.generations] == [x.token_ids for x in theirs.generations]
        assert not theirs.masks or (ours.masks.dense() != theirs.masks.dense()).float().mean() < 1e-3
    assert_alike(found, wanted)


@pytest.fixture
def yolo(gpu, yolo_files):
    return vk.load(yolo_files[2], device=gpu, dtype="float32")


SMALL = {"image_size": 32, "threshold": 0, "max_detections": 3}


def shades(count):
    return [np.full((32, 32, 3), 20 * i, np.uint8) for i in range(count)]


def test_a_batch_that_runs_out_of_memory_is_halved_for_a_while(yolo, monkeypatch):
    monkeypatch.setattr(steps, "_CRAMPED_PASSES", 6)
    wanted, sizes = list(yolo.predict_many(shades(8), **SMALL)), batch_sizes(yolo, monkeypatch, 2)
    assert_alike(list(yolo.predict_many(shades(8), **SMALL)), wanted)
    assert sizes == [8, 4, 2, 2, 2, 2]
    for count in 4, 3:
        list(yolo.predict_many(shades(count), **SMALL))
    assert sizes[6:9] == [2, 2, 3]
    batch_sizes(yolo, monkeypatch, 0)
    with pytest.raises(torch.OutOfMemoryError):
        list(yolo.predict_many(shades(2), on_error="record", **SMALL))
    assert not yolo._cramped[1]


def test_tensors_that_the_caller_holds_leave_room_for_the_next_window(yolo, monkeypatch):
    tensors = [torch.from_numpy(x).movedim(2, 0).to(yolo.device) for x in shades(8)]
    monkeypatch.setattr(pipeline.reader, "MOST_BYTES", 3 * tensors[0].nbytes)
    sizes = batch_sizes(yolo, monkeypatch)
    next(yolo.predict_many(tensors, **SMALL))
    assert sizes == [3, 3]


def test_a_bad_image_in_a_batch_fails_in_its_turn(yolo, tmp_path):
    (bad := tmp_path / "bad.png").write_bytes(b"no picture")
    images = [*shades(2), bad, torch.full((3, 8, 8), 9.0, device=yolo.device), *shades(1)]
    for source in list, iter:
        found = list(yolo.predict_many(source(images), on_error="record", **SMALL))
        assert [bool(each.error) for each in found] == [False, False, True, True, False]
        assert found[2].error.startswith(str(bad)) and "0 to 1" in found[3].error
    results = yolo.predict_many(images, **SMALL)
    assert_alike([next(results), next(results)], found[:2])
    with pytest.raises(ValueError, match=r"bad\.png"):
        next(results)


def test_the_next_window_starts_before_the_last_is_awaited(yolo, monkeypatch):
    sizes, results = batch_sizes(yolo, monkeypatch), yolo.predict_many(shades(10), batch_size=2, **SMALL)
    next(results)
    assert sizes == [2] * 4
    assert len(list(results)) == 9 and sizes == [2] * 5


def test_a_source_may_reuse_its_tensor_or_file(yolo, tmp_path):
    tensor, path = torch.zeros(3, 32, 32, dtype=torch.uint8, device=yolo.device), tmp_path / "frame.png"
    wanted = list(yolo.predict_many(shades(4), **SMALL))
    tensors = (tensor.fill_(int(x[0, 0, 0])) for x in shades(4))
    for source in tensors, (Image.fromarray(x).save(path) or path for x in shades(4)):
        assert_alike(list(yolo.predict_many(source, **SMALL)), wanted)


def test_readers_work_side_by_side_but_on_one_large_image_at_a_time(yolo, monkeypatch):
    busy, most, real = [], {}, steps.load_image

    def load(image, max_pixels):
        picture = real(image, max_pixels=max_pixels)
        busy.append(picture.size)
        threading.Event().wait(0.03)
        most[picture.size] = max(most.get(picture.size, 0), busy.count(picture.size))
        busy.remove(picture.size)
        return picture

    monkeypatch.setattr(steps, "load_image", load)
    monkeypatch.setattr(pipeline.reader, "_SMALL_PIXELS", 32 * 32)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 4)
    assert len(list(yolo.predict_many(shades(8) + [np.zeros((40, 40, 3), np.uint8)] * 4, **SMALL))) == 12
    assert most[32, 32] > 1 and most[40, 40] == 1


def test_the_server_batches_what_arrived_meanwhile(yolo, monkeypatch):
    wanted, call = list(yolo.predict_many(shades(4), **SMALL)), steps.Call(yolo, None, SMALL)
    sizes, dispatcher = batch_sizes(yolo, monkeypatch), Dispatcher(yolo)
    jobs, arrived, real = (
        [Job(call, None, call.prepare(x)) for x in shades(4)],
        threading.Event(),
        yolo._finish,
    )
    monkeypatch.setattr(yolo, "_finish", lambda *args: arrived.wait() and real(*args))
    dispatcher.submit(jobs[0])
    jobs[0].begun.result()
    for job in jobs[1:]:
        dispatcher.submit(job)
    arrived.set()
    dispatcher.close()
    assert_alike([job.done.result() for job in jobs], wanted)
    assert sizes == [1, 3]


@settings(max_examples=25)
@given(SIDES, st.lists(SIDES, min_size=1, max_size=2), st.sampled_from(Image.Resampling), st.booleans())
def test_a_canvas_has_pillows_pixels_wherever_it_is_resized(backend, size, sizes, resample, resident):
    pixels = np.random.default_rng(0).integers(0, 256, (*size[::-1], 3), np.uint8)
    look, cpu = frames.Look(resample, (0.4, 0.5, 0.6), (0.2, 0.3, 0.25)), torch.device("cpu")
    image = Image.fromarray(pixels)
    framed = frames.frame(DeviceImage(torch.from_numpy(pixels)) if resident else image, sizes, look, cpu)
    wanted = to_tensor(image.resize(sizes[0], resample), sizes[-1], resample, list(look.mean), list(look.std))
    assert frames.canvas([framed], (1, *sizes[-1][::-1]), torch.float32, cpu).movedim(3, 1).equal(wanted)


@pytest.mark.parametrize(
    ("gibibytes", "batch", "budget"), [(6, 8, 3), (15, 16, 6), (24, 32, 9.6), (80, 64, 32)]
)
def test_defaults_follow_the_card(monkeypatch, gibibytes, batch, budget):
    card, whole = torch.device("cuda", 1), gibibytes << 30
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(total_memory=whole))
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (whole, whole))
    for name in "memory_reserved", "memory_allocated":
        monkeypatch.setattr(torch.cuda, name, lambda _: 0)
    assert default_batch_size(card) == batch
    assert Budget(CacheLayout(1, 1, 1, 64, torch.float16, card), None).bytes == pytest.approx(budget * 2**30)


def test_a_decode_batch_that_runs_out_of_memory_goes_on_at_half_its_size(florence, photos, monkeypatch):
    model, options, real = copy.deepcopy(florence), {"image_size": 64, "max_new_tokens": 6}, Batch.advance
    names, sizes = list("abcdefgh"), []
    wanted = model.predict(photos[0], names, **options).generations

    def advance(batch):
        sizes.append(len(batch.runs))
        if len(batch.runs) > 2:
            raise torch.OutOfMemoryError("CUDA out of memory")
        real(batch)

    monkeypatch.setattr(Batch, "advance", advance)
    assert model.predict(photos[0], names, **options).generations == wanted
    assert sizes[:3] == [8, 4, 2] and max(sizes[3:]) == 2
