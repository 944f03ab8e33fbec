"""What holds for every op, on the samples in its cases. An op's own test file is only for more."""

import inspect
from pathlib import Path

import pytest
import torch

from python_tests.accuracy import assert_accurate, assert_same_gradients
from python_tests.backends import with_kernels
from visionkern import ops, reference
from visionkern.ops.cases import all_cases, register
from visionkern.ops.kernel import as_tuple
from visionkern.ops.registry import KERNELS

CASES = all_cases()
FORWARD = [name for name in KERNELS if not name.endswith("_backward")]
ROOT = Path(__file__).parents[2]


def op(name):
    return getattr(torch.ops.visionkern, name).default


def has_gradient(name):
    """A backward op registers one only to say that it has none."""
    registered = torch._C._dispatch_has_kernel_for_dispatch_key(f"visionkern::{name}", "Autograd")
    return registered and not name.endswith("_backward")


def is_float(x):
    return torch.is_tensor(x) and x.is_floating_point()


def copied(args):
    return [x.clone() if torch.is_tensor(x) else x for x in args]


def first_sample(name):
    return copied(next(CASES[name].samples(CASES[name].dtypes[0])))


def test_every_op_has_cases_and_all_cases_have_an_op():
    names = (name.partition("::") for name in torch._C._dispatch_get_all_op_names())
    defined = {name for namespace, _, name in names if namespace == "visionkern"}
    assert defined == CASES.keys(), "each op needs a function of its name in ops/cases/, under @register"
    assert all(list(cases.samples(dtype)) for cases in CASES.values() for dtype in cases.dtypes)


def test_an_op_cannot_have_cases_twice():
    with pytest.raises(ValueError, match="already has cases"):
        register()(next(iter(CASES.values())).sampler)


@pytest.mark.parametrize("name", CASES)
def test_opcheck(name):
    args = first_sample(name)
    if has_gradient(name):
        args = [x.requires_grad_() if is_float(x) else x for x in args]
    assert set(torch.library.opcheck(op(name), args).values()) == {"SUCCESS"}


@pytest.mark.parametrize(("kernels", "name"), with_kernels(FORWARD), indirect=["kernels"])
def test_accuracy(kernels, name):
    """Floats err at most twice as much as plain PyTorch against float64, and all else is exact."""
    kernel = KERNELS[name]

    def outputs(function, args):
        args = copied(args)
        return *as_tuple(function(args)), *(args[i] for i in kernel.mutated)

    def floats(*args):
        return args[0], *filter(is_float, outputs(kernel.reference, args))

    for dtype in CASES[name].dtypes:
        for sample in CASES[name].samples(dtype):
            got = outputs(lambda args: op(name)(*args), sample)
            if dtype.is_floating_point:
                ours = sample[0], *filter(is_float, got)
                assert_accurate(lambda *_, ours=ours: ours, floats, *sample)
            for result, wanted in zip(got, outputs(kernel.reference, sample), strict=True):
                assert result.dtype == wanted.dtype
                assert (dtype.is_floating_point and is_float(result)) or torch.equal(result, wanted)


@pytest.mark.parametrize("name", list(filter(has_gradient, KERNELS)))
def test_gradients(kernels, name):
    """So a backward kernel is judged by autograd through the reference of its forward pass."""
    assert_same_gradients(op(name), lambda *args: KERNELS[name].reference(args), *first_sample(name))


@pytest.mark.parametrize("name", KERNELS)
def test_its_cost_takes_its_arguments(name):
    cost = CASES[name].cost(**dict(zip(KERNELS[name].names, first_sample(name), strict=True)))
    assert cost.flops > 0 or cost.bytes != 0


def test_the_public_ops_and_references_have_the_same_names():
    assert sorted(ops.__all__) == reference.__all__


@pytest.mark.parametrize("name", ops.__all__)
def test_a_public_op_has_a_docstring_and_the_signature_of_its_reference(name):
    def described(function):
        return [(p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values()]

    assert getattr(ops, name).__doc__ and described(getattr(ops, name)) == described(getattr(reference, name))


@pytest.mark.parametrize(
    ("name", "module", "export"),
    [
        ("checksum", "checksum", []),
        ("fourier_encode", "fourier", ["src/visionkern/ops/__init__.py"]),
    ],
    ids=["private", "public"],
)
def test_an_op_is_named_only_by_its_own_files(name, module, export):
    """Its reference, wrapper and cases, and its export if it is public. No shared file has a list of ops."""
    searched = [
        *(f"src/visionkern/{part}" for part in ("*.py*", "ops/**/*.py", "reference/*.py*", "bench/*.py")),
        *(f"src/visionkern/apps/{command}.py" for command in ("bench", "doctor")),
        *(f"python_tests/{part}/*.py" for part in ("bench", "emulator", "gpu_check")),
        *(f"python_tests/ops/test_{part}.py" for part in ("cuda", "registry", "selfcheck")),
        *("benchmarks/*.py", "CMakeLists.txt", "Makefile"),
    ]
    files = {path for pattern in searched for path in ROOT.glob(pattern)}
    own = [f"src/visionkern/{folder}/{module}.py" for folder in ("reference", "ops", "ops/cases")]
    assert {str(path.relative_to(ROOT)) for path in files if name in path.read_text("utf-8")} == {
        *own,
        *export,
    }
