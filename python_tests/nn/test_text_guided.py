"""YOLO-World's layers on their own. The model's tests compare them with ultralytics'."""

import pytest
import torch
import torch.nn.functional as F

import visionkern as vk
from python_tests.peers.random_weights import randomise


@pytest.mark.parametrize("texts", [(5, 24), (2, 5, 24)])
def test_a_csp_layer_infers_what_it_trains(backend, texts):
    layer = vk.nn.TextGuidedCSPLayer(20, 48, 24, depth=2, num_heads=3)
    x = torch.randn(2, 11, 13, 20)
    texts = torch.randn(texts)
    layer(x, texts)  # moves the norms' statistics
    wanted = layer.eval()(x, texts)
    with torch.no_grad():
        torch.testing.assert_close(layer(x, texts), wanted)
        torch.testing.assert_close(layer(x, texts.flip(-2)), wanted)
    assert wanted.shape == (2, 11, 13, 48)


def test_a_csp_layer_in_training_mode_keeps_learning_statistics():
    layer = vk.nn.TextGuidedCSPLayer(8, 16, 4)
    with torch.no_grad():
        layer(torch.randn(2, 4, 4, 8), torch.randn(3, 4))
    assert layer.attn.proj_conv.bn.num_batches_tracked == 1


def test_pooling_attention_is_softmax_attention_over_each_maps_maxima(backend):
    layer = vk.nn.ImagePoolingAttention([6, 10], 12, dim=16, num_heads=2)
    randomise(layer)
    maps, texts = [torch.randn(2, 7, 5, 6), torch.randn(2, 2, 1, 10)], torch.randn(4, 12)
    pooled = [
        F.adaptive_max_pool2d(conv(x.movedim(3, 1)), 3)
        for conv, x in zip(layer.projections, maps, strict=True)
    ]
    tokens = torch.cat(pooled, 2).flatten(2).mT
    operands = layer.query(texts).expand(2, -1, -1), layer.key(tokens), layer.value(tokens)
    attended = F.scaled_dot_product_attention(*(x.unflatten(2, (2, 8)).transpose(1, 2) for x in operands))
    torch.testing.assert_close(layer(maps, texts), texts + layer.proj(attended.transpose(1, 2).flatten(2)))


@pytest.mark.parametrize("use_batch_norm", [False, True])
@pytest.mark.parametrize("inputs", [6, 40])
def test_a_folded_head_gives_the_same_logits(use_batch_norm, inputs):
    head, conv = vk.nn.ContrastiveHead(16, use_batch_norm=use_batch_norm), torch.nn.Conv2d(inputs, 16, 1)
    x, texts = torch.randn(2, 3, 4, inputs), torch.randn(5, 16)
    embeddings = conv(x.movedim(3, 1)).movedim(1, 3)
    head(embeddings * 9 + 5, texts)
    weight, bias, spread, shift = head.eval().folded(conv, texts)
    got = F.linear(x, weight, bias)
    if spread is not None:
        got = got / F.linear(F.pad(x, (0, 1), value=1), spread).norm(dim=3, keepdim=True) + shift
    torch.testing.assert_close(got, head(embeddings, texts))


def test_bad_shapes_are_named():
    layer, x = vk.nn.TextGuidedCSPLayer(8, 16, 4), torch.randn(2, 4, 5, 8)
    with pytest.raises(ValueError, match=r"\[batch, height, width, 8\]"):
        layer(x.movedim(3, 1), torch.randn(3, 4))
    for shape in (3, 5), (0, 4), (3, 3, 4):
        with pytest.raises(ValueError, match="texts must have shape"):
            layer(x, torch.randn(shape))
    with pytest.raises(ValueError, match="3 heads"):
        vk.nn.TextGuidedCSPLayer(8, 16, num_heads=3)
    with pytest.raises(ValueError, match="takes 2 maps"):
        vk.nn.ImagePoolingAttention([8, 8], 4)([x], torch.randn(3, 4))
