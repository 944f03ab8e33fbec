"""Describe this build and its devices, and check each kernel against its reference."""

import argparse
import getpass
import json
import os
import platform
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from importlib import import_module
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from .. import _C
from ..bench.machine import processor_name, versions_of
from ..data.errors import first_line
from ..models.load import read_device
from ..ops import backend
from ..ops.cases import all_cases
from ..ops.processors import Cpu, Gpu
from ..ops.registry import KERNELS, names_on
from ..ops.selfcheck import find_fault
from ..runtime.device import memory_of
from .isolation import isolated

_PATIENCE = 120  # seconds for one op, in which the driver may have to compile it
_PACKAGES = "numpy", "pillow", "torchvision", "transformers", "timm", "ultralytics", "tokenizers", "triton"
# Only these are reported, since any other may hold a secret.
_VARIABLES = (
    *("VISIONKERN_BACKEND", "VISIONKERN_CPU", "ATEN_CPU_CAPABILITY", "ONEDNN_MAX_CPU_ISA"),
    *("OMP_NUM_THREADS", "OMP_WAIT_POLICY", "MKL_NUM_THREADS"),
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", help="check only this one (default: the CPU and every GPU)")
    parser.add_argument(
        "--json", action="store_true", help="print it for a bug report, with no paths or names"
    )


def main(args: argparse.Namespace) -> int:
    gpus = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    if args.json:
        return _for_a_report([args.device] if args.device else [Cpu.device, *gpus])
    print(f"visionkern {version('visionkern')} in {Path(__file__).parents[1]}")
    print(f"Python {platform.python_version()}, torch {torch.__version__}, {platform.platform()}")
    print(f"CPU kernels: {', '.join(_C.instruction_sets())}")
    print(f"CUDA kernels: {_cuda_build()}")
    if not gpus:
        print(f"GPUs: none, as torch {'finds no driver or card' if torch.version.cuda else 'has no CUDA'}")
    devices = [read_device(args.device)] if args.device else [Cpu.device, *gpus]
    problems = sum(_problems(_check(device, partial(print, flush=True))) for device in devices)
    print(f"\nproblems: {problems}" if problems else "\nall is well")
    return int(problems > 0)


def _for_a_report(devices: list[str | torch.device]) -> int:
    """Whatever fails, it prints JSON. So even the CPU's kernels run in a child, which may crash."""
    checked = []
    for device in devices:
        try:
            checked.append(_check(read_device(device), lambda _: None, isolate=True))
        except Exception as error:
            checked.append({"device": _anonymous(str(device)), "error": _anonymous(first_line(error))})
    found = {
        "visionkern": version("visionkern"),
        "versions": {"torch": str(torch.__version__)} | versions_of(*_PACKAGES),
        "system": platform.platform(),
        "processor": processor_name(),
        "cores": os.cpu_count(),
        "threads": torch.get_num_threads(),
        "cpu_kernels": _C.instruction_sets(),
        "cuda_kernels": _anonymous(_cuda_build()),
        "environment": {name: _anonymous(os.environ[name]) for name in _VARIABLES if name in os.environ},
        "devices": checked,
        "problems": (problems := sum(map(_problems, checked))),
    }
    print(json.dumps(found, indent=2))
    return int(problems > 0)


def _anonymous(text: str) -> str:
    """Without addresses, the folders of paths, or the names of the user and the host."""
    text = re.sub(r"\w+://\S+", "<address>", text)
    names = [platform.node()]
    with suppress(KeyError, OSError, RuntimeError):  # a container's user may have no name
        text = text.replace(os.path.join(Path.home(), ""), "/")  # it may hold spaces
        names += [Path.home().name, getpass.getuser()]
    text = re.sub(r"(?<![\w.])(?:[A-Za-z]:|~)?(?:[\\/][^\s\\/:'\"]+)+[\\/]", ".../", text)
    for name in filter(None, names):
        text = re.sub(rf"(?<![^\W_]){re.escape(name)}(?![^\W_])", "<name>", text, flags=re.IGNORECASE)
    return text


def _cuda_build() -> str:
    if not find_spec("visionkern._cuda"):
        return "none; `pip install .` builds them, with nvcc on the PATH"
    try:
        cuda = import_module("visionkern._cuda")
    except ImportError as error:
        return f"they do not load: {error}"
    return f"for {cuda.architectures}, by CUDA {cuda.toolkit // 1000}.{cuda.toolkit % 1000 // 10}"


def _check(device: torch.device, say: Callable[[str], object], isolate: bool = False) -> dict[str, Any]:
    """Says a line for each kernel as it is checked. Gives each one's "ok" or fault, or the device's error."""
    try:
        processor = _open(device)
    except (ImportError, RuntimeError) as error:
        say(f"\n{device}: the kernels cannot run: {error}")
        return {"device": str(device), "error": _anonymous(str(error))}
    names, faults = names_on(processor.kind), partial(_faults, device, backend.current())
    # After one illegal access, CUDA fails every later call of that process.
    apart = isolate or isinstance(processor, Gpu)
    found: Iterator[str] = isolated(faults, names, _PATIENCE) if apart else map(faults, names)
    detail = (
        f"code for sm_{processor.target}"
        if isinstance(processor, Gpu)
        else f"{torch.get_num_threads()} threads"
    )
    say(f"\n{device}: {processor.name}, {detail}")
    kernels = {}
    for name, fault in zip(names, found, strict=True):
        say(f"  {name:<21} {f'FAILED: {fault}' if fault else 'ok'}")
        kernels[name] = _anonymous(fault) or "ok"
    memory = round(memory_of(device) / 1e9, 1)
    return {
        "device": str(device),
        "name": f"{processor.name}, {detail}",
        "memory_gb": memory,
        "kernels": kernels,
    }


def _problems(checked: dict[str, Any]) -> int:
    return 1 if "error" in checked else sum(each != "ok" for each in checked["kernels"].values())


def _open(device: torch.device) -> Cpu | Gpu:
    return (backend.processor_for(device) or Cpu()) if device == Cpu.device else backend.open_gpu(device)


def _faults(device: torch.device, backend_name: str, op: str) -> str:
    """What is wrong with an op, in each dtype. A child process has to be told the back end."""
    with backend.use(backend_name):
        processor = _open(device)
        found = {dtype: find_fault(KERNELS[op], processor, dtype) for dtype in all_cases()[op].dtypes}
    return "; ".join(f"{dtype}: {fault}" for dtype, fault in found.items() if fault)
