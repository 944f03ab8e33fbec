"""`quantize`. Rounding the weights beforehand leaves the kernels nothing to lose."""

import copy
import json

import pytest
import torch
from safetensors.torch import load_file, save_file

import visionkern as vk
from visionkern.models.falcon.decoder import FalconDecoder
from visionkern.models.load import build
from visionkern.models.source import identify
from visionkern.nn.quantized import Float16Linear, Int8Conv, Int8Linear
from visionkern.ops import int8


@pytest.fixture
def exact_inputs(monkeypatch):
    monkeypatch.setattr(int8, "can_round_inputs", lambda _: False)


@pytest.fixture(params=["florence2", "falcon", "detr", "yolo"])
def case(request):
    """A checkpoint, and the arguments of a prediction."""
    if request.param == "falcon":
        return request.getfixturevalue("falcon_peers")["perception"][0], {
            "prompt": ["cat", "dog"],
            "image_size": 96,
            "min_image_size": 64,
            "max_new_tokens": 7,
        }
    if request.param == "yolo":
        return request.getfixturevalue("yolo_files")[2], {
            "threshold": 0,
            "image_size": 96,
            "max_detections": 9,
        }
    if request.param == "detr":
        return request.getfixturevalue("detr_peer")[0], {"threshold": 0, "image_size": 192}
    return request.getfixturevalue("florence_peer")[0], {
        "task": "caption",
        "max_new_tokens": 8,
        "image_size": 64,
    }


def with_its_weights(source, quantised, **loading):
    plain = vk.load(source, **loading)
    for name, layer in quantised.module.named_modules():
        if isinstance(layer, Int8Linear) and not name.endswith(".screen"):  # whose best outputs are exact
            other, weight = plain.module.get_submodule(name), layer.weight
            error = int8.rotate((weight - other.weight.flatten(1)).float())
            assert error.abs().le(0.501 * layer.scale[:, None]).all()
            other.weight = torch.nn.Parameter(weight.view(other.weight.shape))
        if isinstance(layer, Int8Conv):
            other = plain.module.get_submodule(name)
            assert (layer.weight - other.weight).abs().le(0.501 * layer.scale[:, None, None, None]).all()
            other.weight = torch.nn.Parameter(layer.weight)
    return plain


def assert_same(got, wanted):
    assert [g.token_ids for g in got.generations or ()] == [g.token_ids for g in wanted.generations or ()]
    if got.scores is not None:
        torch.testing.assert_close(got.scores, wanted.scores, rtol=0, atol=1e-3)


def test_it_is_the_plain_model_with_rounded_weights(case, photos, exact_inputs):
    source, options = case
    model = vk.load(source, quantize="int8")
    assert model.quantize == "int8" and "int8" in repr(model)
    wanted = with_its_weights(source, model).predict(photos[0], **options)
    for each in model, model, copy.deepcopy(model):
        assert_same(each.predict(photos[0], **options), wanted)


def test_falcons_kv_cache_has_16_bits_under_int8(falcon_peers):
    models = (vk.load(falcon_peers["perception"][0], quantize=kind) for kind in (None, "float16", "int8"))
    dtypes = [FalconDecoder(model.module, ()).cache_layout().dtype for model in models]
    assert dtypes == [torch.float32, torch.float32, torch.float16]


def test_a_gpu_decodes_from_int8(florence_peer, photos, gpu):
    model, options = (
        vk.load(florence_peer[0], device=gpu, dtype="float32", quantize="int8"),
        {"image_size": 32},
    )
    plain = with_its_weights(florence_peer[0], model, device=gpu, dtype="float32")
    options |= {"task": "caption", "max_new_tokens": 4}
    assert_same(model.predict(photos[0], **options), plain.predict(photos[0], **options))


@torch.no_grad()
def test_rounded_inputs_stay_near(florence_peer, dtype):
    x, (plain, model) = (
        torch.randn(1, 3, 160, 160),
        (vk.load(florence_peer[0], quantize=q) for q in (None, "int8")),
    )
    first = [m.module.vision_tower for m in (plain, model)]
    wanted = first[0].blocks[0](first[0].convs[0](x.movedim(1, 3)))
    first[1].to(dtype)
    got = first[1].blocks[0](first[1].convs[0](x.movedim(1, 3).to(dtype)))
    assert 0 < (got - wanted).norm() < 0.08 * wanted.norm()


def test_what_it_cannot_do_is_refused(florence_peer, yolo_files):
    with pytest.raises(ValueError, match="must be 'int8', 'float16' or None"):
        vk.load(florence_peer[0], quantize="int4")
    with pytest.raises(ValueError, match="is for Florence-2 and Falcon"):
        vk.load(yolo_files[2], quantize="float16")
    model = vk.load(florence_peer[0], quantize="int8")
    with pytest.raises(ValueError, match="load it without quantize to tune"):
        vk.cpt.tune(vk.cpt.CPT(vk.cpt.Florence2Scorer(model)), [])
    with pytest.raises(RuntimeError, match="no gradient"):
        model.module.image_tokens(torch.rand(1, 3, 64, 64))


@pytest.mark.parametrize("case", ["florence2", "falcon"], indirect=True)
def test_float16_weights_change_no_bit_and_an_owner_gets_them_unasked(case, photos, tmp_path):
    (source, options), folder = case, str(tmp_path / "halved")
    plain = vk.load(source)
    plain.module.half().float()
    plain.save(folder)
    wanted = vk.load(folder).predict(photos[0], **options).to_dict()
    for model in vk.load(folder, quantize="float16"), build(identify(folder), frozen=True):
        assert any(isinstance(layer, Float16Linear) for layer in model.module.modules())
        assert model.predict(photos[0], **options).to_dict() == wanted
    inexact = build(identify(str(source)), frozen=True)
    assert not any(isinstance(layer, Float16Linear) for layer in inexact.module.modules())
    with pytest.raises(ValueError, match="pass dtype='float16'"):
        vk.load(folder, quantize="float16", dtype="bfloat16")


@torch.no_grad()
def test_rounded_maps_stay_near_and_can_be_folded(yolo_files, photos):
    plain, model = (vk.load(yolo_files[2], quantize=kind) for kind in (None, "int8"))
    folded, x = model.reparameterize(), torch.rand(2, 3, 64, 96)
    first, texts = [m.module.backbone[:3] for m in (plain, model, folded)], plain.embed(plain.vocabulary)
    wanted, got, again = (torch.nn.Sequential(*layers)(x.movedim(1, 3)) for layers in first)
    assert 0 < (got - wanted).norm() < 0.08 * wanted.norm() and (again - got).norm() < 0.01 * got.norm()
    assert folded.quantize == "int8" and folded.module(x)[1].shape == plain.module(x, texts)[1].shape


def test_it_is_saved_small_and_loads_with_the_same_bits(case, photos, tmp_path):
    source, options = case
    vk.load(source).save(tmp_path / "whole")
    models = [vk.load(source, quantize="int8")]
    if hasattr(models[0], "reparameterize"):
        models.append(models[0].reparameterize())
    elif "max_new_tokens" in options:
        models.append(vk.load(source, quantize="float16"))
    for model in models:
        model.save(tmp_path / "small")
        sizes = [(tmp_path / name / "model.safetensors").stat().st_size for name in ("small", "whole")]
        loaded = vk.load(tmp_path / "small")
        assert sizes[0] < sizes[1] and loaded.quantize == model.quantize
        assert loaded.predict(photos[0], **options).to_dict() == model.predict(photos[0], **options).to_dict()
    loaded.save(tmp_path / "small")
    assert (
        vk.load(tmp_path / "small", dtype="bfloat16").predict(photos[0], **options).size
        == loaded.predict(photos[0], **options).size
    )


def test_quantised_weights_never_replace_exact_ones(detr_peer, tmp_path):
    vk.load(detr_peer[0]).save(tmp_path)
    with pytest.raises(FileExistsError):
        vk.load(tmp_path, quantize="int8").save(tmp_path)
    assert vk.load(tmp_path).quantize is None
    vk.load(tmp_path, quantize="int8").save(tmp_path, overwrite=True)
    assert json.loads((tmp_path / "config.json").read_text())["visionkern_format_version"] == 2
    vk.load(detr_peer[0]).save(tmp_path)
    assert vk.load(tmp_path).quantize is None and not (tmp_path / "quantized.safetensors").exists()


def test_a_quantised_checkpoint_is_never_misread(florence_peer, tmp_path):
    vk.load(florence_peer[0], quantize="int8").save(tmp_path)
    with pytest.raises(ValueError, match="was saved in int8"):
        vk.load(tmp_path, quantize="float16")
    with pytest.raises(vk.CheckpointError, match="needs the model that it came from"):
        next(identify(str(tmp_path)).files.tensors())
    path = tmp_path / "quantized.safetensors"
    stored = {name: x.clone() for name, x in load_file(path).items()}
    for name in min(stored), next(x for x in stored if x.endswith("screen.levels")):
        for changed in (
            {name: stored[name][1:]},
            {name: stored[name].short()},
            {name: None},
            {"x.levels": stored[name].clone()},
        ):
            save_file({key: x for key, x in (stored | changed).items() if x is not None}, path)
            with pytest.raises(vk.CheckpointError, match="save the model again"):
                vk.load(tmp_path)
    path.unlink()
    with pytest.raises(vk.CheckpointError, match=r"quantized\.safetensors"):
        vk.load(tmp_path)
