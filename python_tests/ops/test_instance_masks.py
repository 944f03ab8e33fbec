import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import example, given, settings
from hypothesis import strategies as st

from python_tests.accuracy import assert_accurate, assert_same_gradients, randn
from python_tests.backends import CUDA
from visionkern import ops, reference
from visionkern.ops.checks import FLOATS

dtypes, thresholds = st.sampled_from(FLOATS), st.sampled_from([0.5, 0.3, 0.999, 1e-9])


def resized(logits, size):
    return F.interpolate(logits.double()[:, None], size[::-1], mode="bilinear")[:, 0]


def assert_thresholded(masks, logits, size, threshold):
    """Only a pixel within float32's rounding of the threshold may go either way."""
    if masks.dtype == torch.uint8:
        bits = torch.from_numpy(np.unpackbits(masks.numpy(), axis=-1)).bool()
        assert bits.shape[2] - size[0] < 8 and not bits[..., size[0] :].any()
        masks = bits[..., : size[0]]
    exact, cut = resized(logits, size), math.log(threshold / (1 - threshold))
    sure = (exact - cut).abs() > 4 * torch.finfo(torch.float32).eps * resized(logits.abs(), size)
    assert masks.shape == exact.shape and masks.dtype == torch.bool
    assert torch.equal(masks[sure], (exact > cut)[sure])


@settings(max_examples=15)
@given(st.integers(0, 70), st.integers(0, 9), st.integers(0, 19), st.integers(0, 80), dtypes, st.booleans())
@example(24, 9, 16, 256, torch.float32, True)
@example(100, 3, 12, 72, torch.bfloat16, True)
@example(49, 5, 7, 33, torch.bfloat16, False)
@example(17, 9, 15, 72, torch.float16, True)
def test_logits_of_any_shape(kernels, instances, height, width, channels, dtype, aligned):
    tokens = randn(instances, channels, dtype=dtype, aligned=aligned)
    features = randn(height, width, channels, dtype=dtype, aligned=aligned)
    assert_accurate(ops.mask_logits, reference.mask_logits, tokens, features)


@pytest.mark.parametrize("instances", [3, 33])
def test_nan_and_infinity_stay_in_their_own_logits(kernels, dtype, instances):
    tokens, features = randn(instances, 8, dtype=dtype), randn(3, 5, 8, dtype=dtype)
    tokens[-1, 0], features[0, 1, 7], features[2, 4, 2] = math.nan, math.inf, math.nan
    torch.testing.assert_close(
        ops.mask_logits(tokens, features), reference.mask_logits(tokens, features), equal_nan=True
    )


def test_gradients():
    assert_same_gradients(ops.mask_logits, reference.mask_logits, randn(3, 7), randn(4, 5, 7))


def test_known_masks(backend):
    logits = torch.tensor([[[-1.0, 3]]])  # resized: -1, -1, -1, -0.2, 0.6, 1.4, 2.2, 3, 3, 3
    assert ops.binarize_masks(logits, (10, 1)).tolist() == [[[False] * 4 + [True] * 6]]
    assert ops.binarize_masks(logits, (10, 2), threshold=0.3, packed=True).tolist() == [[[0x1F, 0xC0]] * 2]
    assert ops.binarize_masks(logits * 1e3, (2, 1), threshold=0).all()
    assert not ops.binarize_masks(logits * 1e3, (2, 1), threshold=1).any()
    assert not ops.binarize_masks(0 * logits, (70, 3)).any()
    assert ops.binarize_masks(logits[:0], (9, 2), packed=True).shape == (0, 2, 2)


@settings(max_examples=25)
@given(
    st.tuples(st.integers(1, 2), st.integers(1, 20), st.integers(1, 150)),
    st.tuples(st.integers(1, 300), st.integers(1, 40)),
    thresholds,
    st.booleans(),
    dtypes,
)
@example((2, 7, 130), (130, 7), 0.5, True, torch.float32)
@example((1, 7, 130), (131, 7), 0.3, False, torch.float32)
@example((1, 140, 9), (8, 135), 0.3, False, torch.float16)
def test_noise_resized_either_way(kernels, shape, size, threshold, packed, dtype):
    logits = randn(*shape, dtype=dtype, aligned=False).add_(math.log(threshold / (1 - threshold)))
    masks = ops.binarize_masks(logits, size, threshold=threshold, packed=packed)
    assert_thresholded(masks, logits, size, threshold)


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("size", [(613, 131), (90, 20), (67, 9)])
def test_one_logit_is_seen_among_others_that_are_all_on_the_other_side(kernels, size, packed):
    count = 2 if kernels in CUDA else 30
    logits = torch.full((count, 20 * 90), -3.0).scatter(1, torch.randint(20 * 90, (count, 4)), 90)
    logits[::2] *= -1
    logits = logits.view(count, 20, 90)
    assert_thresholded(ops.binarize_masks(logits, size, threshold=0.3, packed=packed), logits, size, 0.3)


@pytest.mark.parametrize("size", [(160, 24), (40, 6), (20, 24)])
def test_nan_and_infinity_resize_as_in_torch(kernels, size):
    logits = torch.tensor([3.0, -3])[:, None, None].repeat(3, 6, 40)
    for pair, value in zip(logits.split(2), [math.nan, math.inf, -math.inf], strict=True):
        pair[:, 1, 1] = pair[:, 3, 20] = pair[:, -1, -1] = value
    assert torch.equal(ops.binarize_masks(logits, size), resized(logits, size) > 0)


@settings(max_examples=8)
@given(st.integers(0, 40), st.integers(1, 40), st.integers(1, 30), thresholds, st.booleans(), dtypes)
@example(200, 8, 5, 0.3, True, torch.bfloat16)  # more than one chunk
def test_decoding_any_shape(kernels, instances, channels, width, threshold, packed, dtype):
    # These sums are exact in float32.
    tokens = randn(instances, channels, dtype=dtype).copy_(torch.randint(-99, 99, (instances, channels)))
    features = randn(3, 5, channels, dtype=dtype).copy_(torch.randint(-99, 99, (3, 5, channels)))
    options = {"size": (width, 7), "threshold": threshold}
    masks = ops.decode_masks(tokens, features, **options, packed=packed)
    assert_thresholded(masks, reference.mask_logits(tokens.double(), features.double()), **options)


def test_a_logit_is_not_rounded_to_the_inputs_dtype(backend):
    tokens, features = torch.tensor([[256.0, 1]]), torch.tensor([[[1.0, 1], [-1, 0]]])  # 257 and -256
    assert ops.decode_masks(tokens.bfloat16(), features.bfloat16(), (1, 1)).item()


def test_results_do_not_depend_on_the_threads():
    tokens, features, before = torch.randn(30, 40), torch.randn(50, 60, 40), torch.get_num_threads()
    outcomes = []
    try:
        for threads in 1, 3:
            torch.set_num_threads(threads)
            outcomes.append([ops.decode_masks(x, features, (301, 200)) for x in (tokens, tokens[:3])])
    finally:
        torch.set_num_threads(before)
    assert all(map(torch.equal, *outcomes))


def test_matmuls_follow_autocast():
    tokens, features = torch.randn(3, 8), torch.randn(4, 5, 8)
    with torch.autocast("cpu", torch.bfloat16):
        logits, masks = ops.mask_logits(tokens, features), ops.decode_masks(tokens, features, (50, 40))
    assert torch.equal(logits, ops.mask_logits(tokens.bfloat16(), features.bfloat16()))
    assert torch.equal(masks, ops.decode_masks(tokens.bfloat16(), features.bfloat16(), (50, 40)))


def test_they_compile_as_one_graph():
    def everything(tokens, features, size):
        logits = ops.mask_logits(tokens, ops.fourier_encode(features, tokens[:2]))
        return logits, ops.binarize_masks(logits, size), ops.decode_masks(tokens, features, size, packed=True)

    compiled = torch.compile(everything, fullgraph=True, dynamic=True, backend="aot_eager")
    args = torch.randn(3, 4, requires_grad=True), torch.randn(5, 6, 4), (11, 9)
    torch.testing.assert_close(compiled(*args), everything(*args))


def test_mistakes_are_named():
    tokens, features = torch.zeros(2, 3), torch.zeros(4, 5, 3)
    for error, message, args, options in [
        (ValueError, r"features must have shape \[height, width, 3\]", (tokens, features.mT, (9, 9)), {}),
        (TypeError, "features must be torch.float32", (tokens, features.half(), (9, 9)), {}),
        (TypeError, "features must be a torch.Tensor", (tokens, features.numpy(), (9, 9)), {}),
        (ValueError, r"\(width, height\)", (tokens, features, 9), {}),
        (TypeError, "whole pixels", (tokens, features, (9.5, 9)), {}),
        (ValueError, "size must be 1 to", (tokens, features, (0, 9)), {}),
        (ValueError, "size must be 1 to", (tokens, features, (9, 2**31)), {}),
        (ValueError, "resize from", (tokens, features[:0], (9, 9)), {}),
        (ValueError, "up to 2.30", (tokens, features[:1, :1].expand(2**16, 2**16, 3), (9, 9)), {}),
        (ValueError, "probability", (tokens, features, (9, 9)), {"threshold": math.nan}),
    ]:
        with pytest.raises(error, match=message):
            ops.decode_masks(*args, **options)
    with pytest.raises(ValueError, match="logits must have shape"):
        ops.binarize_masks(tokens, (9, 9))
    assert ops.binarize_masks(features, np.array([9, 7])).shape == (4, 7, 9)
