"""Which code runs an op: a kernel for some instruction set or GPU, or the reference."""

import functools
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from importlib.util import find_spec

import torch

from .. import _C
from .processors import Cpu, Gpu

# A T4, and a card with cp.async and bfloat16. Only a development build has the emulator.
EMULATED = {"emulated_sm75": 75, "emulated_sm86": 86} if find_spec("visionkern._emulator") else {}

_BACKEND = os.environ.get("VISIONKERN_BACKEND") or "native"
if _BACKEND not in ("native", "strict", "reference", *EMULATED):
    raise ValueError(f"VISIONKERN_BACKEND is {_BACKEND!r}; it takes native, strict or reference")
if _cap := os.environ.get("VISIONKERN_CPU"):
    _C.use_instruction_set(_cap)

strict = _BACKEND in ("strict", *EMULATED)  # a kernel that cannot be used is an error, and not a warning
_name = "reference" if _BACKEND == "reference" else ""  # empty for the instruction set in use
_CPU = Cpu()


def available() -> list[str]:
    """The back ends that can take CPU tensors here."""
    return ["reference", *_C.instruction_sets(), *EMULATED]


def current() -> str:
    return _name or _C.instruction_set()


@contextmanager
def use(name: str) -> Iterator[None]:
    """Switches the whole process to one of `available()`. For tests and benchmarks."""
    before = _name, _C.instruction_set()
    try:
        _switch(*((name, before[1]) if name in ("reference", *EMULATED) else ("", name)))
        yield
    finally:
        _switch(*before)


def _switch(name: str, instruction_set: str) -> None:
    global _name
    _C.use_instruction_set(instruction_set)
    if name in EMULATED:
        import_module("visionkern._emulator").become(EMULATED[name])
    _name = name


if _BACKEND in EMULATED:
    _switch(_BACKEND, _C.instruction_set())


def processor_for(device: torch.device) -> Cpu | Gpu | None:
    """Whose kernels take the tensors of a device. None sends them to the reference."""
    if _name == "reference":
        return None
    if device == _CPU.device:
        return _emulator(_name) if _name else _CPU
    return _usable_gpu(device)


def multiplies_bfloat16() -> bool:
    """Whether the CPU kernels in use have an instruction for it."""
    return current() in ("avx512_bf16", "amx")


def on_gpu(device: torch.device) -> bool:
    """Whether work for this device is arranged as a GPU needs it."""
    return device.type != "cpu" or _name in EMULATED


def open_gpu(device: torch.device) -> Gpu:
    """Raises RuntimeError with the reason, if our kernels cannot run on the device."""
    if device.type != "cuda" or torch.version.hip:
        raise RuntimeError("they are written for the CPU and for NVIDIA GPUs")
    if not find_spec("visionkern._cuda"):
        raise RuntimeError("this build has no CUDA kernels; install it again with nvcc on the PATH")
    return Gpu(import_module("visionkern._cuda"), device)


def fall_back(message: str, stand_in: str = "Plain PyTorch") -> None:
    if strict:
        raise RuntimeError(message)
    warnings.warn(f"{message}. {stand_in} is used instead, which is slower", stacklevel=2)


@functools.cache
def _emulator(name: str) -> Gpu:
    return Gpu(import_module("visionkern._emulator"), _CPU.device)


@functools.cache
def _usable_gpu(device: torch.device) -> Gpu | None:
    try:
        return open_gpu(device)
    except (ImportError, RuntimeError) as error:
        fall_back(f"visionkern's kernels cannot run on {device}: {error}")
        return None
