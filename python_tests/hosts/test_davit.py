import logging

import peft
import pytest
import torch
from timm.models.davit import DaVit
from torch.autograd.functional import jacobian
from torch.nn.attention import SDPBackend, sdpa_kernel

import visionkern as vk

from ..peers.random_weights import randomise
from . import hosts
from .hosts import tower

WIDTHS = {"depths": (1, 2), "embed_dims": (32, 64), "num_heads": (1, 2), "num_classes": 0, "global_pool": ""}
TIMM = {
    "imagenet": {},
    "florence": {"window_size": 12, "down_kernel_size": 3, "channel_attn_v2": True, "named_blocks": True},
    "activated": {"cpe_act": True, "qkv_bias": False},
}


@pytest.fixture(params=["transformers", *TIMM])
def host(request):
    if request.param == "transformers":
        return tower()
    return randomise(DaVit(**WIDTHS, **TIMM[request.param], drop_path_rate=0.3))


def running(batch):
    images = torch.randn(batch, 3, 101, 75)  # whole in no window and no stride

    def run(model):
        out = model(images)
        return getattr(out, "last_hidden_state", out)

    return run


@pytest.mark.parametrize("batch", [1, 3])
def test_outputs_are_the_hosts(host, batch, cpu_backend):
    hosts.assert_same_outputs(*hosts.pair(host), running(batch))


def test_our_kernels_do_the_work(host):
    calls = hosts.kernels_of(running(2), vk.accelerate(host))
    assert calls["window_attention"] == calls["channel_attention"] == 3
    assert not calls["aten::gelu"] or calls["conv_norm"] == 0  # a variant with an activated convolution


def test_training_and_new_weights(host):
    hosts.assert_trains_alike(*hosts.pair(host), running(3))


def test_a_pickle_is_the_hosts_and_a_copy_is_ours(host):
    hosts.assert_saves_as_the_host(*hosts.pair(host), running(1))


def test_a_hook_on_any_layer_still_acts(host):
    names = [
        name for name, _ in host.named_modules() if name.startswith(("convs.0.", "blocks.0.", "stages.0."))
    ]
    hosts.assert_hooks_fire(*hosts.pair(host), running(1), names)


def test_random_edits(host):
    hosts.assert_edits_act_alike(host, running(1))


def test_lora_added_afterwards(host):
    models = hosts.pair(host)
    for model in models:
        torch.manual_seed(2)
        targets = ["qkv", "fc1", "fc2"]
        peft.inject_adapter_in_model(peft.LoraConfig(target_modules=targets, init_lora_weights=False), model)
    hosts.assert_trains_alike(*models, running(2))


@pytest.mark.parametrize("how", ["autocast", "bfloat16"])
def test_narrow_precision_is_as_good_as_the_hosts(host, how):
    images = torch.randn(2, 3, 64, 64)

    def features(model, images):
        out = model(images)
        return getattr(out, "last_hidden_state", out)

    with torch.no_grad():
        exact, outputs = features(host, images), []
        for model in hosts.pair(host):
            with torch.autocast("cpu", enabled=how == "autocast"):
                outputs.append(features(*(x if how == "autocast" else x.bfloat16() for x in (model, images))))
    theirs, ours = ((out - exact).norm() for out in outputs)
    assert outputs[0].dtype == outputs[1].dtype and ours <= 2 * theirs


def test_hidden_states_are_captured_at_no_cost_in_kernels():
    host, ours = hosts.pair(tower())
    images = torch.randn(2, 3, 64, 64)
    with torch.no_grad():
        states = [model(images, output_hidden_states=True).hidden_states for model in (ours, host)]
    for both in zip(*states, strict=True):
        hosts.assert_close(*both)
    assert hosts.kernels_of(lambda model: model(images), ours)["window_attention"] == 3


def test_a_whole_florence_generates_the_same(florence_peer, photos):
    host, ours = hosts.pair(florence_peer[1])
    inputs = florence_peer[2](images=photos[0], text="<OD>", return_tensors="pt")
    assert torch.equal(*(model.generate(**inputs, max_new_tokens=12) for model in (host, ours)))


def test_an_export_holds_none_of_our_ops():
    model = vk.accelerate(randomise(DaVit(**WIDTHS)))
    with torch.no_grad():
        assert "visionkern." not in str(torch.export.export(model, (torch.randn(1, 3, 64, 64),)).graph)


def test_it_logs_once_and_leaves_other_instances_alone(caplog):
    model, other = tower(), tower()
    parameters = list(model.parameters())
    with caplog.at_level(logging.INFO, "visionkern"):
        assert vk.accelerate(vk.accelerate(model)) is model
    assert len(caplog.messages) == 1 and "3 Florence2VisionSpatialBlock" in caplog.messages[0]
    assert all(a is b for a, b in zip(parameters, model.parameters(), strict=True))
    assert not hosts.kernels_of(running(1), other)["window_attention"]


def test_what_it_cannot_take():
    with pytest.warns(UserWarning, match="nothing in this ReLU"):
        vk.accelerate(torch.nn.ReLU())
    with pytest.raises(TypeError, match="not str"):
        vk.accelerate("florence-2-base")


def test_transforms_of_gradients_are_the_hosts():
    images, results = torch.randn(1, 3, 128, 128), []
    for model in hosts.pair(randomise(DaVit(**WIDTHS))):
        with sdpa_kernel(SDPBackend.MATH):
            tangent = torch.func.jvp(model, (images,), (images.flip(2),))[1]
            rows = jacobian(lambda x, model=model: model(x)[0, :2, 0, 0], images, vectorize=True)
        results.append((tangent, rows))
    for theirs, ours in zip(*results, strict=True):
        hosts.assert_close(ours, theirs)
