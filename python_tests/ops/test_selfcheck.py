"""A kernel is tried on first use, and a GPU that cannot run ours is not fatal."""

import sys
import warnings
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from visionkern import _emulator, ops, reference
from visionkern.ops import backend, processors, selfcheck
from visionkern.ops.cases import all_cases
from visionkern.ops.registry import KERNELS, names_on
from visionkern.runtime.recorder import record

X = torch.randn(3, 1, 9, 2, 32).half()


@pytest.mark.parametrize("name", names_on("cpu"))
@pytest.mark.parametrize("kernels", backend._C.instruction_sets(), indirect=True)
def test_every_cpu_kernel_passes(kernels, name):
    for dtype in all_cases()[name].dtypes:
        assert selfcheck.find_fault(KERNELS[name], processors.Cpu(), dtype) is None


@pytest.mark.parametrize("name", names_on("cuda"))
def test_every_cuda_kernel_passes(gpu, name):
    processor = backend.processor_for(torch.empty(0, device=gpu).device)
    for dtype in all_cases()[name].dtypes:
        assert selfcheck.trusted(KERNELS[name], processor, dtype)


@pytest.fixture
def calls(monkeypatch):
    """Those of channel attention, on an emulated GPU that has checked nothing yet."""
    with backend.use("emulated_sm86"):
        monkeypatch.setattr(backend.processor_for(X.device), "verdicts", {})
        monkeypatch.setattr(_emulator, "channel_attention", mock.Mock(wraps=_emulator.channel_attention))
        yield _emulator.channel_attention


def miscompiled(real=_emulator.channel_attention):
    return lambda *args: real(*args[:4], args[5], args[4], *args[6:])  # swaps q and k


def test_the_check_runs_once_for_each_dtype_and_disturbs_nothing(calls):
    counts, random_state = [], torch.get_rng_state()
    for x in X, X, X.float():
        with torch.inference_mode(), torch.device("meta"):
            ops.channel_attention(*x)
        counts.append(calls.call_count)
        calls.reset_mock()
    assert counts[0] == counts[2] > counts[1] == 2  # the first of two asks for workspace
    assert torch.equal(torch.get_rng_state(), random_state)


@pytest.mark.parametrize(
    ("fault", "said"), [(miscompiled(), "values differ"), (RuntimeError("no launch"), "no launch")]
)
def test_a_failed_check_warns_once_and_gives_the_references_answer(calls, monkeypatch, fault, said):
    calls.side_effect = fault
    with pytest.raises(RuntimeError, match=said):
        ops.channel_attention(*X)
    monkeypatch.setattr(backend, "strict", False)
    with pytest.warns(
        UserWarning, match=f"channel_attention fails its check on emulated sm_86 in .*16: .*{said}"
    ):
        assert torch.equal(ops.channel_attention(*X), reference.channel_attention(*X))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert record(lambda x: (ops.channel_attention(*x),), [X], X.device, False)[1] is None


def test_an_op_without_a_cuda_kernel_gets_its_reference_unchecked(gpu):
    ours, wanted = (next(all_cases()["convolve"].samples(torch.float32)) for _ in range(2))
    ours = [x.to(gpu) if torch.is_tensor(x) else x for x in ours]
    torch.ops.visionkern.convolve(*ours), KERNELS["convolve"].reference(wanted)
    torch.testing.assert_close(ours[0].cpu(), wanted[0], rtol=1e-4, atol=1e-4)
    assert ("convolve", torch.float32) not in backend.processor_for(ours[0].device).verdicts


def test_running_out_of_memory_is_no_verdict(calls):
    calls.side_effect = torch.OutOfMemoryError
    with pytest.raises(torch.OutOfMemoryError):
        ops.channel_attention(*X)
    assert not backend.processor_for(X.device).verdicts


def test_the_check_waits_until_a_capture_is_over(calls):
    with mock.patch.object(processors.Gpu, "is_capturing", return_value=True):
        ops.channel_attention(*X)
    assert calls.call_count == 2 and not backend.processor_for(X.device).verdicts


@pytest.mark.parametrize(("built", "said"), [(False, "no CUDA kernels"), (True, "driver is too old")])
def test_a_gpu_that_cannot_run_our_code_gets_one_warning(monkeypatch, built, said):
    monkeypatch.setattr(backend, "strict", False)
    monkeypatch.setattr(backend, "find_spec", lambda name: built)
    monkeypatch.setattr(torch.cuda.device, "__enter__", lambda self: None)
    monkeypatch.setattr(torch.cuda.device, "__exit__", lambda *_: False)
    old = SimpleNamespace(describe=mock.Mock(side_effect=RuntimeError("the driver is too old")))
    monkeypatch.setitem(sys.modules, "visionkern._cuda", old)
    with pytest.warns(UserWarning, match=said) as caught:
        assert [backend.processor_for(torch.device("cuda", 100 + built)) for _ in range(2)] == [None, None]
    assert len(caught) == 1


def test_each_launch_goes_to_the_tensors_device_and_its_current_stream(monkeypatch):
    kernels = mock.Mock(**{"describe.return_value": ("a card", 90), "op.return_value": 0})
    streams = iter([11, 22])
    monkeypatch.setattr(torch.cuda, "device", guard := mock.MagicMock())
    monkeypatch.setattr(
        torch.cuda, "current_stream", lambda index: SimpleNamespace(cuda_stream=(index, next(streams)))
    )
    launch = processors.Gpu(kernels, torch.device("cuda", 3)).bind("op", [], ["x"])
    launch(), launch()
    assert kernels.op.mock_calls == [mock.call(3, (3, stream), None, "x") for stream in (11, 22)]
    assert guard.call_args_list == [mock.call(3)] * 3


@pytest.mark.skipif(not backend.find_spec("visionkern._cuda"), reason="built without nvcc")
def test_the_real_module_has_every_kernel_and_names_a_missing_device():
    from visionkern import _cuda

    assert [name for name in KERNELS if hasattr(_cuda, name)] == names_on("cuda")
    with pytest.raises(RuntimeError, match="CUDA could not select the device"):
        _cuda.describe(100)
