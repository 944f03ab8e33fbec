import copy

import pytest
import timm
import torch
import torch.nn.functional as F
import transformers
from transformers.models.florence2 import modeling_florence2 as peer
from transformers.models.swin import modeling_swin

import visionkern as vk
from python_tests.peers.random_weights import randomise
from visionkern.nn import attention

DIMS, DEPTHS, HEADS = [32, 64, 96, 128], [1, 1, 2, 1], [1, 2, 3, 4]


def peer_config(**options):
    return transformers.Florence2VisionConfig(
        embed_dim=DIMS, depths=DEPTHS, num_heads=HEADS, num_groups=HEADS, **options
    )


def twin(ours, theirs):
    ours.load_state_dict(randomise(theirs).state_dict())
    return ours.eval(), theirs


def assert_close(got, wanted):
    torch.testing.assert_close(got, wanted, rtol=1e-4, atol=2e-5 * float(wanted.detach().abs().max()))


@pytest.mark.parametrize("inference", [False, True])
@pytest.mark.parametrize("shape", [(1, 3, 192, 192), (2, 3, 70, 100), (1, 3, 32, 32)])
def test_the_tower_is_transformers(backend, inference, shape):
    ours, theirs = twin(vk.nn.DaViT(DIMS, DEPTHS), peer.Florence2VisionBackbone(peer_config()))
    images = torch.randn(shape)
    with torch.set_grad_enabled(not inference):
        assert_close(ours(images), theirs(images).last_hidden_state.movedim(1, 3))


def test_the_tower_has_transformers_gradients():
    pair = twin(vk.nn.DaViT(DIMS, DEPTHS), peer.Florence2VisionBackbone(peer_config()))
    images, direction = torch.randn(2, 3, 70, 100), torch.randn(2, 3, 4, 128)
    (pair[0](images) * direction).sum().backward()
    (pair[1](images).last_hidden_state.movedim(1, 3) * direction).sum().backward()
    ours, theirs = (dict(tower.named_parameters()) for tower in pair)
    for name, parameter in ours.items():
        assert_close(parameter.grad, theirs[name].grad)


@pytest.mark.parametrize("bias", [False, True])
def test_window_attention_attends_to_the_padding(bias):
    ours, theirs = twin(
        vk.nn.WindowAttention(64, 2, 12, qkv_bias=bias),
        peer.Florence2VisionWindowAttention(peer_config(qkv_bias=bias, attn_implementation="sdpa"), 1),
    )
    x = torch.randn(2, 13, 7, 64)
    assert_close(ours(x), theirs(x).view(x.shape))


@pytest.mark.parametrize("shift", [0, 3])
@pytest.mark.parametrize("shape", [(2, 14, 14, 64), (1, 9, 19, 64), (1, 2, 5, 64)])
def test_window_attention_is_transformers_swin_with_its_gradients(shape, shift):
    block = randomise(modeling_swin.SwinLayer(transformers.SwinConfig(), 64, shape[1:3], 2, shift_size=shift))
    block.layernorm_before, block.mlp = torch.nn.Identity(), torch.nn.Threshold(torch.inf, 0)
    layer, x, direction = block.attention, torch.randn(shape, requires_grad=True), torch.randn(shape)
    table = layer.relative_position_bias.relative_position_bias_table
    qkv, bias = (layer.q_proj, layer.k_proj, layer.v_proj), attention.relative_bias(table, 7)
    ours = attention.attend_windows(
        qkv, layer.o_proj, x, 2, 7, x, shift=shift, bias=bias, scale=layer.scaling
    )
    theirs = block(x.flatten(1, 2), shape[1:3], always_partition=True)[0].view(shape)
    leaves = x, table, layer.k_proj.weight, layer.v_proj.bias
    found = [(y, *torch.autograd.grad(y, leaves, direction)) for y in (ours, theirs)]
    for got, wanted in zip(*found, strict=True):
        assert_close(got, wanted)


@pytest.mark.parametrize(("size", "shift"), [(7, 0), (7, 3), (12, 6)])
def test_window_attention_loads_timms_swin(size, shift):
    x = torch.randn(2, 2 * size, 3 * size, 64)
    block = timm.models.swin_transformer.SwinTransformerBlock(64, x.shape[1:3], 2, None, size, shift)
    layer, _ = twin(vk.nn.WindowAttention(64, 2, size, shift=shift, relative_position_bias=True), block.attn)
    with torch.no_grad():
        assert_close(layer(x), block._attn(x))


@pytest.mark.parametrize("shape", [(2, 50, 64), (1, 500, 64)])  # the long one is folded into one product
def test_channel_attention_with_a_fixed_scale_is_timms(shape):
    ours, theirs = twin(
        vk.nn.ChannelAttention(64, 2, softmax_scale=32**-0.5),
        timm.models.davit.ChannelAttentionV2(64, 2, dynamic_scale=False),
    )
    x = torch.randn(shape) * 0.5 + 0.1
    with torch.no_grad():
        assert_close(ours(x), theirs(x))


@torch.no_grad()
def test_folded_channel_attention_survives_a_large_mean():
    layer, x = vk.nn.ChannelAttention(64, 2), torch.randn(1, 4000, 64) + 100
    layer.qkv.weight -= layer.qkv.weight.mean(1, keepdim=True)
    q, k, v = copy.deepcopy(layer.qkv).double()(x.double()).view(1, -1, 3, 2, 32).unbind(2)
    assert_close(layer(x), layer.proj(vk.reference.channel_attention(q, k, v).flatten(2).float()))


def test_hybrid_attention_is_causal_sdpa_with_shared_heads():
    layer, x = vk.nn.HybridAttention(24, 4, num_kv_heads=2, head_dim=10, bias=False), torch.randn(9, 24)
    q, k, v = (part.view(1, 9, -1, 10).transpose(1, 2) for part in layer.qkv(x).split([40, 20, 20], 1))
    wanted = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)[0].transpose(0, 1)
    assert_close(layer(x, vk.masks.hybrid(torch.zeros(9).bool())), layer.proj(wanted.flatten(1)))


def test_location_quantizer():
    quantizer = vk.nn.LocationQuantizer(first_token=50269)
    tokens = quantizer(torch.tensor([[33.6, 160.56, 640, 0]]), (640, 480))
    assert (tokens - 50269).tolist() == [[52, 334, 999, 0]]
    assert_close(quantizer.dequantize(tokens, (640, 480)), torch.tensor([[33.6, 160.56, 639.68, 0.24]]))
    with pytest.raises(ValueError, match="rule must be"):
        vk.nn.LocationQuantizer(rule="nearest")


@pytest.fixture
def block():
    return randomise(vk.nn.DaViTBlock(32, 1, 4))


def test_inference_never_uses_stale_weights(block):
    x = torch.randn(1, 9, 9, 32)
    with torch.no_grad():
        before = block(x)
    block(x).square().mean().backward()
    torch.optim.SGD(block.parameters(), 0.01).step()
    with torch.no_grad():
        after = block(x)
    assert not torch.allclose(before, after, atol=1e-3)
    assert_close(after, block(x))


def test_hooks_and_replaced_layers_are_called(block):
    x, seen = torch.randn(1, 9, 9, 32), []
    block.channel_block.ffn.fc1 = torch.nn.Sequential(block.channel_block.ffn.fc1, torch.nn.Tanh())
    for layer in block.spatial_block.norm1, block.channel_block.channel_attn.qkv:
        layer.register_forward_hook(lambda module, inputs, output: seen.append(module) or output * 2)
    block.spatial_block.norm2.forward = torch.tanh  # as offloading libraries wrap a layer
    with torch.no_grad():
        inferred = block(x)
    assert len(seen) == 2
    assert_close(inferred, block(x))


def test_drop_path_drops_whole_images_in_training_only():
    block = vk.nn.DaViTBlock(32, 1, 4, drop_path=(0.5, 0.0))
    x = torch.randn(1, 4, 4, 32).expand(64, -1, -1, -1)

    def outcomes():
        return len(block(x)[:, 0, 0, 0].round(decimals=3).unique())

    assert outcomes() == 4
    block.eval()
    assert outcomes() == 1


@torch.no_grad()
def test_compiled_autocast_and_narrow_blocks_agree(block):
    x = torch.randn(1, 9, 9, 32)
    wanted = block(x)
    assert_close(torch.compile(block, fullgraph=True, backend="aot_eager")(x), wanted)
    with torch.autocast("cpu", torch.bfloat16):
        cast = block(x)
    for narrow in cast, copy.deepcopy(block).bfloat16()(x.bfloat16()):
        assert (narrow - wanted).norm() < 8 * torch.finfo(torch.bfloat16).eps * wanted.norm()


def test_mistakes_are_named():
    with pytest.raises(ValueError, match="3 heads or groups do not divide a width of 32"):
        vk.nn.WindowAttention(32, 3, 4)
    with pytest.raises(ValueError, match="shift must be 0 to 3"):
        vk.nn.WindowAttention(32, 1, 4, shift=4)
    with pytest.raises(ValueError, match="num_kv_heads must divide"):
        vk.nn.HybridAttention(32, 4, num_kv_heads=3)
    with pytest.raises(ValueError, match=r"\[batch, tokens, 32\], not \[5, 32\]"):
        vk.nn.ChannelAttention(32, 1)(torch.zeros(5, 32))
