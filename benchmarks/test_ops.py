"""The cases of `visionkern bench`, ours beside the first peer."""

import pytest
import torch

from visionkern.bench.machine import DTYPES
from visionkern.ops.cases import timed_cases


@pytest.mark.benchmark(max_time=0.5, warmup=True, warmup_iterations=2)
@pytest.mark.parametrize("side", ["ours", "peer"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("case", timed_cases(torch.device("cpu")), ids=lambda case: case.name)
def test_op(benchmark, case, dtype, side):
    work = case.make(DTYPES[dtype])
    name, peer = next(iter(work.peers.items()))
    benchmark.group = f"{case.name}, {dtype}"
    benchmark.extra_info |= {"flops": work.flops, "bytes": work.bytes, "peer": name}
    with torch.no_grad():
        assert benchmark(work.ours if side == "ours" else peer).isfinite().all()
