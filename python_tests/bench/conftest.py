import pytest

from visionkern.apps import bench
from visionkern.apps.cli import main
from visionkern.bench import measure
from visionkern.bench.machine import DTYPES, Machine


@pytest.fixture
def machine(monkeypatch):
    """In place of measuring the peak rates, which takes a second."""
    made = Machine("x86_64", "avx2", 2, "2.9", "0.1", dict.fromkeys(DTYPES, 100.0), 3.0, "cpu", "Some CPU")
    monkeypatch.setattr(bench, "measure_machine", lambda *_: made)
    monkeypatch.setattr(measure, "_machine", lambda *_: made)
    return made


@pytest.fixture
def run(machine, capsys, tmp_path, monkeypatch):
    """The status, stdout and stderr of `visionkern bench`."""
    monkeypatch.chdir(tmp_path)

    def run(line):
        capsys.readouterr()
        return main(["bench", "--seconds", "0.001", *line.split()]), *capsys.readouterr()

    return run
