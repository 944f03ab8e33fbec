"""Runs one test, written with CPU tensors, on any back end."""

import os
from contextlib import contextmanager, nullcontext
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from visionkern.ops import backend, hybrid, sdpa
from visionkern.ops.kernel import Kernel
from visionkern.ops.registry import KERNELS as NATIVE_OPS

# In a rehearsal of the GPU check, the tests for "cuda" need no GPU: this emulated card takes them.
STAND_IN = os.environ.get("VISIONKERN_REHEARSAL")
GPUS = ["cuda"] if STAND_IN or torch.cuda.is_available() else []
CUDA = ["emulated_sm75", "emulated_sm86", *GPUS]
KERNELS = [*backend._C.instruction_sets(), *CUDA]
if not backend.EMULATED:
    raise ImportError("the tests need a build with the emulator, as `make test` makes")


def with_kernels(names):
    """Pairs of a back end and an op that has a kernel there."""
    return [
        (back_end, name)
        for name in names
        for back_end in KERNELS
        if ("cuda" if back_end in CUDA else "cpu") in NATIVE_OPS[name].devices
    ]


class Ferry(TorchDispatchMode):
    """Carries each of our ops to a device, with its tensors' strides, offsets and surroundings, and back."""

    def __init__(self, device, backend_there=None):
        super().__init__()
        self.device, self.backend_there = device, backend_there

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kernel = NATIVE_OPS.get(func.name().removeprefix("visionkern::"))
        if kernel is None or "cuda" not in kernel.devices:
            return func(*args, **kwargs or {})
        copies = {}

        def whole(x):
            return torch.empty(0, dtype=x.dtype).set_(x.untyped_storage())

        def carry(x):
            if not (torch.is_tensor(x) and x.is_cpu):
                return x
            if (key := x.untyped_storage().data_ptr()) not in copies or not key:
                copies[key] = whole(x).to(self.device, copy=True)
            return copies[key].as_strided(x.shape, x.stride(), x.storage_offset())

        carried = [carry(x) for x in args]
        with backend.use(self.backend_there) if self.backend_there else nullcontext():
            results = func(*carried)
        for i in kernel.mutated:
            whole(args[i]).copy_(copies[args[i].untyped_storage().data_ptr()])
        return results.cpu() if torch.is_tensor(results) else results and tuple(x.cpu() for x in results)


def poisoned(kernel, args, allocate=Kernel.allocate):
    """So that an element which a kernel never writes cannot be right by luck."""
    return tuple(x.fill_(torch.nan if x.is_floating_point() else -99) for x in allocate(kernel, args))


@contextmanager
def running_on(name):
    ferry = Ferry("cpu", STAND_IN) if STAND_IN else Ferry("cuda")
    with mock.patch.object(Kernel, "allocate", poisoned), ferry if name == "cuda" else backend.use(name):
        yield


def arranged_for_a_gpu():
    """Buckets, graphs and batches as on a GPU, over the CPU's kernels for speed."""
    return mock.patch.dict(backend.EMULATED, {"": 0})


@contextmanager
def attention_at_any_size():
    """Sends even tiny calls with torch's signatures to the kernel, and gives a spy on its launches."""
    if not backend.current().startswith(("avx", "amx")):
        pytest.skip("without AVX2, attention with torch's signatures is torch's")
    spy = mock.patch.object(hybrid, "attend", wraps=hybrid.attend)
    with mock.patch.object(sdpa, "slower", return_value=None), spy as launches:
        yield launches
