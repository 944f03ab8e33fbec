"""Whatever is done to `model.module` reaches the answer, with warm caches and no `clear_cache`."""

import copy
import gc
import os
import threading
from collections import Counter
from contextlib import ExitStack
from dataclasses import make_dataclass
from unittest import mock

import pytest
import torch
from PIL import Image
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef

import visionkern as vk
from python_tests import edits
from visionkern.engine.search import Search
from visionkern.models.dq_detr.predictor import DqDetrPredictor
from visionkern.models.florence2.bart import Bart
from visionkern.ops.processors import Cpu

ROUNDS = int(os.environ.get("EDIT_ROUNDS", "1"))  # of every edit, for each family
BRIEF = {"min_new_tokens": 4, "max_new_tokens": 4}
FAMILIES = ["florence", "falcon", "ocr", "yolo-1", "yolo-2", "detr", "dq", "cpt"]


@pytest.fixture(params=FAMILIES)
def family(request, photos):
    """A model, and a function that gives a model's answer as numbers."""
    get, name = request.getfixturevalue, request.param
    prompt, options = None, {"image_size": 64}
    if name in ("florence", "cpt"):
        model = vk.load(get("florence_peer")[0])
        if name == "cpt":
            model, prompt = vk.cpt.CPT(vk.cpt.Florence2Scorer(model, image_size=64)), "the cat"
        options = options | BRIEF if name == "florence" else {"regions": [[0, 0, 30, 30], [20, 20, 60, 40]]}
    elif name == "falcon":
        model, prompt = vk.load(get("falcon_peers")["perception"][0]), "cat"
        options = {"image_size": 32, "min_image_size": 32, "task": "segment", "upsample_ratio": 2}
        options |= {"min_new_tokens": 9, "max_new_tokens": 9}
    elif name == "ocr":
        model, options = vk.load(get("falcon_peers")["ocr"][0]), options | BRIEF
    elif name.startswith("yolo"):
        model = vk.load(get("yolo_files")[int(name[-1])])
        options |= {"threshold": 0, "iou_threshold": 1, "embeddings": True}
    elif name == "detr":
        model, options = vk.load(get("detr_peer")[0]), options | {"threshold": 0}
    else:
        model = DqDetrPredictor.warm_started(str(get("detr_peer")[0]), str(get("roberta_peer")[0]))
        for parameter in (x for x in model.module.parameters() if not x.any()):
            parameter.data.normal_(0, 0.05)
        prompt, options = ["cat", "dog"], options | {"threshold": 0}
    image = photos[1].resize((64, 48), Image.Resampling.BOX)

    def answer(model):
        with mock.patch.object(Search, "follow", autospec=True, side_effect=Search.follow) as follow:
            result = model.predict(image, prompt, **options)
        # Sorted, since near ties may come in either order.
        found = [x.sort(0).values for x in (result.boxes, result.scores, result.embeddings) if x is not None]
        found += [result.masks.dense().float().mean()] if result.masks else []
        return [*found, torch.tensor([call.args[1][0][0] for call in follow.call_args_list])]

    return model, answer


def test_random_edits_give_the_reference_back_ends_answer(family):
    (pristine, answer), mattered = family, 0
    everything = list(edits.EDITS) * ROUNDS
    for first in range(0, len(everything), 3):
        ours, plain = copy.deepcopy(pristine), copy.deepcopy(pristine)
        with ExitStack() as stack:
            # The last of the list come first, as a hook or a foreign layer turns the caches off.
            for seed in reversed(range(first, min(first + 3, len(everything)))):
                before = [answer(ours) for _ in range(2)][1]
                what = edits.edit_alike([ours.module, plain.module], everything[seed], seed, stack)
                plain.clear_cache()
                with vk.ops.backend.use("reference"):
                    wanted = answer(plain)
                for _ in range(2):
                    torch.testing.assert_close(answer(ours), wanted, rtol=1e-3, atol=1e-3, msg=what)
                mattered += not all(
                    a.shape == b.shape and a.allclose(b) for a, b in zip(before, wanted, strict=True)
                )
    assert mattered >= len(everything) // 2


def test_a_hook_on_any_layer_fires(family):
    model, answer = family
    for _ in range(3):
        answer(model)
    fired, layers = Counter(), dict(model.module.named_modules())
    for name, layer in layers.items():
        layer.register_forward_hook(lambda *_, name=name: fired.update([name]))
    answer(model)
    silent = {name for name, layer in layers.items() if not (fired[name] or isinstance(layer, nn.ModuleList))}
    # CPT reads one token's logits, so it calls the parts of these.
    assert silent == ({"model", "model.language_model"} if model.family == "CPT" else set())


@pytest.mark.parametrize("name", ["florence", "falcon"])
def test_a_decoder_layers_hook_fires_for_every_token(request, photos, name):
    model, calls = copy.deepcopy(request.getfixturevalue(name)), []
    stack = model.module.language_model.decoder if name == "florence" else model.module
    stack.layers[0].register_forward_hook(lambda *_: calls.append(1))
    model.predict(photos[0], "cat", image_size=64, min_new_tokens=12, max_new_tokens=12)
    assert len(calls) == (12 if name == "florence" else 14)  # Falcon's image and prompt pass through it too


def test_other_threads_see_no_change_of_training_mode(family):
    model, answer = family
    wanted, seen = answer(model), []
    model.module.train()
    buffers = [x.clone() for x in model.module.buffers()]

    def look(layer, *_):
        other = threading.Thread(target=lambda: seen.append([x.training for x in model.module.modules()]))
        other.start()
        other.join()
        assert not layer.training

    first = next(x for x in model.module.modules() if isinstance(x, nn.Conv2d | nn.Linear))
    first.register_forward_hook(look)
    torch.testing.assert_close(answer(model), wanted, rtol=1e-3, atol=1e-3)
    assert seen and all(flag is True for flags in seen for flag in flags)
    assert all(map(torch.equal, buffers, model.module.buffers())) and "training" not in vars(nn.Module)


@pytest.mark.parametrize("name", ["florence", "falcon"])
def test_an_edit_of_a_hooked_layer_reaches_the_results_under_way(request, photos, name):
    model, options = copy.deepcopy(request.getfixturevalue(name)), {"image_size": 64, **BRIEF}
    norm = (
        model.module.language_model.decoder.layernorm_embedding if name == "florence" else model.module.norm
    )
    norm.register_forward_hook(lambda *_: None)
    results = model.predict_many([photos[0]] * 3, "cat", **options)
    first, norm.eps = next(results), -1e4  # which makes every state NaN
    assert first.generations
    with pytest.raises(FloatingPointError):
        next(results)


@pytest.mark.parametrize("name", ["florence", "falcon"])
def test_what_a_hook_keeps_of_a_step_stays_as_it_was(request, photos, name):
    model, kept = copy.deepcopy(request.getfixturevalue(name)), []

    def keep(_, inputs, output):
        kept.extend((x, x.clone()) for x in (*inputs, output) if torch.is_tensor(x))

    for layer in model.module.modules():
        if layer is model.module or isinstance(layer, nn.Embedding):
            layer.register_forward_hook(keep)
    model.predict(photos[0], "cat", image_size=64, **BRIEF)
    assert kept and all(torch.equal(*pair) for pair in kept)


def test_a_new_thread_count_reaches_every_kernel(family, monkeypatch):
    (model, answer), threads = family, set()
    real = Cpu.bind

    def bind(*args):
        call = real(*args)
        return lambda: threads.add(call.args[0]) or call()

    monkeypatch.setattr(Cpu, "bind", bind)
    torch.set_num_threads(2)
    for _ in range(3):
        answer(model)
    torch.set_num_threads(1)
    threads.clear()
    answer(model)
    assert threads == {1}


def test_clear_cache_frees_weights_that_were_replaced(family):
    model, answer = family
    for _ in range(3):
        answer(model)
    old = [StorageWeakRef(x.untyped_storage()) for x in model.module.parameters() if x.ndim > 1]
    model.module.to(torch.bfloat16)
    model.clear_cache()
    gc.collect()
    assert all(each.expired() for each in old)


def with_slots(layer):
    layer.note = make_dataclass("Note", ["text"], slots=True)("kept")
    return layer


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
@pytest.mark.parametrize("edit", [torch.jit.script, with_slots])
def test_layers_of_unusual_kinds_change_nothing(family, edit):
    (model, answer), wanted = family, family[1](family[0])
    name, layer = next(x for x in model.module.named_modules() if type(x[1]) is nn.Linear)
    model.module.set_submodule(name, edit(layer))
    torch.testing.assert_close(answer(model), wanted, rtol=1e-3, atol=1e-3)


def test_a_patch_of_any_method_reaches_the_answer(family, monkeypatch):
    model, answer = family
    for _ in range(3):
        answer(model)
    monkeypatch.setattr(nn.Conv2d, "_conv_forward", lambda *x, real=nn.Conv2d._conv_forward: 0.5 * real(*x))
    monkeypatch.setattr(Bart, "logits", lambda *x, real=Bart.logits: -real(*x))
    found, plain = answer(model), copy.deepcopy(model)
    with vk.ops.backend.use("reference"):
        torch.testing.assert_close(found, answer(plain), rtol=1e-3, atol=1e-3)


def test_a_hook_that_predicts_with_its_own_model_is_refused(florence, photos):
    model = copy.deepcopy(florence)
    model.module.register_forward_hook(lambda *_: model.predict(photos[0], image_size=64, **BRIEF))
    with pytest.raises(RuntimeError, match="load a second one"):
        model.predict(photos[0], image_size=64, **BRIEF)


def test_float64_is_refused_by_name(falcon, photos):
    model = copy.deepcopy(falcon)
    model.module.double()
    with pytest.raises(TypeError, match="float64"):
        model.predict(photos[0], "cat", image_size=64, **BRIEF)


@pytest.mark.filterwarnings("ignore:Sparse CSR")
def test_a_sparse_weight_takes_the_plain_path(detr_peer, photos):
    model = vk.load(detr_peer[0])
    wanted, layer = model.encode(photos[0], image_size=64).features, model.module.encoder[0].fc1
    layer.weight = nn.Parameter(layer.weight.detach().to_sparse_csr())
    torch.testing.assert_close(model.encode(photos[0], image_size=64).features, wanted, rtol=0, atol=1e-4)
