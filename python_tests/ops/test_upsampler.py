import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from python_tests.accuracy import assert_accurate, assert_same_gradients, narrow_dtypes, randn
from python_tests.backends import CUDA
from visionkern.ops import backend
from visionkern.ops import upsampler as ops
from visionkern.ops.cases import all_cases
from visionkern.reference import upsampler as reference

dtypes = st.just(torch.float32) | narrow_dtypes
few = settings(max_examples=12)
on_the_cpu = pytest.mark.parametrize("kernels", backend._C.instruction_sets(), indirect=True)


def norm_of(x, dtype):
    return reference.group_moments(x), *randn(2, 128, dtype=dtype), 1e-5


def written(op):
    """pixel_linear as a function of what `into` held, which it may also use as `x` or `residual`."""

    def call(before, x, *rest):
        into = randn(*before.shape, dtype=before.dtype).copy_(before)
        moments = op(into, *(into if isinstance(arg, str) else arg for arg in (x, *rest)))
        if op is ops.pixel_linear:
            assert_moments(moments, into)
        return into

    return call


def assert_moments(moments, x):
    mean, variance = reference.group_moments(x.double())
    assert ((moments[0] - mean).abs() <= 2e-7 * (mean.abs() + variance.sqrt())).all()
    torch.testing.assert_close(moments[1].double(), variance, rtol=1e-6, atol=0)


def check_pixel_linear(dtype, height, width, source, added, normed=True, turned=False, aligned=True):
    before, other = (randn(height, width, 128, dtype=dtype).add_(2) for _ in range(2))
    colours, stem = randn(height, width, 3), randn(3, 128)
    maps = {"into": "into", "other": other, "colours": colours, None: None}
    norm = norm_of(colours @ stem if source == "colours" else other, dtype) if normed else (None,) * 3 + (0,)
    angles = torch.randn(max(height, width), 2, 128) * 3
    turns = randn(len(angles), 2, 2, 128).copy_(torch.stack([angles.cos(), angles.sin()], 2))
    weight = randn(128, 128, dtype=dtype, aligned=aligned).div_(11)
    args = before, maps[source], weight, *norm, maps[added], stem, turns if turned else None
    assert_accurate(written(ops.pixel_linear), written(reference.pixel_linear), *args)


@few
@given(st.data(), dtypes, st.integers(1, 4), st.integers(1, 30), st.tuples(*[st.booleans()] * 3))
def test_pixel_linear(kernels, data, dtype, height, width, options):
    source, added = (data.draw(st.sampled_from(["into", "other", "colours", *more])) for more in ([], [None]))
    check_pixel_linear(dtype, height, width, source, added, *options)


def test_pixel_linear_over_several_blocks(kernels):
    check_pixel_linear(torch.bfloat16, 23, 25, "other", "into", turned=True)


def moments_of_a_copy(x):
    return ops.pixel_linear(x, x, torch.zeros(128, 128), None, None, None, 0, x, None, None)


def test_moments_survive_a_mean_far_beyond_the_spread(kernels):
    x = torch.randn(*((8, 65) if kernels in CUDA else (64, 1024)), 128).add_(3000)
    x[len(x) // 2 :] = x[0, 0]  # as under padding, where every rounding errs the same way
    assert_moments(moments_of_a_copy(x), x)
    assert not moments_of_a_copy(x[:1, :40].fill_(0.1))[1].gt(1e-16).any()


@few
@given(
    dtypes, st.integers(1, 3), st.integers(1, 3), st.sampled_from([1, 2, 3, 8, 16]), st.sampled_from([0, 30])
)
def test_pixel_pool(kernels, dtype, height, width, factor, offset):
    x, residual = (randn(height * factor, width * factor, 128, dtype=dtype) for _ in range(2))
    assert_accurate(
        ops.pixel_pool, reference.pixel_pool, x.add_(offset), *norm_of(x, dtype), residual, factor
    )


def test_silu_holds_far_from_zero(kernels):
    x = torch.cat([torch.linspace(-110, 110, 1022), torch.tensor([-1e30, 1e30])]).view(1, 8, 128)
    moments = torch.tensor([[0.0], [1.0]]).repeat(1, 8)
    got, _ = ops.pixel_pool(x, moments, torch.ones(128), torch.zeros(128), 0, x, 1)
    torch.testing.assert_close(got.double(), torch.nn.functional.silu(x.double()), rtol=3e-7, atol=1e-7)


@few
@given(dtypes, st.integers(1, 6), st.integers(1, 6), st.integers(1, 20))
def test_unify_features(kernels, dtype, height, width, channels):
    x, basis = randn(height, width, channels, dtype=dtype), randn(128, 5, 5, dtype=dtype).mul_(6)
    assert_accurate(ops.unify_features, reference.unify_features, x, basis)


@pytest.mark.parametrize("channels", [131, 256])
def test_unify_features_of_many_channels(kernels, channels):
    assert_accurate(
        ops.unify_features, reference.unify_features, randn(2, 2, channels), randn(128, 5, 5) * 200
    )


def check_attention(dtype, cells, side, height, width, heads, dim, columns, count):
    q, k = randn(height, width, heads, dim, dtype=dtype), randn(cells, cells, heads, dim, dtype=dtype)
    v = randn(cells, cells, heads, columns, dtype=dtype)
    assert_accurate(ops.local_attention, reference.local_attention, q, k, v, side)

    def rounded(op):
        return lambda q, *rest: op(q, *rest).to(q.dtype)

    assert_accurate(rounded(ops.local_logits), rounded(reference.local_logits), q, k, v, side, count)


@few
@given(st.data(), dtypes, st.integers(1, 24), st.integers(1, 16), st.sampled_from([32, 32, 5]))
def test_local_attention(kernels, data, dtype, cells, ratio, dim):
    side, columns = cells * ratio, data.draw(st.sampled_from([32, 64, 4, 37]))
    height, width = (data.draw(st.integers(1, min(side, 9 if kernels in CUDA else 50))) for _ in range(2))
    heads, count = data.draw(st.integers(1, 2)), data.draw(st.integers(0, columns))
    check_attention(dtype, cells, side, height, width, heads, dim, columns, count)


def test_local_attention_over_several_tiles_of_keys(kernels):
    check_attention(torch.float16, 64, 64, *((11, 11) if kernels in CUDA else (64, 20)), 1, 32, 32, 3)


@pytest.mark.parametrize(("cells", "ratio"), [(5, 3), (15, 7), (35, 3), (125, 1), (256, 1)])
def test_kernels_see_the_references_windows(kernels, cells, ratio):
    """With equal weights, a pixel gets the middle of its window. Odd sizes put bounds on ties."""
    side, k = cells * ratio, torch.zeros(cells, cells, 1, 32).half()
    v = k + torch.arange(cells).half()[:, None, None]
    middles = (torch.tensor(reference.windows(side, cells)).sum(1) - 1) / 2
    if kernels in CUDA and cells > 100:
        middles = middles[:40]
    got = ops.local_logits(torch.zeros(1, len(middles), 1, 32).half(), k, v, side, 1)
    torch.testing.assert_close(got.flatten(), middles)


@on_the_cpu
def test_results_do_not_depend_on_the_threads(kernels):
    x, weight, (q, k) = torch.randn(24, 24, 128), torch.randn(128, 128), torch.randn(2, 24, 24, 2, 32)
    norm, basis = norm_of(x, x.dtype), torch.randn(128, 5, 5)

    def run(threads):
        torch.set_num_threads(threads)
        into = torch.empty_like(x)
        moments = ops.pixel_linear(into, x, weight, *norm, x, None, None)
        rest = ops.unify_features(x[..., :9], basis), ops.local_logits(q, k, k, 48, 5)
        return into, moments, *ops.pixel_pool(x, *norm, x, 4), *rest

    before = torch.get_num_threads()
    try:
        torch.testing.assert_close(run(1), run(5), rtol=0, atol=0)
    finally:
        torch.set_num_threads(before)


def test_gradients():
    q, (k, v) = torch.randn(35, 4, 2, 8), torch.randn(2, 6, 6, 2, 8)
    for name, args in {
        "unify_features": (torch.randn(3, 4, 6), torch.randn(128, 5, 5) * 4),
        "local_attention": (q, k, v, 36),
        "local_logits": (q, k, v, 36, 3),
    }.items():
        assert_same_gradients(getattr(ops, name), getattr(reference, name), *args)


@pytest.mark.parametrize(
    ("name", "place", "bad", "said"),
    [
        ("pixel_linear", 0, torch.zeros(0, 10, 128), "into must not be empty"),
        ("pixel_linear", 0, torch.zeros(7, 128, 10).mT, "last axis must be contiguous"),
        ("pixel_linear", 1, torch.zeros(7, 10, 3), r"x must have shape \[7, 10, 128\]"),
        ("pixel_linear", 4, None, "given together"),
        ("pixel_linear", 7, torch.zeros(7, 9, 128), "residual must have shape"),
        ("pixel_linear", 9, torch.zeros(9, 2, 2, 128), "turns has 9 places"),
        ("pixel_pool", 1, torch.zeros(2, 4), "moments must have shape"),
        ("pixel_pool", 6, 5, "factor must divide"),
        ("pixel_pool", 6, 0, "factor must divide"),
        ("unify_features", 1, torch.zeros(128, 3, 3), "basis must have shape"),
        ("local_attention", 2, torch.zeros(10, 9, 1, 64), "v must have shape"),
        ("local_attention", 3, 9, "side must cover"),
        ("local_attention", 3, 2**32, "side must cover"),
        ("local_logits", 4, 33, "count must be 0 to 32"),
    ],
)
def test_bad_arguments_are_named(name, place, bad, said):
    args = list(next(all_cases()[name].samples(torch.float32)))
    args[place] = bad
    with pytest.raises(ValueError, match=said):
        getattr(ops, name)(*args)


def test_a_gpu_refuses_a_misaligned_map(cuda_kernels):
    x = randn(2, 2, 128, aligned=False)
    with pytest.raises(ValueError, match="multiple of 4 elements"):
        moments_of_a_copy(x)
