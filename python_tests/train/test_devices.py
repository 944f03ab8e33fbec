"""The command's choice of device and precision, on pretend cards."""

from unittest import mock

import pytest
import torch
from accelerate.state import AcceleratorState

from python_tests.cards import pretend_cards
from visionkern.train import run, state

FALCON = "falcon-perception-tiny", "--from-scratch", "--text-encoder", "none"


@pytest.fixture
def chosen(train):
    """The precision of a run on a GPU, which goes as far as the move of its model there."""

    def precision(*arguments):
        with (
            mock.patch.object(run, "PartialState"),
            mock.patch.object(run, "Accelerator") as accelerator,
            mock.patch.object(run, "Trainer", side_effect=ValueError("far enough")) as trainer,
        ):
            assert "far enough" in train(*arguments, "--device", "cuda", fails=True)
        settled = trainer.call_args.args[0].settings.precision
        assert accelerator.call_args.kwargs["mixed_precision"] == run.PRECISIONS[settled]
        return settled

    return precision


@pytest.mark.parametrize(
    ("capability", "wanted"), [((8, 0), ["bfloat16"] * 2), ((7, 5), ["float16", "float32"])]
)
def test_the_precision_follows_the_card_and_the_family(chosen, start, capability, wanted):
    with pretend_cards(1, capability):
        assert [chosen(start), chosen(*FALCON)] == wanted
        assert chosen(start, "--precision", "float32") == "float32"


@pytest.mark.parametrize("family", ["dq-detr", "florence-2", "yolo-world", "falcon"])
def test_a_rank_opens_its_own_card_alone(chosen, start, clip_folder, monkeypatch, family):
    monkeypatch.setenv("LOCAL_RANK", "2")
    arguments = {
        "dq-detr": [start],
        "florence-2": ["florence-2-tiny", "--from-scratch"],
        "yolo-world": ["yolo-world-n", "--from-scratch", "--text-encoder", clip_folder],
        "falcon": FALCON,
    }
    with pretend_cards(4) as opened:
        chosen(*arguments[family])
    assert opened == {2}


def test_a_run_resumes_in_the_precision_that_it_began_with(train, chosen, start, tmp_path):
    train(start, "--steps", 1)
    assert state.identity_in(tmp_path / "out")["precision"] == "float32"
    AcceleratorState._reset_state(True)
    assert "whose precision is 'float32'" in train(start, "--steps", 1, "--precision", "bfloat16", fails=True)
    with pretend_cards(1):
        assert chosen(start, "--steps", 1) == "float32"
    stored = torch.load(path := tmp_path / "out" / state.STATE_FILE)
    stored["identity"]["precision"] = "bfloat16"
    torch.save(stored, path)
    assert train(start, "--steps", 1)["step"] == 1
    stored["identity"]["precision"] = "float16"
    torch.save(stored, path)
    assert "holds a run in float16" in train(start, "--steps", 1, fails=True)
