import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from python_tests.accuracy import assert_accurate, assert_same_gradients, narrow_dtypes, randn
from visionkern import ops
from visionkern.ops import detection
from visionkern.reference import detection as reference

dtypes = st.just(torch.float32) | narrow_dtypes
sides, text_counts = st.integers(1, 9), st.sampled_from([1, 3, 8, 64, 65, 150])
few = settings(max_examples=15)


def surrounded(*shape, dtype=torch.float32):
    """A view of NaN to write into, and a check that nothing around it changed."""
    view = randn(*shape, dtype=dtype, aligned=False).fill_(torch.nan)
    return view, lambda: int((~view._base.isnan()).sum()) == view.numel()


@few
@given(dtypes, sides, sides, text_counts, st.sampled_from([1, 7, 32, 40, 256]), st.booleans(), st.booleans())
def test_the_gate(kernels, dtype, height, width, texts, dim, shared, aligned):
    features = randn(2, height, width, 2, dim, dtype=dtype, aligned=aligned)
    guide, bias = randn(1 if shared else 2, texts, 2, dim, dtype=dtype), randn(2, dtype=dtype)
    assert_accurate(ops.max_sigmoid_attention, reference.max_sigmoid_attention, features, guide, bias)


@pytest.mark.parametrize("images", [1, 2])
def test_the_gates_gradient(backend, images):
    args = randn(2, 3, 4, 2, 8), randn(images, 5, 2, 8), randn(2)
    assert_same_gradients(ops.max_sigmoid_attention, reference.max_sigmoid_attention, *args)


def test_the_first_of_equal_texts_wins(backend, dtype):
    features, guide = randn(1, 7, 10, 2, 32).round().to(dtype), randn(1, 45, 2, 32).round().to(dtype)
    wanted = reference.best_texts(features, guide)
    assert torch.equal(detection.best_texts(features, guide.repeat(1, 3, 1, 1)), wanted)


@pytest.mark.parametrize("text", [0, 33, 69])
def test_a_nan_reaches_the_gates_that_depend_on_it(backend, dtype, text):
    features, guide = randn(1, 2, 3, 2, 32, dtype=dtype), randn(1, 70, 2, 32, dtype=dtype)
    features[0, 1, 2, 0, 5] = guide[0, text, 1, 9] = torch.nan
    wanted = torch.tensor([False, True]).repeat(1, 2, 3, 1)
    wanted[0, 1, 2, 0] = True
    assert torch.equal(ops.max_sigmoid_attention(features, guide, torch.zeros(2)).isnan(), wanted)


@pytest.mark.parametrize("shape", [(0, 2, 3, 2), (1, 0, 3, 2), (1, 2, 3, 0)])
def test_no_pixels_give_no_gates(backend, shape):
    gate = ops.max_sigmoid_attention(
        torch.ones(*shape, 8), torch.ones(1, 4, shape[3], 8), torch.ones(shape[3])
    )
    assert gate.shape == shape


@pytest.mark.parametrize(
    ("guide", "bias", "said"),
    [
        ((3, 4, 2, 8), 2, "a batch of 2"),
        ((1, 0, 2, 8), 2, "number of texts"),
        ((1, 4, 2, 9), 2, "guide must"),
        ((1, 4, 2, 8), 3, "bias must"),
    ],
)
def test_the_gate_names_a_wrong_shape(guide, bias, said):
    with pytest.raises(ValueError, match=said):
        ops.max_sigmoid_attention(torch.ones(2, 3, 3, 2, 8), torch.ones(guide), torch.ones(bias))


@few
@given(dtypes, st.integers(1, 70), text_counts, st.sampled_from([3, 32, 80, 128]), st.booleans())
def test_class_scores_and_the_best_of_them(kernels, dtype, anchors, classes, channels, spread):
    features, weight = randn(2, anchors, channels, dtype=dtype), randn(classes, channels, dtype=dtype)
    weight.div_(channels**0.5)
    extras = (randn(2, anchors, 19, dtype=dtype).div_(4), randn(1)) if spread else (None, None)
    head = features, weight, randn(classes), *extras
    wanted = reference.class_logits(*(x if x is None else x.double() for x in head)).sigmoid()
    (scores, intact), (best, best_intact) = surrounded(2, anchors, classes), surrounded(2, anchors)
    ids = torch.zeros(2, anchors + 1, dtype=torch.int32)[:, 1:]
    detection.class_scores(scores, *head)
    detection.best_class(best, ids, *head, -1)
    assert intact() and best_intact()
    torch.testing.assert_close(scores.double(), wanted, rtol=0, atol=1e-6)
    assert torch.equal(best, scores.gather(2, ids[..., None].long() + 1)[..., 0])
    torch.testing.assert_close(best.double(), wanted.amax(2), rtol=0, atol=1e-6)


def test_an_embedding_of_zeros_scores_its_shift(backend):
    scores, zeros = torch.empty(1, 2, 3), torch.zeros(1, 2, 8)
    detection.class_scores(scores, zeros, torch.ones(3, 8), torch.zeros(3), zeros, torch.tensor([-2.0]))
    torch.testing.assert_close(scores, torch.full_like(scores, -2).sigmoid())


@few
@given(dtypes, sides, sides, st.sampled_from([1, 30]), st.booleans())
def test_decode_boxes(kernels, dtype, height, width, sharpness, aligned):
    bins = randn(2, height, width, 64, dtype=dtype, aligned=aligned).mul_(sharpness)
    boxes, intact = surrounded(2, height * width, 4)
    detection.decode_boxes(boxes, bins, 16)
    assert intact()
    torch.testing.assert_close(
        boxes.double(), reference.boxes_from_bins(bins.double(), 16), rtol=0, atol=1e-4
    )


def test_a_box_worked_out_on_paper(backend):
    bins, boxes = torch.full((1, 2, 3, 4, 16), -torch.inf), torch.empty(1, 6, 4)
    bins[..., 0, 1] = bins[..., 1, 0] = bins[..., 2, 15] = bins[..., 3, 2] = bins[..., 3, 3] = 0
    detection.decode_boxes(boxes, bins.flatten(3), 8)
    assert boxes[0, 5].tolist() == [12, 12, 140, 32]


@few
@given(
    dtypes,
    sides,
    sides,
    st.sampled_from([1, 8, 37, 132]),
    st.sampled_from([0, 1, 2, 3, 5]),
    st.integers(1, 2),
)
def test_max_pool(kernels, dtype, height, width, channels, size, stride):
    x = randn(2, 2 * height, width, channels, dtype=dtype)
    x[1, 0, 0, 0], x[0, -1, -1, -1], x[0, 0, 0] = torch.nan, torch.nan, -torch.inf
    grid = [(side - size % 2) // stride + 1 if size else 3 for side in x.shape[1:3]]
    out, wanted = (randn(2, *grid, channels, dtype=dtype) for _ in range(2))
    detection.max_pool(out, x, size, stride)
    reference.max_pool(wanted, x, size, stride)
    torch.testing.assert_close(out, wanted, rtol=0, atol=0, equal_nan=True)
