"""Describe this build and its devices, and check each kernel against its reference."""

import argparse
import platform
from collections.abc import Iterator
from functools import partial
from importlib import import_module
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

import torch

from .. import _C
from ..models.load import read_device
from ..ops import backend
from ..ops.cases import all_cases
from ..ops.processors import Cpu, Gpu
from ..ops.registry import KERNELS, names_on
from ..ops.selfcheck import find_fault
from .isolation import isolated

_PATIENCE = 120  # seconds for one op, in which the driver may have to compile it


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", help="check only this one (default: the CPU and every GPU)")


def main(args: argparse.Namespace) -> int:
    print(f"visionkern {version('visionkern')} in {Path(__file__).parents[1]}")
    print(f"Python {platform.python_version()}, torch {torch.__version__}, {platform.platform()}")
    print(f"CPU kernels: {', '.join(_C.instruction_sets())}")
    print(f"CUDA kernels: {_cuda_build()}")
    gpus = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    if not gpus:
        print(f"GPUs: none, as torch {'finds no driver or card' if torch.version.cuda else 'has no CUDA'}")
    devices = [read_device(args.device)] if args.device else [Cpu.device, *gpus]
    problems = sum(map(_check, devices))
    print(f"\nproblems: {problems}" if problems else "\nall is well")
    return int(problems > 0)


def _cuda_build() -> str:
    if not find_spec("visionkern._cuda"):
        return "none; `pip install .` builds them, with nvcc on the PATH"
    try:
        cuda = import_module("visionkern._cuda")
    except ImportError as error:
        return f"they do not load: {error}"
    return f"for {cuda.architectures}, by CUDA {cuda.toolkit // 1000}.{cuda.toolkit % 1000 // 10}"


def _check(device: torch.device) -> int:
    """Prints a line for each kernel, and counts those that are wrong."""
    try:
        processor = _open(device)
    except (ImportError, RuntimeError) as error:
        print(f"\n{device}: the kernels cannot run: {error}")
        return 1
    names, faults = names_on(processor.kind), partial(_faults, device, backend.current())
    found: Iterator[str]
    if isinstance(processor, Gpu):
        # After one illegal access, CUDA fails every later call of that process.
        detail, found = f"code for sm_{processor.target}", isolated(faults, names, _PATIENCE)
    else:
        detail, found = f"{torch.get_num_threads()} threads", map(faults, names)
    print(f"\n{device}: {processor.name}, {detail}", flush=True)
    problems = 0
    for name, fault in zip(names, found, strict=True):
        print(f"  {name:<21} {f'FAILED: {fault}' if fault else 'ok'}", flush=True)
        problems += bool(fault)
    return problems


def _open(device: torch.device) -> Cpu | Gpu:
    return (backend.processor_for(device) or Cpu()) if device == Cpu.device else backend.open_gpu(device)


def _faults(device: torch.device, backend_name: str, op: str) -> str:
    """What is wrong with an op, in each dtype. A child process has to be told the back end."""
    with backend.use(backend_name):
        processor = _open(device)
        found = {dtype: find_fault(KERNELS[op], processor, dtype) for dtype in all_cases()[op].dtypes}
    return "; ".join(f"{dtype}: {fault}" for dtype, fault in found.items() if fault)
