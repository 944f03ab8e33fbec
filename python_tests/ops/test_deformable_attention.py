import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from python_tests.accuracy import assert_accurate, randn, with_threads
from python_tests.ops.test_attention_backward import assert_accurate_gradients
from visionkern import ops, reference
from visionkern.ops.cases.deformable import by_grid_sample
from visionkern.ops.checks import FLOATS

LEVELS = [(5, 7), (3, 4), (1, 2)]
any_levels = st.lists(st.tuples(st.integers(1, 6), st.integers(1, 6)), min_size=1, max_size=5)


def inputs(shapes=LEVELS, queries=6, heads=2, dim=8, points=4, dtypes=(torch.float32,) * 3, batch=2):
    """Some samples lie outside, and none on a pixel's centre, where its location's gradient jumps."""
    samples = batch, queries, heads, len(shapes), points
    sides = torch.tensor(shapes).flip(1)[:, None]
    pixels = ((torch.rand(*samples, 2) * 1.6 - 0.3) * sides).floor()
    locations = (pixels + 0.6 + 0.8 * torch.rand(*samples, 2)) / sides
    value = randn(batch, sum(h * w for h, w in shapes), heads, dim, dtype=dtypes[0], aligned=dim != 12)
    return value, shapes, locations.to(dtypes[1]), (torch.randn(samples) / points).to(dtypes[2])


def with_gradients(function, value, shapes, locations, weights, grad=None):
    leaves = [x.detach().requires_grad_() for x in (value, locations, weights)]
    out = function(leaves[0], shapes, *leaves[1:])
    grad = torch.linspace(-1, 2, out.numel()).view(out.shape).to(out.dtype) if grad is None else grad
    return out, *torch.autograd.grad(out, leaves, grad)


@settings(max_examples=20)
@given(any_levels, st.integers(1, 3))
def test_the_reference_is_the_grid_sample_form(shapes, points):
    args = inputs(shapes, points=points, dtypes=[torch.float64] * 3)
    torch.testing.assert_close(
        *(with_gradients(f, *args) for f in (reference.deformable_attention, by_grid_sample))
    )


@pytest.mark.parametrize(("dim", "points"), [(32, 4), (12, 7), (256, 1)])
def test_accuracy(backend, dtype, dim, points):
    args = inputs(queries=3, dim=dim, points=points, dtypes=(dtype, torch.float32, dtype))
    assert_accurate(ops.deformable_attention, reference.deformable_attention, *args)
    assert_accurate_gradients("deformable_attention", [randn(2, 3, 2 * dim, dtype=dtype)], *args)


@settings(max_examples=12)
@given(
    any_levels,
    st.integers(1, 9),
    st.integers(1, 70),
    st.integers(1, 11),
    st.sampled_from(FLOATS),
    st.booleans(),
)
def test_any_shape(kernels, shapes, queries, dim, points, dtype, narrow):
    """Narrow locations are exact in float32, so they give what their widened copies do."""
    args = value, _, *samples = inputs(shapes, queries, 3, dim, points, (dtype, dtype, dtype), 1)
    wide = value, shapes, *(x.float() for x in samples)
    assert_accurate(ops.deformable_attention, reference.deformable_attention, *wide)
    if narrow:
        for got, wanted in zip(
            *(with_gradients(ops.deformable_attention, *x) for x in (args, wide)), strict=True
        ):
            assert torch.equal(got, wanted.to(got.dtype))
    else:
        args = inputs(shapes, queries, 3, dim, points, (dtype, torch.float32, torch.float32), 1)
        assert_accurate_gradients("deformable_attention", [randn(1, queries, 3 * dim, dtype=dtype)], *args)


@pytest.mark.parametrize(("batch", "queries", "heads"), [(0, 3, 2), (2, 0, 2), (2, 3, 0)])
def test_empty_inputs(backend, batch, queries, heads):
    out, dvalue, *_ = with_gradients(ops.deformable_attention, *inputs(LEVELS, queries, heads, batch=batch))
    assert out.shape == (batch, queries, heads * 8) and not dvalue.any()


def test_wild_locations_read_nothing(backend):
    wild = torch.tensor([torch.inf, -torch.inf, 3e38, -3e38, 2.0**31, -(2.0**32), 1.6, -0.6, torch.nan])
    locations = torch.cat([torch.stack([wild, 0 * wild.isnan() + 0.5], 1), torch.stack([wild, wild], 1)])
    locations = torch.cat([locations, locations.flip(1)]).view(1, -1, 1, 1, 1, 2)
    value, weights = torch.full((1, 6, 1, 32), torch.nan), torch.ones(locations.shape[:5])
    out, dvalue, dlocations, dweights = with_gradients(
        ops.deformable_attention, value, [(2, 3)], locations, weights
    )
    lost = locations.isnan().any(5).flatten()
    assert out[0, lost].isnan().all() and not dvalue.any()
    assert not any(x[0, ~lost].any() for x in (out, dlocations, dweights))


BAD_SHAPES = (
    [[5, 7], [3, 4], [1, 3]],
    [[-5, -7], [3, 4], [1, 2]],
    [[7, 7], [0, 4], [0, 0]],
    [[2**32, 2**32], [6, 8], [1, 1]],
)


@pytest.mark.parametrize("shapes", BAD_SHAPES)
def test_bad_shapes_raise_on_a_cpu(shapes):
    value, _, *samples = inputs()
    for given_shapes in shapes, torch.tensor(shapes):
        with pytest.raises(ValueError, match="spatial_shapes"):
            ops.deformable_attention(value, given_shapes, *samples)
    assert reference.deformable_attention(value, shapes, *samples).isnan().all()


@pytest.mark.parametrize("shapes", BAD_SHAPES)
def test_bad_shapes_give_nan_on_a_gpu(cuda_kernels, shapes):
    value, _, *samples = inputs()
    found = with_gradients(ops.deformable_attention, value, torch.tensor(shapes), *samples)
    assert all(x.isnan().all() for x in found)


@pytest.mark.parametrize("size", [1e-30, 1e30])
def test_gradients_of_any_size_keep_their_precision(kernels, size):
    args, grad = inputs(), torch.randn(2, 6, 16)
    wanted, got = (with_gradients(ops.deformable_attention, *args, grad * x)[1] for x in (1, size))
    torch.testing.assert_close(got / size, wanted)


def test_every_query_may_sample_one_key(kernels):
    """The largest sum that a GPU's fixed point must hold."""
    locations, weights = torch.full((1, 64, 1, 1, 2, 2), 0.5), torch.full((1, 64, 1, 1, 2), 0.5)
    args, grad = (torch.ones(1, 1, 1, 2), [(1, 1)], locations, weights), torch.tensor([[[1.99, -1.99]] * 64])
    torch.testing.assert_close(with_gradients(ops.deformable_attention, *args, grad)[1][0, 0], grad.sum(1))


def test_an_infinite_gradient_reaches_the_values_of_its_own_head(kernels):
    args, grad = inputs(), torch.randn(2, 6, 16)
    grad[1, :, 3] = torch.inf
    finite = with_gradients(ops.deformable_attention, *args, grad)[1].isfinite()
    assert finite.all(3).all(1).tolist() == [[True, True], [False, True]]


def test_results_depend_on_neither_the_threads_nor_the_batch(dtype):
    args = value, shapes, *samples = inputs([(20, 30), (3, 3)], 700, dim=32, dtypes=(dtype, *FLOATS[:1] * 2))
    grad = torch.randn(2, 700, 64).to(dtype)
    first, *others = (
        with_threads(n, lambda: with_gradients(ops.deformable_attention, *args, grad)) for n in (1, 3, 40)
    )
    torch.testing.assert_close(others, [first] * 2, rtol=0, atol=0)
    alone = with_gradients(ops.deformable_attention, value[1:], shapes, *(x[1:] for x in samples), grad[1:])
    torch.testing.assert_close(alone, [x[1:] for x in first], rtol=0, atol=0)


def test_keys_past_32_bits_of_offset(gpu):
    value, shapes, *samples = (
        x.to(gpu) if torch.is_tensor(x) else x for x in inputs([(1, 3)], dtypes=[torch.float16] * 3, batch=1)
    )
    memory = torch.empty(2**32 + 2**10, dtype=torch.float16, device=gpu)  # a CPU backs only what is touched
    far = memory.as_strided(value.shape, (0, 2**31 + 64, 8, 1)).copy_(value)
    assert torch.equal(*(ops.deformable_attention(x, shapes, *samples) for x in (far, value)))


def test_autocast_narrows_only_the_values():
    value, *rest = inputs()
    with torch.autocast("cpu", torch.bfloat16):
        out = ops.deformable_attention(value, *rest)
    assert torch.equal(out, ops.deformable_attention(value.bfloat16(), *rest))


def test_second_derivatives():
    value, shapes, locations, weights = inputs()
    found = []
    for package in ops, reference:
        x = locations.clone().requires_grad_()
        out = package.deformable_attention(value, shapes, x, weights)
        (first,) = torch.autograd.grad(out.square().sum(), x, create_graph=True)
        found.append(torch.autograd.grad(first.square().sum(), x)[0])
    torch.testing.assert_close(*found, rtol=1e-3, atol=1e-2)


def test_mistakes_are_named():
    value, shapes, locations, weights = inputs()
    many = [(1, 1)] * 65
    for error, message, args in [
        (ValueError, r"value must have shape \[batch, keys", (value.flatten(2), shapes, locations, weights)),
        (TypeError, "value must be .* not torch.float64", (value.double(), shapes, locations, weights)),
        (ValueError, "hold 47 keys, but value has 49", (value, shapes[:2], locations, weights)),
        (ValueError, "must be pairs", (value, [7, 7], locations, weights)),
        (
            TypeError,
            "spatial_shapes must be torch.int32",
            (value, torch.tensor(shapes) / 1, locations, weights),
        ),
        (
            ValueError,
            r"locations must have shape \[2, queries, 2, 1, points",
            (value, [(7, 7)], locations, weights),
        ),
        (
            ValueError,
            r"weights must have shape \[2, 6, 2, 3, 4\]",
            (value, shapes, locations, weights.flatten(3)),
        ),
        (ValueError, "1 to 1024 points, not 0", (value, shapes, locations[..., :0, :], weights[..., :0])),
        (ValueError, "1 to 64 levels, not 65", inputs(many)),
        (ValueError, "head size of value must be 1 to 256", inputs(dim=257)),
        (ValueError, "one device", (value, shapes, locations.to("meta"), weights)),
    ]:
        with pytest.raises(error, match=message):
            ops.deformable_attention(*args)
