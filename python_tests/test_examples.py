"""The scripts of examples/. The demo is run from the wheel, and the server's client with the server."""

import runpy
import sys
from importlib.metadata import packages_distributions
from pathlib import Path
from unittest import mock

import pytest
from PIL import Image

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run(name, *arguments):
        with mock.patch.object(sys, "argv", [name, *arguments]):
            runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return capsys.readouterr().out

    return run


def test_no_script_hides_a_package():
    """A script's folder comes first on its path."""
    packages = {*packages_distributions(), *sys.stdlib_module_names}
    assert not packages & {path.stem for path in EXAMPLES.glob("*.py")}


def test_accelerate(run):
    with mock.patch("logging.basicConfig"):
        assert 0 < float(run("accelerate_florence2.py").split()[-1]) < 1e-4


@pytest.mark.hub
def test_label_folder(run):
    assert "chelsea.jpg ['cat']" in run("label_folder.py", "--image-size", "480")
    assert len(list(Path("out/previews").iterdir())) == 3


@pytest.mark.hub
def test_with_supervision(run):
    assert set(run("with_supervision.py").split()) == {"cup", "spoon"}
    assert Image.open("out/supervision.png").size == (600, 400)
