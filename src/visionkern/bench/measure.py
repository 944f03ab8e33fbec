"""Timing, and the machine's peak FLOP/s and bandwidth, which give a case's roofline bound."""

import platform
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib.metadata import version

import torch
from torch.utils.dlpack import to_dlpack

from .. import _C
from ..ops import backend
from ..ops.cases import Timed
from . import gpu

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


@dataclass(frozen=True)
class Machine:
    architecture: str
    backend: str  # the instruction set, or the GPU
    threads: int
    torch: str
    visionkern: str
    gflops: dict[str, float]  # the peak by dtype: of multiply-adds in registers, or on a GPU of cuBLAS
    gb_per_s: float  # the peak bandwidth of main memory
    device: str

    def roofline_seconds(self, flops: float, dtype: str, nbytes: int) -> float:
        return max(flops / self.gflops[dtype], nbytes / self.gb_per_s) / 1e9


@dataclass(frozen=True)
class Timing:
    op: str
    shape: str
    dtype: str
    peer: str
    ours_ms: float
    peer_ms: float
    ratio: float
    floor_ms: float  # the roofline bound: the longer of the FLOPs and the bytes, each at its peak
    ceiling_share: float  # the fraction of peak, which is that bound over our time


def measure_machine(device: torch.device, dtypes: Sequence[str]) -> Machine:
    if device.type == "cpu":
        name = backend.current()
        gflops = {each: _best_rate(_C.multiply_only, torch.ones(1, dtype=DTYPES[each])) for each in dtypes}
        gb_per_s = _best_rate(_C.read_only, torch.ones(130_000_000))  # outgrows the caches; no power of two
    else:
        with torch.cuda.device(device):
            name, gb_per_s = torch.cuda.get_device_name(), gpu.memory_rate()
            gflops = {each: gpu.gemm_rate(DTYPES[each]) for each in dtypes}
    versions = str(torch.__version__), version("visionkern")
    return Machine(
        platform.machine(), name, torch.get_num_threads(), *versions, gflops, gb_per_s, str(device)
    )


def _best_rate(loop: Callable[[int, object], int], data: torch.Tensor) -> float:
    rates = []
    for _ in range(8):
        start = time.perf_counter()
        work = loop(torch.get_num_threads(), to_dlpack(data))
        rates.append(work / (time.perf_counter() - start) / 1e9)
    return max(rates)


def median_times(calls: Sequence[Callable[[], object]], seconds: float, rounds: int = 5) -> list[float]:
    """Each call's median seconds. The calls take turns, so that a noisy spell falls on them all."""
    times: list[list[float]] = [[] for _ in calls]
    for _ in range(rounds):
        for call, samples in zip(calls, times, strict=True):
            call()  # warms the caches and the allocator after the other calls
            now = time.perf_counter()
            deadline = now + seconds / rounds
            while now < deadline:
                start = now
                call()
                now = time.perf_counter()
                samples.append(now - start)
    return [statistics.median(samples) for samples in times]


@torch.no_grad()
def time_case(
    case: Timed, dtype: str, machine: Machine, *, compiled: bool = False, seconds: float = 0.5
) -> Timing:
    """With `compiled`, the peer is the faster of eager PyTorch and torch.compile."""
    with torch.device(machine.device):
        work = case.make(DTYPES[dtype])
    peers = {} if case.must_compile else {case.peer: work.peer}
    if (compiled and case.may_compile) or case.must_compile:
        torch.compiler.reset()  # cases share code, and a second shape would be compiled as dynamic
        peers[f"{case.peer}, compiled"] = torch.compile(work.peer)
    calls = [work.ours, *peers.values()]
    if machine.device == "cpu":
        times = median_times(calls, seconds)
    else:
        # TF32 would give the peer's float32 convolutions a lower precision than ours.
        with torch.cuda.device(machine.device), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            times = gpu.median_times(calls, seconds)
    ours, *others = (t * 1e3 for t in times)
    theirs, peer = min(zip(others, peers, strict=True))
    bound = machine.roofline_seconds(work.flops, dtype, work.bytes) * 1e3
    return Timing(case.op, case.shape, dtype, peer, ours, theirs, theirs / ours, bound, bound / ours)
