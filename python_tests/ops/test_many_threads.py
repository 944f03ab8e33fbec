"""At the models' shapes, a kernel has even tasks for 64 threads, and gives the bits that it gives on one."""

import pytest
import torch

from visionkern import _C, masks, ops
from visionkern.ops import backend, gemm, int8

THREADS = 64


def linear(rows, inputs, outputs):
    x, weight = torch.randn(rows, inputs), torch.randn(outputs, inputs)
    return lambda: gemm.linear(x, weight)


def int8_linear(rows, inputs, outputs):
    x, weight = torch.randn(rows, inputs), torch.randint(-127, 128, (outputs, inputs), dtype=torch.int8)
    return lambda: int8.linear(x, weight, torch.ones(outputs), None, None, "none")


def conv(side, channels, stride):
    x, weight = torch.randn(1, side, side, channels), torch.randn(channels, 3, 3, channels)
    return lambda: gemm.conv(x, weight, None, None, stride, 1)


def attention(tokens, heads, dim):
    (q, k, v), ranges = torch.randn(3, tokens, heads, dim), masks.hybrid(torch.arange(tokens) < tokens // 2)
    return lambda: ops.hybrid_attention(q, k, v, ranges)


@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (linear, (3, 768, 768)),
        (linear, (8, 3072, 1024)),
        (linear, (100, 256, 2048)),
        (linear, (598, 768, 768)),
        (linear, (6400, 256, 128)),
        (int8_linear, (1, 768, 768)),
        (int8_linear, (598, 768, 768)),
        (conv, (20, 256, 1)),
        (conv, (40, 128, 1)),
        (conv, (80, 64, 1)),
        (conv, (80, 128, 2)),
        (attention, (850, 8, 32)),
        (attention, (598, 12, 64)),
    ],
)
def test_tasks_are_even_and_change_no_bit(make, shape):
    if not backend.current().startswith(("avx", "amx")):
        pytest.skip("oneDNN has the GEMMs")
    call = make(*shape)
    torch.set_num_threads(1)
    alone = call()
    torch.set_num_threads(THREADS)
    _C.recent_tasks()
    shared, tasks = call(), _C.recent_tasks()[-1]
    assert torch.equal(shared, alone)
    assert tasks / -(-tasks // THREADS) >= THREADS / 2  # the speed-up that their count allows
