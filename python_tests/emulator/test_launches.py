"""The host code of the real `_cuda`, which the emulator replaces, against a stub of the CUDA runtime."""

import ctypes
import json
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch.utils.dlpack import to_dlpack

from visionkern import _emulator, masks
from visionkern.ops import kernel, processors
from visionkern.ops.cases import all_cases
from visionkern.ops.registry import KERNELS, names_on

PATH = Path(_emulator.__file__).with_name("libstubbed_cuda.so")
T4, H100, OTHER_H100, TOO_OLD, ABSENT = range(5)
# None of these allocates, waits or copies, and CUDA allows each while a stream is captured.
CAPTURABLE = {"cudaSetDevice", "cudaGetDeviceProperties", "cudaFuncGetAttributes", "cudaFuncSetAttribute"}
CAPTURABLE |= {"cudaLaunchKernel", "cudaGetLastError", "cudaGetErrorString"}

pytestmark = pytest.mark.skipif(not PATH.exists(), reason="built without nvcc")


class Machine:
    """torch's part is pretended: a CPU tensor passes for one on the device in use."""

    def __init__(self):
        self.cuda = module_from_spec(spec := spec_from_file_location("stubbed._cuda", PATH))
        spec.loader.exec_module(self.cuda)
        self.stub = ctypes.CDLL(str(PATH))
        self.stub.take_calls.restype = ctypes.c_char_p
        self.device, self.stream, self.workspaces = T4, 1, []

    def capsule(self, x):
        made, prototype = to_dlpack(x), ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
        address = prototype(("PyCapsule_GetPointer", ctypes.pythonapi))(made, b"dltensor")
        (ctypes.c_int32 * 2).from_address(address + 8)[:] = 2, self.device  # DLTensor's type and id of device
        return made

    def empty(self, words, dtype, device):
        assert device == torch.device("cuda", self.device)
        self.workspaces.append(words)
        return torch.empty(words, dtype=dtype)

    def bind(self, device, name, args):
        self.device, gpu = device, processors.Gpu(self.cuda, torch.device("cuda", device))
        args = [x.contiguous() if torch.is_tensor(x) else x for x in args]
        call = KERNELS[name].bind(gpu, args, KERNELS[name].allocate(args))
        self.calls()
        return call

    def calls(self, only=None):
        """Those that the runtime has had since the last time."""
        calls = [SimpleNamespace(**json.loads(line)) for line in self.stub.take_calls().splitlines()]
        return [each for each in calls if only in (None, each.call)]


@pytest.fixture(scope="module")
def loaded():
    return Machine()


@pytest.fixture
def machine(loaded, monkeypatch):
    cuda = SimpleNamespace(
        device=lambda _: nullcontext(),
        current_stream=lambda index: SimpleNamespace(cuda_stream=100 * index + loaded.stream),
    )
    monkeypatch.setattr(
        processors, "torch", SimpleNamespace(cuda=cuda, empty=loaded.empty, int32=torch.int32)
    )
    for module in processors, kernel:
        monkeypatch.setattr(module, "to_dlpack", loaded.capsule)
    loaded.workspaces.clear()
    return loaded


def attention(dim, dtype):
    return *torch.zeros(3, 70, 2, dim, dtype=dtype), masks.full([0, 70], [0, 70]), None, None, None


def test_the_module_needs_nothing_of_the_runtime_that_a_capture_forbids():
    def symbols(option):
        words = subprocess.check_output(["nm", "--dynamic", option, PATH], text=True).split()
        return {word.removesuffix("_v2") for word in words if word.lstrip("_").startswith("cu")}

    assert not symbols("--undefined-only")
    assert {name for name in symbols("--defined-only") if name.isalnum()} == CAPTURABLE


@pytest.mark.parametrize("device", [T4, H100], ids=["sm_75", "sm_90"])
@pytest.mark.parametrize("name", names_on("cuda"))
def test_every_launch_fits_its_card_and_goes_to_the_current_stream(machine, name, device):
    """A call is run, and then captured on another stream. The stub raises for a launch beyond the card."""
    cases = all_cases()[name]
    for sample in (sample for dtype in cases.dtypes for sample in cases.samples(dtype)):
        call, kernels = machine.bind(device, name, sample), []
        for machine.stream in 1, 2:
            machine.workspaces.clear()
            call()
            calls = machine.calls()
            launches = [each for each in calls if each.call == "cudaLaunchKernel"]
            assert calls[0].call == "cudaSetDevice" and {each.device for each in calls} == {device}
            assert {each.stream for each in launches} == {100 * device + machine.stream}
            assert all(each.threads % 32 == 0 for each in launches)
            kernels.append([each.kernel for each in launches])
        assert kernels[0] == kernels[1] and len(calls) == 1 + len(launches) and not machine.workspaces


@pytest.mark.parametrize("dim", [32, 64, 128])
@pytest.mark.parametrize(
    ("device", "dtype", "core"),
    [
        (T4, torch.float16, "TensorCore"),
        (T4, torch.bfloat16, "PlainCore"),
        (H100, torch.bfloat16, "TensorCore"),
    ],
)
def test_the_card_chooses_the_kernel(machine, device, dtype, core, dim):
    machine.bind(device, "hybrid_attention", attention(dim, dtype))()
    assert core in machine.calls("cudaLaunchKernel")[-1].kernel


def test_shared_memory_is_reserved_once_for_each_device_and_again_after_a_failure(machine):
    machine.bind(H100, "hybrid_attention", attention(128, torch.float16))()
    call = machine.bind(OTHER_H100, "hybrid_attention", attention(128, torch.float16))
    machine.stub.fail_next(b"cudaFuncSetAttribute")
    with pytest.raises(RuntimeError, match="CUDA could not reserve shared memory: error 719"):
        call()
    machine.calls()
    call(), call()
    calls = machine.calls()
    assert [each.call for each in calls].count("cudaFuncSetAttribute") == 1 and calls[-1].shared > 48 << 10


def test_an_op_launches_nothing_until_it_has_its_workspace(machine):
    args = attention(32, torch.float16)
    machine.bind(H100, "hybrid_attention", args)()
    (words,), _ = machine.workspaces, machine.calls()
    passed = [
        x if x is None else machine.capsule(x) for x in (*KERNELS["hybrid_attention"].allocate(args), *args)
    ]
    for given, missing, launches in (0, words, 0), (words - 1, words, 0), (words, 0, 2):
        workspace = machine.capsule(torch.empty(given, dtype=torch.int32)) if given else None
        assert machine.cuda.hybrid_attention(H100, 0, workspace, *passed) == missing
        assert len(machine.calls("cudaLaunchKernel")) == launches


def test_a_new_thread_selects_the_device_for_itself(machine):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(machine.bind(H100, "hybrid_attention", attention(32, torch.float32))).result()
    assert {each.device for each in machine.calls("cudaLaunchKernel")} == {H100}


def test_cards_are_described_or_refused(machine):
    assert [machine.cuda.describe(device) for device in (T4, H100)] == [("stub T4", 75), ("stub H100", 90)]
    for device, said in (
        (TOO_OLD, "find code for the device: error 209"),
        (ABSENT, "select the device: error 101"),
    ):
        with pytest.raises(RuntimeError, match=f"CUDA could not {said}"):
            machine.cuda.describe(device)
        assert not machine.stub.pending_error()


def test_a_failed_launch_is_raised_and_ends_its_op_alone(machine):
    call = machine.bind(T4, "hybrid_attention", attention(32, torch.float16))
    machine.stub.fail_next(b"cudaLaunchKernel")
    with pytest.raises(RuntimeError, match="CUDA could not launch a kernel: error 719"):
        call()
    assert not machine.stub.pending_error()
    call()
    assert [each.status for each in machine.calls("cudaLaunchKernel")] == [719, 0, 0]


def test_a_tensor_or_a_stream_of_another_device_is_refused(machine):
    machine.device, x = H100, torch.zeros(1, 1, 1, 8)
    for capsule, device in (to_dlpack(x), H100), (machine.capsule(x), T4):
        with pytest.raises(
            ValueError, match=f"a kernel on cuda:{device} was given a tensor of another device"
        ):
            machine.cuda.max_pool(device, 0, None, capsule, capsule, 1, 1)
    with pytest.raises(RuntimeError, match="CUDA could not launch a kernel: error 400"):
        machine.cuda.max_pool(H100, 100 * OTHER_H100, None, machine.capsule(x), machine.capsule(x), 1, 1)
