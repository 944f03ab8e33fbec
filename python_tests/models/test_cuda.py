"""Whole models on the CUDA kernels: in the emulator, and on a GPU if there is one."""

import copy

import pytest
import torch

import visionkern as vk
from python_tests.peers import florence2 as peer
from visionkern.engine.sampling import Sampler
from visionkern.models import load

real_default_device = load.default_device


def tokens(result):
    return [generation.token_ids for generation in result.generations]


@pytest.mark.parametrize("options", [{}, {"num_beams": 1, "no_repeat_ngram_size": 0}])
def test_florence2_gives_transformers_tokens(gpu, florence_peer, photos, options):
    options = options | {"max_new_tokens": 20}
    model = vk.load(florence_peer[0], device=gpu, dtype="float32")
    wanted = peer.generate(*florence_peer[1:], photos[0], "<CAPTION>", **options)
    assert tokens(model.predict(photos[0], task="caption", **options)) == [wanted]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_narrow_florence2_errs_no_more_than_twice_transformers(
    gpu, florence_peer, photos, dtype, monkeypatch
):
    """Tokens may part at a near-tie, so each step's logits along our own answer are compared."""
    folder, theirs, processor = florence_peer
    steps, draw = [], Sampler.draw
    monkeypatch.setattr(Sampler, "draw", lambda *args: steps.append(args[1].float().cpu()) or draw(*args))
    options = {"do_sample": True, "seed": 0, "num_beams": 1, "min_new_tokens": 30, "max_new_tokens": 30}
    result = vk.load(folder, device=gpu, dtype=dtype).predict(photos[0], task="caption", **options)
    inputs = processor(images=photos[0], text="<CAPTION>", return_tensors="pt")
    inputs["decoder_input_ids"] = torch.tensor(tokens(result))[:, :-1]
    with torch.no_grad():
        exact = theirs(**inputs).logits[0]
        rough = copy.deepcopy(theirs).to(dtype)(**inputs.to(dtype=dtype)).logits[0]
    ours, peers = ((logits - exact)[exact.isfinite()].abs().mean() for logits in (torch.cat(steps), rough))
    assert ours < 2 * peers


def test_detr_gives_the_cpus_boxes_and_probabilities(gpu, detr_peer, photos):
    got = vk.load(detr_peer[0], device=gpu, dtype="float32").encode(photos[1], image_size=96)
    with vk.ops.backend.use("reference"):
        wanted = vk.load(detr_peer[0], device="cpu").encode(photos[1], image_size=96)
    torch.testing.assert_close(got.features, wanted.features, rtol=0, atol=1e-4)


def test_torchs_default_device_changes_nothing(florence_peer, detr_peer, photos):
    region = {"task": "segment", "region": (9, 9, 99, 99), "max_new_tokens": 20}
    for folder, options in (florence_peer[0], region), (detr_peer[0], {"threshold": 0}):
        wanted = vk.load(folder).predict(photos[0], **options)
        with torch.device("meta"):
            got = vk.load(folder).predict(photos[0], **options)
        assert got == wanted


def test_the_default_device_is_the_gpu_where_there_is_one(monkeypatch):
    for present, name in (True, "cuda"), (False, "cpu"):
        monkeypatch.setattr(torch.cuda, "is_available", lambda present=present: present)
        assert real_default_device() == name


def test_a_gpu_defaults_to_float16_and_returns_results_on_the_cpu(
    real_gpu, florence_peer, photos, monkeypatch
):
    monkeypatch.setattr(load, "default_device", real_default_device)
    model = vk.load(florence_peer[0])
    assert (model.device.type, model.dtype) == (real_gpu, torch.float16)
    assert model.predict(photos[0], max_new_tokens=20).boxes.is_cpu
