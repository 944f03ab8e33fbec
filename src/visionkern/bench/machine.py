"""The hardware and the versions, with the peak FLOP/s and bandwidth that give a case's roofline bound."""

import os
import platform
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

import torch
from torch.utils.dlpack import to_dlpack

from .. import _C
from ..ops import backend
from ..runtime.device import memory_of
from .timer import time_call, time_calls

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
_PEERS = "torchvision", "opencv-python", "opencv-python-headless", "powerboxes", "triton"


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
    processor: str = ""
    cores: int = 0
    memory_gb: float = 0  # the device's
    system: str = ""
    versions: dict[str, str] = field(default_factory=dict)  # of Python, CUDA and the other peers

    def roofline_seconds(self, flops: float, dtype: str, nbytes: int) -> float:
        return max(flops / self.gflops[dtype], nbytes / self.gb_per_s) / 1e9


def measure_machine(device: torch.device, dtypes: Sequence[str]) -> Machine:
    if device.type == "cpu":
        name = backend.current()
        gflops = {each: _best_rate(_C.multiply_only, torch.ones(1, dtype=DTYPES[each])) for each in dtypes}
        gb_per_s = _best_rate(_C.read_only, torch.ones(130_000_000))  # outgrows the caches; no power of two
    else:
        with torch.cuda.device(device):
            name, gb_per_s = torch.cuda.get_device_name(), _gpu_memory_rate()
            gflops = {each: _gpu_gemm_rate(DTYPES[each]) for each in dtypes}
    return Machine(
        architecture=platform.machine(),
        backend=name,
        threads=torch.get_num_threads(),
        torch=str(torch.__version__),
        visionkern=version("visionkern"),
        gflops=gflops,
        gb_per_s=gb_per_s,
        device=str(device),
        processor=processor_name(),
        cores=os.cpu_count() or 0,
        memory_gb=round(memory_of(device) / 1e9, 1),
        system=platform.platform(),
        versions=versions_of(*_PEERS),
    )


def processor_name() -> str:
    """A virtual machine's name may be only the maker's, so it comes with the model's number."""
    with suppress(KeyError, OSError):
        fields = dict(re.findall(r"^(.+?)\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.M))
        return "{model name} (family {cpu family}, model {model})".format_map(fields)
    return platform.processor() or platform.machine()


def versions_of(*packages: str) -> dict[str, str]:
    """Of Python, of torch's CUDA, and of those packages that are installed."""
    found = {"Python": platform.python_version()} | (
        {"CUDA": torch.version.cuda} if torch.version.cuda else {}
    )
    for package in packages:
        with suppress(PackageNotFoundError):
            found[package] = version(package)
    return found


def _best_rate(loop: Callable[[int, object], int], data: torch.Tensor) -> float:
    work: list[int] = []
    threads = torch.get_num_threads()
    times = time_call(lambda: work.append(loop(threads, to_dlpack(data))), rounds=8, repeats=1, warm_up=0)
    return work[0] / min(times.turns_ms) / 1e6


def _gpu_gemm_rate(dtype: torch.dtype, side: int = 8192) -> float:
    a, b = torch.randn(2, side, side, dtype=dtype, device="cuda")
    return 2 * side**3 / time_call(partial(torch.mm, a, b.T), seconds=0.1, cuda_graph=True).ms / 1e6


def _gpu_memory_rate() -> float:
    """Of a long read or a long copy, whichever is faster."""
    data = torch.ones(2, 1 << 27, device="cuda")
    calls = {"read": partial(data.sum), "copy": partial(data[0].copy_, data[1])}
    return data.nbytes / min(x.ms for x in time_calls(calls, seconds=0.05, cuda_graph=True).values()) / 1e6
