"""The upsampler beside falcon-perception's AnyUp."""

import copy
import functools
from unittest import mock

import pytest
import torch
from falcon_perception import anyup as upstream
from torch.nn.attention.flex_attention import flex_attention

from python_tests.peers import anyup
from visionkern.nn import pixel_encoder
from visionkern.nn.upsampler import Upsampler
from visionkern.reference.upsampler import windows

BOTH_PATHS = False, True  # with gradients enabled, the plain modules run


@functools.cache
def peer(dtype=torch.float32):
    """The same weights in every dtype."""
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return anyup.make().bfloat16().half().to(dtype)


def loaded(dtype=torch.float32):
    with torch.device("meta"):
        module = Upsampler()
    module.load_state_dict(copy.deepcopy(peer(dtype).state_dict()), assign=True)
    return module.to(memory_format=torch.channels_last)


def inputs(canvas, cells, channels=16, dtype=torch.float32):
    image = torch.rand(canvas, canvas, 3) * 2 - 1
    image[canvas * 2 // 3 :] = 0  # padding
    return image, torch.randn(cells, cells, channels).to(dtype)


@torch.no_grad()
def assert_as_good_as_the_peer(module, image, features, side, crop, grads=(False,)):
    """Against AnyUp in float64, both outputs err at most twice as much as AnyUp in the same dtype."""
    dtype, tokens = features.dtype, torch.randn(3, features.shape[2]).to(features.dtype)
    exact, rough = (
        anyup.upsample(peer(kind), image, features.to(kind), side)[: crop[1], : crop[0]]
        for kind in (torch.float64, dtype)
    )
    for grad in grads:
        with torch.set_grad_enabled(grad):
            guide = module.guide(image, features, side, crop)
            out, logits = module(guide, features, side), module.logits(guide, features, side, tokens)
        assert [x.shape for x in guide] == [(crop[1], crop[0], 4, 32), (*features.shape[:2], 4, 32)]
        assert (out.dtype, logits.dtype) == (dtype, torch.float32)
        products = [(x @ tokens.to(x).T).movedim(2, 0) for x in (exact, rough)]
        for got, wanted, theirs in (out, exact, rough), (logits, *products):
            assert got.shape == wanted.shape
            floor = torch.finfo(dtype).eps * wanted.abs().max()
            assert (got - wanted).abs().max() <= 2 * (theirs - wanted).abs().max() + floor


@pytest.mark.parametrize(("ratio", "crop"), [(2, (12, 12)), (8, (48, 24)), (16, (80, 64))])
def test_matches_anyup(ratio, crop):
    assert_as_good_as_the_peer(loaded(), *inputs(96, 6), 6 * ratio, crop, BOTH_PATHS)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_matches_anyup_in_16_bits(dtype):
    assert_as_good_as_the_peer(loaded(dtype), *inputs(24, 3, dtype=dtype), 12, (7, 12), BOTH_PATHS)


def test_matches_anyup_on_every_back_end(backend):
    dtype = torch.bfloat16 if backend == "emulated_sm86" else torch.float32
    assert_as_good_as_the_peer(loaded(dtype), *inputs(8, 2, dtype=dtype), 4, (4, 3))


@pytest.mark.parametrize(
    ("canvas", "cells", "channels", "side"), [(5, 5, 256, 5), (30, 15, 8, 30), (18, 2, 4, 6)]
)
def test_matches_anyup_at_odd_sizes(canvas, cells, channels, side):
    assert_as_good_as_the_peer(loaded(), *inputs(canvas, cells, channels), side, (side - 1, 1))


def test_gradients_are_anyups():
    (image, features), module, theirs = inputs(16, 4), loaded(), peer(torch.float64)
    weights = torch.randn(8, 8, 16)
    ours = module(module.guide(image, features.requires_grad_(), 8, (8, 8)), features, 8)
    wanted = anyup.upsample(theirs, image, features.double(), 8)
    found = (
        torch.autograd.grad((out * weights).sum(), [features, *map(model.get_parameter, theirs.state_dict())])
        for out, model in ((ours, module), (wanted, theirs))
    )
    for got, exact in zip(*found, strict=True):
        torch.testing.assert_close(got, exact.float(), rtol=0, atol=1e-4 * float(exact.abs().max()))


@torch.no_grad()
def test_hooks_replacements_autocast_and_compilers_get_the_plain_modules():
    module, (image, features) = loaded(), inputs(8, 2)

    def run():
        guide = module.guide(image, features, 4, (3, 4))
        return module(guide, features, 4).float(), module.logits(guide, features, 4, features[0])

    with mock.patch.object(pixel_encoder, "_layers", wraps=pixel_encoder._layers) as fused:
        wanted = run()
        assert fused.call_count == 5
        with module.key_encoder[2].block[4].register_forward_hook(lambda *_: None):
            torch.testing.assert_close(run(), wanted)
        assert fused.call_count == 9
        with torch.autocast("cpu", torch.bfloat16):
            torch.testing.assert_close(run(), wanted, rtol=0.1, atol=0.1)
        module.aggregation[1].block[1] = torch.nn.ReLU()
        run()
        assert fused.call_count == 13
    torch.testing.assert_close(torch.compile(run, fullgraph=True, backend="eager")(), run())


@torch.inference_mode()
def test_inputs_are_untouched_and_no_tokens_give_no_logits():
    module, given = loaded(), inputs(8, 2)
    before = copy.deepcopy(given)
    guide = module.guide(*given, 8, (5, 3))
    assert module.logits(guide, given[1], 8, torch.zeros(0, 16)).shape == (0, 3, 5)
    torch.testing.assert_close(given, before, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("image", "features", "side", "crop", "said"),
    [
        ((3, 8, 8), (2, 2, 4), 4, (4, 4), "image must have shape"),
        ((8, 4, 3), (2, 2, 4), 4, (4, 4), "padded to a square"),
        ((8, 8, 3), (2, 2, 6), 4, (4, 4), "multiple of 4 channels"),
        ((8, 8, 3), (2, 2, 4), 6, (4, 4), "side must divide"),
        ((8, 8, 3), (1, 1, 4), 4, (4, 4), "at least 2"),
        ((8, 8, 3), (2, 2, 4), 4, (5, 4), "crop must be 1 to 4"),
    ],
)
def test_bad_sizes_are_named(image, features, side, crop, said):
    with torch.device("meta"), pytest.raises(ValueError, match=said):
        Upsampler().guide(torch.zeros(image), torch.zeros(features), side, crop)


def test_windows_are_anyups_at_every_size():
    for cells in range(1, 129):
        for side in range(2 * cells, 17 * cells, cells):
            wanted = upstream.window2d((cells, 1), (side, 1), 0.1)[:, 0, :2].tolist()
            assert windows(side, cells) == wanted


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@torch.no_grad()
def test_the_peers_banded_attention_is_flex_attention():
    args = peer(), *inputs(30, 15, 160), 30
    torch.testing.assert_close(anyup.upsample(*args), anyup.upsample(*args, flex_attention))
