"""What the registry gives an op: compilation, autocast, the GIL, threads and the choice of back end."""

import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from visionkern import masks, ops
from visionkern.ops import backend


def chain_of_ops(x, caches):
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
        chain_of_ops, fullgraph=True, dynamic=dynamic, backend="aot_eager" if dynamic else "inductor"
    )
    x = torch.randn(1, 4, 5, 2, 8, requires_grad=True)
    outcomes = []
    for function in chain_of_ops, compiled:
        caches = torch.zeros(2, 4, 2, 8), torch.zeros(2, 4, 2, 8)
        y, coords = function(x, caches)
        outcomes.append((y, coords, *caches, *torch.autograd.grad(y.square().sum(), x)))
    torch.testing.assert_close(*outcomes)


def test_attention_follows_autocast():
    x, caches = torch.randn(1, 4, 5, 2, 8), torch.zeros(2, 2, 4, 2, 8).unbind()
    with torch.autocast("cpu", torch.bfloat16):
        y, coords = chain_of_ops(x, caches)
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
        return chain_of_ops(x, torch.zeros(2, 2, 4, 4, 32).unbind())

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
