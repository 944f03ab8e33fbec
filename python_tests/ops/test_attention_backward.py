"""The backward kernels of window, channel and hybrid attention, against autograd through the references."""

from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from python_tests.accuracy import assert_accurate, randn, with_threads
from python_tests.ops.test_hybrid_attention import inputs, random_ranges
from python_tests.ops.test_window_attention import shifted
from visionkern import masks, ops, reference
from visionkern.ops.kernel import as_tuple

few = settings(max_examples=15)


def assert_accurate_gradients(name, grads, *args, **options):
    """Of every floating-point tensor, by the rule that the forward passes meet."""

    def gradients_by(package):
        def gradients(*given, **named):
            grads_given, given = given[: len(grads)], given[len(grads) :]
            leaves = [x for x in (*given, *named.values()) if torch.is_tensor(x) and x.is_floating_point()]
            outputs = as_tuple(getattr(package, name)(*given, **named))
            return torch.autograd.grad(
                outputs, leaves, [g.to(y) for g, y in zip(grads_given, outputs, strict=True)]
            )

        return lambda *given, **named: gradients(*map(leaf, given), **{k: leaf(x) for k, x in named.items()})

    def leaf(x):
        return x.detach().requires_grad_() if torch.is_tensor(x) and x.is_floating_point() else x

    assert_accurate(gradients_by(ops), gradients_by(reference), *grads, *args, **options)


def check_window(shape, size, padded, dtype=torch.float32, shift=0, biased=False):
    grad, q, k, v = (randn(*shape, dtype=dtype) for _ in range(4))
    pads = {name: randn(*shape[3:], dtype=dtype) for name in ("pad_key", "pad_value") if padded}
    bias = randn(shape[3], size**2, size**2) if biased else None
    assert_accurate_gradients("window_attention", [grad], q, k, v, size, shift=shift, bias=bias, **pads)


@pytest.mark.parametrize(
    ("shape", "size", "padded"),
    [
        ((1, 12, 17, 2, 32), 12, True),
        ((2, 5, 9, 1, 64), 4, False),
        ((1, 14, 13, 1, 128), 14, True),
        ((1, 3, 4, 1, 250), 9, True),
    ],
)
def test_window(backend, dtype, shape, size, padded):
    check_window(shape, size, padded, dtype)


@few
@given(st.integers(1, 15), st.integers(1, 15), st.integers(3, 16), st.integers(1, 40), st.booleans())
def test_any_window(kernels, height, width, size, dim, padded):
    check_window((1, height, width, 1, dim), size, padded)


@pytest.mark.parametrize(
    ("shape", "size", "shift", "padded"),
    [((2, 11, 9, 1, 32), 7, 3, True), ((1, 13, 14, 1, 32), 13, 1, False), ((1, 3, 2, 2, 7), 13, 0, True)],
)
def test_window_with_a_shift_and_a_bias(backend, dtype, shape, size, shift, padded):
    check_window(shape, size, padded, dtype, shift, biased=True)


@settings(max_examples=8)
@given(shifted(9), st.booleans(), st.booleans())
def test_any_shifted_window(kernels, geometry, padded, biased):
    sides, size, shift = geometry
    check_window((1, *sides, 2, 6), size, padded, shift=shift, biased=biased)


def test_the_gradient_of_a_bias_does_not_depend_on_the_threads():
    x, bias = torch.randn(3, 20, 20, 3, 32), torch.randn(3, 49, 49, requires_grad=True)
    found = [
        with_threads(
            n, lambda: torch.autograd.grad(ops.window_attention(x, x, x, 7, shift=3, bias=bias), bias, x)
        )
        for n in (1, 2, 5)
    ]
    torch.testing.assert_close(found[1:], found[:-1], rtol=0, atol=0)


def test_the_bias_of_an_empty_batch_has_a_zero_gradient(backend):
    x, bias = torch.zeros(0, 4, 4, 1, 8), torch.randn(1, 4, 4, requires_grad=True)
    ops.window_attention(x, x, x, 2, bias=bias).sum().backward()
    assert torch.equal(bias.grad, torch.zeros(1, 4, 4))


@pytest.mark.parametrize(
    "shape", [(2, 530, 2, 32), (1, 77, 1, 64), (1, 40, 1, 128), (2, 33, 3, 21), (1, 1, 1, 1)]
)
def test_channel(backend, dtype, shape):
    grad, *qkv = (randn(*shape, dtype=dtype) for _ in range(4))
    assert_accurate_gradients("channel_attention", [grad], *qkv)


@pytest.mark.parametrize(
    ("attend", "copied"),
    [
        (lambda q, k, v: ops.window_attention(q, k, v, 3), False),
        (lambda *qkv: ops.channel_attention(*(x[0] for x in qkv)), True),
        (lambda q, k, v: ops.window_attention(k, q, v, 3), True),
        (lambda q, k, v: ops.window_attention(q, k, v, 3) * v, True),
        (lambda q, k, v: ops.window_attention(q, k, k, 3), True),
    ],
)
def test_a_fused_projection_gets_its_gradient_without_a_copy_where_it_can(attend, copied):
    qkv = torch.randn(1, 4, 5, 3, 2, 8, requires_grad=True)
    (wanted,) = torch.autograd.grad(attend(*qkv.unbind(3)).square().sum(), qkv)
    with mock.patch("torch.stack", wraps=torch.stack) as stack:
        (found,) = torch.autograd.grad(attend(*ops.split_qkv(qkv)).square().sum(), qkv)
    assert torch.equal(found, wanted) and stack.called == copied


def check_hybrid(ranges, keys, heads, dims, dtype=torch.float32, **options):
    grads = randn(len(ranges), heads[0], dims[1], dtype=dtype), randn(len(ranges), heads[0])
    qkv = inputs(len(ranges), keys, heads, dims, dtype)
    assert_accurate_gradients("hybrid_attention", grads, *qkv, ranges, return_lse=True, **options)


@pytest.mark.parametrize(
    ("heads", "dims"),
    [((6, 3, 2), (32, 32)), ((2, 2, 1), (64, 64)), ((2, 1, 2), (128, 128)), ((1, 1, 1), (21, 50))],
)
def test_packed_documents_with_images(backend, dtype, heads, dims):
    is_image = (torch.arange(230) >= 33) & (torch.arange(230) < 190)
    ranges = masks.hybrid(is_image, [0, 30, 30, 229, 230])
    check_hybrid(ranges, 230, heads, dims, dtype, sinks=torch.randn(heads[0]))


@few
@given(
    st.integers(0, 320),
    st.integers(0, 320),
    st.sampled_from([1, 19, 32]),
    st.sampled_from([1, 2]),
    st.integers(0, 200),
    st.sampled_from([torch.float32, torch.bfloat16]),
)
def test_any_ranges_and_key_mask(kernels, queries, keys, dim, count, masked, dtype):
    key_mask = torch.rand(queries, masked) < 0.6 if masked % 3 else None
    check_hybrid(random_ranges(queries, keys, count), keys, (2, 1, 1), (dim, dim), dtype, key_mask=key_mask)


def test_sequences_in_any_order_with_keys_that_none_sees(kernels):
    spans = [200, 260], [10, 40], [0, 0], [210, 230], [100, 101]
    check_hybrid(
        torch.tensor(spans).repeat_interleave(7, 0)[:, None], 300, (2, 2, 2), (8, 8), sinks=torch.randn(2)
    )


def test_a_bad_range_on_a_gpu_spoils_only_its_own_query(cuda_kernels):
    q, k, v = (x.requires_grad_() for x in inputs(3, 5, dtype=torch.bfloat16))
    out = ops.hybrid_attention(q, k, v, torch.tensor([[[0, 5]], [[2, 1 << 40]], [[1, 3]]]))
    dq, dk, dv = torch.autograd.grad(out, (q, k, v), torch.ones_like(out))
    assert dq.isnan().flatten(1).all(1).tolist() == [False, True, False]
    assert dq[::2].isfinite().all() and dk.isfinite().all() and dv.isfinite().all()


def test_an_output_may_be_changed_in_place_and_windows_keep_their_second_derivative():
    x = torch.randn(1, 4, 5, 2, 8, requires_grad=True)
    found = []
    for package in ops, reference:
        y = package.window_attention(x, x, x, 3).flatten(1, 2).mul_(2)
        (first,) = torch.autograd.grad(
            package.channel_attention(y, y, y).square().sum(), x, create_graph=True
        )
        found.append(torch.autograd.grad(first.square().sum(), x)[0])
    torch.testing.assert_close(*found, rtol=1e-3, atol=1e-2)
