"""What a warm call on new images asks of a GPU: launches, waits, captures and memory."""

import numpy as np
import pytest
import torch

import visionkern as vk
from python_tests.backends import arranged_for_a_gpu
from python_tests.pretend import Pretend
from visionkern.engine.batch import Batch
from visionkern.engine.pages import PagePool
from visionkern.nn.upsampler import Upsampler

STEPS = 40
BRIEF = {"min_new_tokens": STEPS, "max_new_tokens": STEPS}


@pytest.fixture(autouse=True)
def arranged():
    with arranged_for_a_gpu():
        yield


def picture(seed, width, height):
    return np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)


def counted(model, call, monkeypatch, calls=1):
    """The most memory that three calls took, and the counts of the next. `call` takes a seed."""
    pretend, every = Pretend(model.module), []
    for seed in range(3 + calls):
        for kind, maker in ((PagePool, "__init__"), (Batch, "_use")) if seed == 1 else ():
            monkeypatch.setattr(
                kind, maker, lambda *_: pytest.fail("the engine's memory was allocated again")
            )
        with pretend.counting() as counts:
            call(seed, pretend)
        every.append(counts)
    assert not any(counts.captures for counts in every[3:])
    return max(counts.peak for counts in every[:3]), every[3:]


def test_a_detectors_batch_is_one_graph_and_one_wait(detector, monkeypatch):
    model, prompt, options = detector

    def call(seed, pretend):
        images = [picture(10 * seed + i, 124 - seed, 50 + i) for i in range(2)]
        if seed % 2:
            images = [pretend.put(torch.from_numpy(x.transpose(2, 0, 1).copy())) for x in images]
        assert len(list(model.predict_many(images, prompt, **options))) == 2

    peak, warm = counted(model, call, monkeypatch, 2)
    for counts in warm:
        assert (counts.graphs, counts.waits) == (1, {"download": 1})
        assert counts.launches.total() <= 20, counts.launches
        assert counts.peak <= peak  # so torch's allocator has the blocks already


@pytest.mark.parametrize("family", ["florence", "falcon", "masks", "few masks", "ocr"])
def test_generation_launches_one_graph_a_step_and_little_else(request, family, photos, monkeypatch):
    falcons = request.getfixturevalue("falcon_peers") if family != "florence" else {}
    prompt, options = "cat", {"image_size": 64, "min_image_size": 32, **BRIEF}
    if family == "florence":
        model, options = vk.load(request.getfixturevalue("florence_peer")[0]), {"image_size": 64, **BRIEF}
    elif family == "ocr":
        model, prompt = vk.load(falcons["ocr"][0]), None
    else:
        model = vk.load(falcons["perception"][0])
        options |= {"task": "segment", "upsample_ratio": 2} if "masks" in family else {}
        monkeypatch.setattr(Upsampler, "prefers_logits", lambda *_: family == "few masks")

    def call(seed, _):
        result = model.predict(np.array(photos[1].resize((101 + seed, 75))), prompt, **options)
        assert "masks" not in family or len(result.masks)

    peak, (counts,) = counted(model, call, monkeypatch)
    assert counts.steps == counts.step_launches == STEPS
    # Each look at the tokens is a copy, and is counted as a wait.
    assert counts.graphs + counts.launches.total() - STEPS // 8 <= 40, counts
    assert counts.waits.total() <= STEPS // 8 + 4, counts.waits
    assert counts.downloaded < 2048 * STEPS  # tokens, notes and masks, and no cache
    # What stays of an image comes out of the block that the engine reserved.
    assert counts.peak - peak <= model.engine._budget.beside_pool // 100


def test_a_full_cache_drops_images_and_sends_none_to_the_host(falcon_peers):
    model = vk.load(falcon_peers["perception"][0], memory=200_000)
    pretend, peaks = Pretend(model.module), []
    for seed in range(12):
        with pretend.counting() as counts:
            model.predict(picture(seed, 64, 64), "cat", image_size=64, min_image_size=32, max_new_tokens=2)
        peaks.append(counts.peak)
        assert seed == 0 or counts.downloaded < 4 << 10
    assert len(model.engine._contexts.kept) < 10 and peaks[-1] == peaks[-2]


def test_the_count_sees_what_a_gpu_would_wait_for():
    layer = torch.nn.Linear(2, 2)
    with torch.no_grad(), Pretend(layer).counting() as counts:
        y = layer(torch.from_numpy(np.ones((1, 2), np.float32))) + torch.arange(2) * 2
        y.tolist(), y[y > 0], torch.ones(3).sum().item()
    assert counts.waits.total() == 3
    assert {"aten::arange", "aten::mul.Tensor", "aten::add.Tensor"} < set(counts.launches)
