"""What holds for every op: torch's contracts, the GIL, threads and the choice of back end."""

import inspect
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from visionkern import masks, ops, reference
from visionkern.ops import backend
from visionkern.ops.registry import KERNELS
from visionkern.ops.samples import Samples, dtypes_of


def samples():
    """Arguments for each op, in the order of its schema."""

    def x(*shape):
        return torch.randn(shape, requires_grad=True)

    def ints(*values):
        return torch.tensor(values, dtype=torch.int32)

    caches, ranges = (torch.randn(4, 3, 2, 8), torch.randn(4, 3, 1, 5)), masks.full([0, 3], [0, 7])
    hybrid = x(3, 2, 8), x(7, 1, 8), x(7, 2, 5), ranges, None, x(2), torch.rand(3, 2) < 0.5
    paged = (
        x(3, 2, 8),
        x(4, 3, 2, 8),
        x(4, 3, 1, 5),
        ints([2, 0], [1, 3]),
        ints(5, 2),
        ints(0, 2, 3),
        None,
        0.5,
        x(2),
    )
    grads = torch.randn(3, 2, 5), torch.randn(3, 2)

    def detached(args):
        return [arg.detach() if torch.is_tensor(arg) else arg for arg in args]

    plain = {name: next(getattr(Samples(dtypes_of(name)[0]), name)()) for name in KERNELS}
    return plain | {
        "window_attention": (*(x(1, 3, 5, 2, 8) for _ in range(3)), 2, None, x(2, 8), x(2, 8)),
        "channel_attention": (*(x(2, 5, 2, 8) for _ in range(3)), None),
        "hybrid_attention": hybrid,
        "hybrid_attention_backward": (*grads, *detached(hybrid)),
        "paged_attention": paged,
        "paged_attention_backward": (*grads, *detached(paged)),
        "append_kv": (torch.randn(2, 2, 8), torch.randn(2, 1, 5), *caches, ints(7, -1)),
        "copy_pages": (*caches, ints(0), ints(3)),
        "quantize_coords": (torch.rand(6) * 9, 9.0, 5.0, 100, "florence"),
        "dequantize_coords": (torch.arange(6), 9.0, 5.0, 100, "pix2seq"),
        "fourier_encode": (x(3, 2), x(5, 2)),
        "mask_logits": (x(3, 8), x(4, 5, 8)),
        "binarize_masks": (x(2, 4, 5), 11, 7, 0.3, True),
        "add_norm": (x(3, 8), x(3, 8), x(8), x(8), 1e-5),
        "conv_norm": (x(1, 3, 4, 8), x(8, 1, 3, 3), x(8), x(8), x(8), 1e-5),
        "few_row_linear": (x(3, 8), x(5, 8), x(5), "gelu"),
        "max_sigmoid_attention": (x(2, 3, 4, 2, 8), x(1, 5, 2, 8), x(2)),
        "top_tokens": (torch.randn(2, 30), ints([1], [2]), 3),
    }


def test_every_op_has_a_sample():
    names = torch._C._dispatch_get_all_op_names()
    assert {name.split("::")[1] for name in names if name.startswith("visionkern::")} == samples().keys()


@pytest.mark.parametrize("name", samples())
def test_opcheck(name):
    outcomes = torch.library.opcheck(getattr(torch.ops.visionkern, name).default, samples()[name])
    assert set(outcomes.values()) == {"SUCCESS"}


@pytest.mark.parametrize("name", ops.__all__)
def test_the_reference_has_the_same_signature(name):
    def described(function):
        return [(p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values()]

    assert described(getattr(ops, name)) == described(getattr(reference, name))


def every_public_op(x, caches):
    y = ops.window_attention(x, x, x, 3).flatten(1, 2)
    y = ops.channel_attention(y, y, y)[0]
    y = ops.hybrid_attention(y, y, y, masks.hybrid(torch.arange(y.shape[0]) < 5))
    ops.append_kv(y[:4], y[:4], *caches, torch.arange(4))
    ops.copy_pages(*caches, torch.tensor([0]), torch.tensor([1]))
    y = ops.paged_attention(y[:1], *caches, torch.tensor([[1]]), torch.tensor([4]))
    return y, ops.dequantize_coords(ops.quantize_coords(x, (2, 3)), (2, 3))


@pytest.mark.parametrize("dynamic", [False, True])
def test_compiles_as_one_graph_with_its_gradient(dynamic):
    torch.compiler.reset()
    compiled = torch.compile(
        every_public_op, fullgraph=True, dynamic=dynamic, backend="aot_eager" if dynamic else "inductor"
    )
    x = torch.randn(1, 4, 5, 2, 8, requires_grad=True)
    outcomes = []
    for function in every_public_op, compiled:
        caches = torch.zeros(2, 4, 2, 8), torch.zeros(2, 4, 2, 8)
        y, coords = function(x, caches)
        outcomes.append((y, coords, *caches, *torch.autograd.grad(y.square().sum(), x)))
    torch.testing.assert_close(*outcomes)


def test_attention_follows_autocast():
    x, caches = torch.randn(1, 4, 5, 2, 8), torch.zeros(2, 2, 4, 2, 8).unbind()
    with torch.autocast("cpu", torch.bfloat16):
        y, coords = every_public_op(x, caches)
        assert torch.equal(ops.window_attention(x, x, x, 3), ops.window_attention(*[x.bfloat16()] * 3, 3))
    assert (y.dtype, coords.dtype) == (torch.bfloat16, torch.float32)


def test_kernels_release_the_gil():
    q, ranges, ran, go = torch.randn(1500, 8, 64), masks.full([0, 1500], [0, 1500]), [], threading.Event()
    out, lse = torch.empty_like(q), torch.empty(1500, 8)
    capsules = [torch.utils.dlpack.to_dlpack(x) for x in (out, lse, q, q, q, ranges)]
    thread = threading.Thread(target=lambda: go.wait() and ran.append(True))
    thread.start()
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)  # from here, the other thread runs only if this one lets go
    try:
        go.set()
        for _ in range(100):
            if not ran:
                backend._C.hybrid_attention(1, *capsules, None, None, None)
        assert ran
    finally:
        sys.setswitchinterval(interval)
        thread.join()


@pytest.mark.parametrize("kernels", [*backend._C.instruction_sets(), "emulated_sm86"], indirect=True)
def test_results_do_not_depend_on_the_threads(kernels):
    x = torch.randn(2, *((3, 4) if "emulated" in kernels else (30, 30)), 4, 32)

    def run(threads):
        torch.set_num_threads(threads)
        return every_public_op(x, torch.zeros(2, 2, 4, 4, 32).unbind())

    before = torch.get_num_threads()
    try:
        with ThreadPoolExecutor(3) as pool:
            first, *others = pool.map(run, [1, 2, 5] * 2)
    finally:
        torch.set_num_threads(before)
    assert all(all(map(torch.equal, first, other)) for other in others)


@pytest.mark.parametrize(
    ("variable", "value", "said"),
    [
        ("VISIONKERN_CPU", "baseline", "using baseline"),
        ("VISIONKERN_BACKEND", "reference", "using reference"),
        ("VISIONKERN_BACKEND", "emulated_sm75", "using emulated_sm75"),
        ("VISIONKERN_CPU", "sse9", "VISIONKERN_CPU takes baseline"),
    ],
)
def test_the_environment_chooses_the_back_end(variable, value, said):
    code = "from visionkern.ops import backend; print('using', backend.current())"
    done = subprocess.run(
        [sys.executable, "-c", code], env=os.environ | {variable: value}, capture_output=True, text=True
    )
    assert said in done.stdout + done.stderr
