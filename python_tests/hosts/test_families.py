"""Tiny copies of the models that people accelerate."""

import copy

import peft
import pytest
import timm
import torch
import transformers as tf
from timm.models.swin_transformer import SwinTransformer

import visionkern as vk

from ..peers.random_weights import randomise
from . import hosts

pytestmark = pytest.mark.usefixtures("at_any_size")

_ENCODER = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
_SWIN = {"embed_dim": 16, "depths": [2, 2], "num_heads": [1, 2], "window_size": 4, "drop_path_rate": 0.3}
_RESNET = {"embedding_size": 16, "hidden_sizes": [64, 128], "depths": [2, 1]}
_DETR = {
    "d_model": 32,
    "encoder_layers": 1,
    "decoder_layers": 1,
    "encoder_ffn_dim": 64,
    "decoder_ffn_dim": 64,
}


def _deformable_detr():
    backbone = tf.ResNetConfig(**_RESNET, out_indices=[1, 2])
    config = tf.DeformableDetrConfig(backbone_config=backbone, **_DETR, num_feature_levels=2, num_queries=20)
    return tf.DeformableDetrModel(config)


def _timm_swin(**options):
    return SwinTransformer(
        (96, 64), embed_dim=16, depths=(2, 2), num_heads=(1, 2), drop_path_rate=0.3, **options
    )


# Each with the work that must be ours.
FAMILIES = {
    "swin": (lambda: tf.SwinModel(tf.SwinConfig(**_SWIN | {"window_size": 5})), {"window attention": 4}),
    "timm's swin": (lambda: _timm_swin(window_size=4), {"window attention": 4, "linear + gelu": 4}),
    "timm's swin, padded": (lambda: _timm_swin(window_size=5), {"window attention": 2}),
    "dinov2": (
        lambda: tf.Dinov2Model(tf.Dinov2Config(**_ENCODER, patch_size=8)),
        {"attention": 1, "linear + scale or norm + residual": 2},
    ),
    "resnet": (
        lambda: tf.ResNetModel(tf.ResNetConfig(**_RESNET)),
        {"convolution + scale or norm + residual + relu": 3, "max pool": 1},
    ),
    "convnext": (
        lambda: timm.create_model("convnext_atto", depths=(1, 1, 1, 1), conv_mlp=False),
        {"linear + gelu": 1},
    ),
    "deformable detr": (
        _deformable_detr,
        {"deformable attention": 2, "convolution + scale or norm + residual + relu": 3},
    ),
}


@pytest.fixture(params=FAMILIES)
def family(request):
    make, work = FAMILIES[request.param]
    return randomise(make()), work


def running(batch=2):
    images = torch.randn(batch, 3, 96, 64)

    def run(model):
        out = model(images.to(next(model.parameters()).dtype))
        return getattr(out, "last_hidden_state", out)

    return run


def test_outputs_are_the_hosts_and_the_work_is_ours(family):
    host, ours = hosts.pair(family[0])
    hosts.assert_same_outputs(host, ours, run := running())
    calls = hosts.ops_of(run, ours)
    assert all(calls[work] >= count for work, count in family[1].items()), calls
    hosts.assert_saves_as_the_host(host, ours, run)


def test_training_and_new_weights(family):
    hosts.assert_trains_alike(*hosts.pair(family[0]), running(4))


def test_bfloat16_is_as_good_as_the_hosts(family):
    with torch.no_grad():
        exact = (run := running())(family[0])
        theirs, ours = ((run(model.bfloat16()) - exact).norm() for model in hosts.pair(family[0]))
    assert ours <= 2 * theirs


@pytest.mark.parametrize("family", ["swin", "timm's swin", "resnet"], indirect=True)
def test_random_edits(family):
    hosts.assert_edits_act_alike(family[0], running(1))


@pytest.mark.parametrize("family", ["swin", "timm's swin"], indirect=True)
def test_a_hook_on_any_layer_and_lora_still_act(family):
    host, ours = hosts.pair(family[0])
    names = [
        name for name, layer in host.named_modules() if "0.blocks.1." in name and name[-9:] != "attention"
    ]
    hosts.assert_hooks_fire(host, ours, running(1), names)
    for model in host, ours:
        torch.manual_seed(2)
        config = peft.LoraConfig(target_modules=["qkv", "q_proj", "fc1"], init_lora_weights=False)
        peft.inject_adapter_in_model(config, model)
    hosts.assert_trains_alike(host, ours, running())


def test_swin_gives_its_attention_weights_and_saves_as_before(tmp_path):
    host, ours = hosts.pair(randomise(FAMILIES["swin"][0]()))
    images, outputs = torch.randn(1, 3, 96, 64), []
    for model in host, ours:
        model.set_attn_implementation("eager")
        with torch.no_grad():
            out = model(images, output_attentions=True, output_hidden_states=True)
        outputs.append((*out.attentions, *out.hidden_states))
    for theirs, mine in zip(*outputs, strict=True):
        hosts.assert_close(mine, theirs)
    ours.save_pretrained(tmp_path)
    hosts.assert_same_outputs(host, tf.AutoModel.from_pretrained(tmp_path), running())


def test_a_language_model_generates_the_same():
    config = tf.LlamaConfig(**_ENCODER, num_key_value_heads=1, intermediate_size=64, vocab_size=100)
    tokens = torch.randint(3, 100, (2, 40))
    options = {"attention_mask": (torch.arange(40) >= torch.tensor([[0], [7]])).long(), "max_new_tokens": 6}
    host, ours = hosts.pair(randomise(tf.LlamaForCausalLM(config)))
    assert torch.equal(*(model.generate(tokens, **options, pad_token_id=0) for model in (host, ours)))
    with torch.no_grad():
        assert "linear + silu" in str(vk.accelerate.report(ours, tokens))


@pytest.mark.parametrize("kind", ["int8", "float16"])
def test_a_quantised_language_model_stays_near(kind):
    sizes = _ENCODER | {"hidden_size": 64, "intermediate_size": 128, "vocab_size": 200}
    host = randomise(tf.LlamaForCausalLM(tf.LlamaConfig(**sizes, tie_word_embeddings=True)))
    ours, tokens = vk.accelerate(copy.deepcopy(host), quantize=kind), torch.randint(200, (2, 40))
    with torch.no_grad():
        wanted, got = (model(tokens).logits for model in (host, ours))
        assert 0 < (got - wanted).norm() < (0.06 if kind == "int8" else 0.003) * wanted.norm()
        assert f"{kind} linear" in str(vk.accelerate.report(ours, tokens))
        states = torch.randn(9, 64)
        for mine, theirs in zip(*(model.lm_head(states).topk(4) for model in (ours, host)), strict=True):
            torch.testing.assert_close(mine, theirs, rtol=1e-5 if kind == "int8" else 2e-3, atol=0)
    with pytest.raises(RuntimeError, match="no gradient"):
        ours(tokens)


def test_a_quantised_layer_still_has_a_weight_for_a_host_that_reads_it():
    layer = torch.nn.Linear(64, 64).requires_grad_(False)
    model = vk.accelerate(torch.nn.Sequential(layer, layer, torch.nn.Linear(64, 4)), quantize="int8")
    assert model[0] is model[1] is not layer and type(model[2]) is torch.nn.Linear
    assert (model[0].weight - layer.weight).norm() < 0.01 * layer.weight.norm()
    with pytest.raises(ValueError, match="not 'int4'"):
        vk.accelerate(model, quantize="int4")


@torch.no_grad()
def test_quantised_convolutions_join_runs_and_keep_the_hosts_layout():
    nn = torch.nn
    layers = nn.Conv2d(64, 64, 3, 2, 1), nn.BatchNorm2d(64), nn.ReLU(), nn.Conv2d(64, 96, 1, bias=False)
    host, x = nn.Sequential(*layers).eval(), torch.randn(2, 64, 13, 10)
    ours, wanted = vk.accelerate(copy.deepcopy(host), quantize="int8"), host(x)
    for got in ours(x), ours[3](ours[2](ours[1](ours[0](x)))), torch.compile(ours, backend="eager")(x):
        assert got.is_contiguous() and 0 < (got - wanted).norm() < 0.05 * wanted.norm()
    assert torch.equal(ours[0](x[0]), ours[0](x)[0])
    assert {row.layers for row in vk.accelerate.report(ours, x).swapped if "int8" in row.work} == {
        ("0",),
        ("3",),
    }
