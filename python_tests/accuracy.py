"""What "correct" means for an op."""

from contextlib import contextmanager
from unittest import mock

import torch
from hypothesis import strategies as st

from visionkern.ops.kernel import as_tuple
from visionkern.reference import fused, precision


def widened(value):
    return value.double() if torch.is_tensor(value) and value.is_floating_point() else value


@contextmanager
def working_precision():
    """Makes the references round every intermediate to their inputs' dtype, as plain PyTorch code does."""
    with mock.patch.object(precision, "widen", lambda x: x), mock.patch.object(fused, "widen", lambda x: x):
        yield


def assert_accurate(op, reference, *args, **options):
    """Against float64, the op errs at most twice as much as plain PyTorch does, plus a floor.

    The floor is one rounding of the output, and four of a float32 sum of the tests' unit-sized terms.
    """
    ours = as_tuple(op(*args, **options))
    exact = as_tuple(reference(*map(widened, args), **{name: widened(x) for name, x in options.items()}))
    with working_precision():
        plain = as_tuple(reference(*args, **options))
    assert ours[0].dtype == args[0].dtype
    for got, wanted, rough in zip(ours, exact, plain, strict=True):
        assert got.shape == wanted.shape
        finite = wanted.isfinite()
        assert torch.equal(got[~finite].double(), wanted[~finite])
        if finite.any():
            peak = float(wanted[finite].abs().max())
            floor = torch.finfo(args[0].dtype).eps * peak + 4 * torch.finfo(torch.float32).eps * max(1, peak)
            assert (got - wanted)[finite].abs().max() <= 2 * (rough - wanted)[finite].abs().max() + floor


def assert_same_gradients(op, reference, *args, **options):
    """Every float32 tensor gets the gradient that autograd finds through the float64 reference."""

    def gradients(function, dtype):
        def leaf(x):
            return x.to(dtype).clone().requires_grad_() if torch.is_tensor(x) and x.is_floating_point() else x

        given, named = [leaf(x) for x in args], {name: leaf(x) for name, x in options.items()}
        generator = torch.Generator().manual_seed(0)
        outputs = as_tuple(function(*given, **named))
        loss = sum(
            (y.nan_to_num(neginf=0) * torch.randn(y.shape, generator=generator)).sum() for y in outputs
        )
        return torch.autograd.grad(
            loss, [x for x in (*given, *named.values()) if getattr(x, "requires_grad", 0)]
        )

    for got, wanted in zip(gradients(op, torch.float32), gradients(reference, torch.float64), strict=True):
        torch.testing.assert_close(
            got, wanted.float(), rtol=1e-4, atol=1e-5 * max(1, float(wanted.abs().max()))
        )


def with_threads(count, function):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        return function()
    finally:
        torch.set_num_threads(before)


def randn(*shape, dtype=torch.float32, aligned=True):
    """Normal values in a view with NaN all around it, so that reading past a row shows.

    If `aligned`, rows of a multiple of 8 values start at multiples of 16 bytes, as tensor cores need.
    """
    margins = [1] * (len(shape) - 1) + [8 if aligned else 1]
    padded = torch.full(
        [n + 2 * margin for n, margin in zip(shape, margins, strict=True)], torch.nan, dtype=dtype
    )
    return padded[tuple(slice(margin, -margin) for margin in margins)].copy_(torch.randn(shape))


# The dtypes and head sizes that a GPU takes to its tensor cores.
narrow_dtypes, tuned_sizes = st.sampled_from([torch.bfloat16, torch.float16]), st.sampled_from([32, 64, 128])
