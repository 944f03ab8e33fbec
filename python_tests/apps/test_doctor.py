"""On a GPU, no kernel's fault hides another's verdict."""

import getpass
import json
import os
import subprocess
import sys
import time
from unittest import mock

import torch

from visionkern import _emulator
from visionkern.apps import doctor
from visionkern.apps.cli import main
from visionkern.apps.isolation import isolated
from visionkern.ops import backend
from visionkern.ops.cases import all_cases
from visionkern.ops.registry import KERNELS


def with_bad_kernels(device, backend_name, op, faults=doctor._faults):
    """Runs in the child. As after an illegal access, no kernel works once append_kv has been launched."""

    def illegal(*_):
        for name in KERNELS:
            setattr(_emulator, name, mock.Mock(side_effect=RuntimeError("an illegal access")))
        raise RuntimeError("an illegal access")

    _emulator.append_kv, _emulator.copy_pages = illegal, lambda *_: os._exit(9)
    return faults(device, backend_name, op)


def test_an_illegal_access_and_a_crash_hide_no_other_op(monkeypatch, capsys):
    names = "append_kv", "add_norm", "copy_pages", "quantize_coords"
    monkeypatch.setattr(doctor, "names_on", lambda kind: names)
    monkeypatch.setattr(doctor, "_faults", with_bad_kernels)
    with backend.use("emulated_sm86"):
        assert main(["doctor", "--device", "cpu"]) == 1
    _, section, total = capsys.readouterr().out.split("\n\n")
    heading, *lines = section.splitlines()
    said = dict(line.split(maxsplit=1) for line in lines)
    assert heading.startswith("cpu: emulated sm_86") and total == "problems: 2\n"
    assert said.pop("append_kv").startswith("FAILED: torch.float32: an illegal access")
    assert said.pop("copy_pages") == "FAILED: its process ended with status 9"
    assert said == {"add_norm": "ok", "quantize_coords": "ok"}


def test_a_new_process_knows_every_op_without_importing_a_model_or_a_case():
    code = (
        "import sys; from visionkern.ops.registry import KERNELS; "
        "print('visionkern.ops.cases' in sys.modules, *KERNELS)"
    )
    has_cases, *known = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    compiled = {name for name in all_cases() if hasattr(backend._C, name) or hasattr(_emulator, name)}
    assert has_cases == "False" and set(known) == compiled


def test_a_hang_is_a_fault():
    began = time.monotonic()
    assert list(isolated(time.sleep, [99], 0.2)) == ["no answer in 0.2 s"]
    assert time.monotonic() - began < 20


def test_a_wrong_cpu_kernel_and_a_gpu_that_cannot_be_used_are_named(monkeypatch, capsys):
    monkeypatch.setattr(doctor, "names_on", lambda kind: ["append_kv", "add_norm"])
    monkeypatch.setattr("visionkern._C.append_kv", lambda *_: None)  # a child process would not see this
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(backend, "open_gpu", mock.Mock(side_effect=RuntimeError("the driver is too old")))
    assert main(["doctor"]) == 1
    _, cpu, gpu, total = capsys.readouterr().out.split("\n\n")
    assert [line.split()[0] for line in cpu.splitlines() if "FAILED" in line] == ["append_kv"]
    assert (gpu, total) == ("cuda:0: the kernels cannot run: the driver is too old", "problems: 2\n")


def crashing(device, backend_name, op):
    """Runs in the child."""
    return os._exit(9) if op == "add_norm" else ""


def test_json_outlives_every_failure_and_names_nobody(monkeypatch, capsys):
    for name, value in {
        "HOME": "/home/Ann Lee",
        "HF_TOKEN": "hf_secret",
        "OMP_WAIT_POLICY": "passive",
    }.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(getpass, "getuser", lambda: "alee")
    monkeypatch.setattr(doctor, "names_on", lambda kind: ["append_kv", "add_norm"])
    monkeypatch.setattr(doctor, "_faults", crashing)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    said = r"ALEE cannot open /home/Ann Lee/lib/x.so, C:\Users\al\y.dll or https://al:pass@example.org/z"
    monkeypatch.setattr(doctor, "read_device", mock.Mock(side_effect=[torch.device("cpu"), OSError(said)]))
    assert main(["doctor", "--json"]) == 1
    found = json.loads(out := capsys.readouterr().out)
    cpu, gpu = found["devices"]
    assert cpu["kernels"] == {"append_kv": "ok", "add_norm": "its process ended with status 9"}
    assert gpu == {"device": "cuda:0", "error": "<name> cannot open .../x.so, .../y.dll or <address>"}
    assert (found["problems"], found["versions"]["torch"]) == (2, torch.__version__)
    assert found["environment"]["OMP_WAIT_POLICY"] == "passive"
    assert "secret" not in out and os.path.dirname(os.path.dirname(doctor.__file__)) not in out
