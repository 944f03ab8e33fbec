"""Describe this build and its devices, and check each kernel against its reference."""

import argparse
import platform
from importlib import import_module
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

import torch

from .. import _C
from ..models.load import read_device
from ..ops import backend
from ..ops.processors import Cpu, Gpu
from ..ops.registry import KERNELS
from ..ops.samples import dtypes_of
from ..ops.selfcheck import find_fault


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
        return "none; install again with nvcc on the PATH to build them"
    try:
        cuda = import_module("visionkern._cuda")
    except ImportError as error:
        return f"they do not load: {error}"
    return f"for {cuda.architectures}, by CUDA {cuda.toolkit // 1000}.{cuda.toolkit % 1000 // 10}"


def _check(device: torch.device) -> int:
    """Prints a line for each kernel, and counts those that are wrong."""
    try:
        processor = Cpu() if device == Cpu.device else backend.open_gpu(device)
    except (ImportError, RuntimeError) as error:
        print(f"\n{device}: the kernels cannot run: {error}")
        return 1
    threads = f"{torch.get_num_threads()} threads"
    detail = f"code for sm_{processor.target}" if isinstance(processor, Gpu) else threads
    print(f"\n{device}: {processor.name}, {detail}")
    problems = 0
    for name, kernel in KERNELS.items():
        found = {dtype: find_fault(kernel, processor, dtype) for dtype in dtypes_of(name)}
        faults = [f"{dtype}: {fault}" for dtype, fault in found.items() if fault]
        print(f"  {name:<21} {'FAILED in ' + '; '.join(faults) if faults else 'ok'}", flush=True)
        problems += bool(faults)
    return problems
