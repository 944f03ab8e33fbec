import json

import pytest
import torch
from accelerate.state import AcceleratorState

from python_tests.train import shapes
from visionkern.apps.cli import main
from visionkern.models.dq_detr.predictor import DqDetrPredictor
from visionkern.train import pictures


@pytest.fixture(autouse=True)
def as_in_a_new_process(monkeypatch, request):
    # These models are too small for two threads to gain, while the other test process has the other core.
    torch.set_num_threads(1)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    if "test_runs" not in request.node.nodeid:  # matplotlib would take most of the time
        monkeypatch.setattr(pictures, "_figure", lambda *_: b"")
    yield
    AcceleratorState._reset_state(True)


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    return shapes.write_dataset(tmp_path_factory.mktemp("shapes"))


@pytest.fixture(scope="session")
def pages(tmp_path_factory):
    return shapes.write_dataset(tmp_path_factory.mktemp("pages"), texts=True)


@pytest.fixture(scope="session")
def start(detr_peer, roberta_peer, tmp_path_factory):
    """A new DQ-DETR, with the paper's decoder."""
    folder = tmp_path_factory.mktemp("start")
    torch.manual_seed(0)
    DqDetrPredictor.warm_started(str(detr_peer[0]), str(roberta_peer[0]), detr_decoder=False).save(folder)
    return folder


@pytest.fixture
def train(data, tmp_path, capsys):
    """Runs the command into `tmp_path / out`. Gives its last record, or with `fails` what it said."""

    def run(model, *options, data=data, out="out", fails=False):
        usual = "--device", "cpu", "--image-size", 96, "--batch-size", 6, "--validate-every", 10_000
        options = "--hold-out", 0, *options
        status = main(
            [*map(str, ("train", data, "--model", model, "--out", tmp_path / out, *usual, *options))]
        )
        said = capsys.readouterr()
        assert status == fails, said.err
        return said.err if fails else json.loads(said.out)

    return run
