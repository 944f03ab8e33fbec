"""A family is one folder and one line."""

import json
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

import visionkern as vk
from visionkern import models
from visionkern.apps.cli import main
from visionkern.models import families
from visionkern.models.source import resolved_name
from visionkern.train.families import family_of


@pytest.fixture
def toy(monkeypatch):
    monkeypatch.setattr(models, "__path__", [*models.__path__, str(Path(__file__).parent / "folders")])
    monkeypatch.setattr(families, "FOLDERS", [*families.FOLDERS, "toy"])
    yield
    for name in [name for name in sys.modules if name.startswith("visionkern.models.toy")]:
        del sys.modules[name]


def test_it_trains_loads_predicts_and_saves(toy, train, data, tmp_path, capsys):
    train("toy-tiny", "--from-scratch", "--steps", 60, "--power", 1)
    assert torch.load(tmp_path / "out/training_state.pt")["identity"]["power"] == 1
    model, paths = vk.load(tmp_path / "out", noun="squares"), [data / f"images/{i}.png" for i in range(3)]
    assert [x.text for x in model.predict_many(paths)] == ["0 squares", "1 squares", "2 squares"]
    assert model.predict(model.encode(paths[2]), at_most=1).text == "1 squares"
    model.save(tmp_path / "copy")
    assert (
        main(["run", str(paths[2]), "--model", str(tmp_path / "copy"), "--noun", "x", "--at-most", "1"]) == 0
    )
    assert json.loads(capsys.readouterr().out)["text"] == "1 x"
    assert train(tmp_path / "copy", "--steps", 1, out="tuned")["count"] < 0.25


def test_help_and_errors_know_it_without_its_code(toy, train, detr_peer, capsys):
    for command, words in ("run", "toy-base --noun --at-most"), ("train", "toy-tiny --power"):
        with pytest.raises(SystemExit):
            main([command, "--help"])
        said = "".join(capsys.readouterr().out.split())
        assert all(word in said for word in words.split())
    assert resolved_name("toy-base") == "toys/base@0123abc"
    with pytest.raises(ValueError, match="noun is for Toy"):
        vk.load(detr_peer[0], noun="cats")
    with pytest.raises(TypeError, match="'verb'"):
        vk.load(detr_peer[0], verb="count")
    with pytest.raises(ValueError, match="Florence-2, Toy and YOLO-World"):
        family_of(mock.Mock(family="Other"), "other")
    assert "has no --power" in train("florence-2-tiny", "--from-scratch", "--power", 1, fails=True)
    assert [x for x in sys.modules if x.startswith("visionkern.models.toy")] == ["visionkern.models.toy"]


@pytest.mark.parametrize("family", families.families(), ids=lambda family: family.name)
def test_a_record_names_code_that_exists(family):
    names = family.loader, *family.recipes.values(), *family.untrained.values(), *family.warm_starts.values()
    assert all(callable(family.code(name)) for name in filter(None, (*names, family.exporter)))
