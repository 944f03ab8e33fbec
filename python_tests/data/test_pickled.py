import argparse
import collections
import datetime
import functools
import os
import subprocess
import sys
import types
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path, PureWindowsPath

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from visionkern.data.errors import CheckpointError
from visionkern.data.pickled import Foreign, attributes, read_pickled, state_dict

from ..peers.yolo_world import pretend_classes

WEIGHT = torch.arange(6.0).view(2, 3)


class Call:
    """Unpickles as a call."""

    def __init__(self, function, *args):
        self.call = function, args

    def __reduce__(self):
        return self.call


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.pt"


def adam_state():
    layer = torch.nn.Linear(2, 2)
    optimiser = torch.optim.AdamW(layer.parameters())
    layer(torch.ones(2)).sum().backward()
    optimiser.step()
    return optimiser


EXTRAS = {
    "arrays": lambda: [np.arange(4), np.zeros((0, 2), np.float32), np.array(["a", None], object)],
    "scalars": lambda: {np.int64(1): np.float32(2), "text": np.str_("a"), "flag": np.bool_(True)},
    "random": lambda: [np.random.RandomState(0), np.random.default_rng(0)],
    "paths": lambda: [Path("runs/train"), PureWindowsPath("C:/runs")],
    "sets": lambda: [{1, 2}, frozenset("ab"), set(), b"", range(3), slice(2)],
    "namespaces": lambda: [argparse.Namespace(a=1), types.SimpleNamespace(b=Path("x"))],
    "references": lambda: [functools.partial(max, 1), torch.nn.SiLU().forward, torch.nn.functional.silu],
    "containers": lambda: [collections.defaultdict(list, a=[1]), collections.deque([1, 2], 5)],
    "dates": lambda: datetime.datetime(2024, 2, 1, tzinfo=datetime.timezone.utc),
    "torch": lambda: [torch.device("cuda", 3), torch.float16, torch.Size([2])],
    "optimiser": lambda: [adam_state(), adam_state().state_dict()],
}


@pytest.mark.parametrize("kind", EXTRAS)
def test_what_trainers_keep_beside_the_weights_is_no_obstacle(path, kind):
    torch.save({"extra": EXTRAS[kind](), "weight": WEIGHT, "epoch": 3}, path)
    content = read_pickled(path)
    assert torch.equal(content["weight"], WEIGHT)
    assert content["epoch"] == 3


def test_objects_of_absent_packages_keep_their_attributes(path):
    with (
        pretend_classes("absent.log", "History") as (history,),
        pretend_classes("missing.config", "ConfigDict", base=dict) as (config,),
    ):
        torch.save([history(values=WEIGHT, count=2), config(size=640)], path)
    history, config = read_pickled(path)
    assert isinstance(history, Foreign)
    assert type(history).__name__ == "absent.log.History"
    assert torch.equal(history.values, WEIGHT)
    assert attributes(history)["count"] == 2
    assert attributes(config) == {"size": 640}


def test_a_pickled_module_gives_its_state_dict(path):
    heads = torch.nn.ModuleDict({"a": torch.nn.Linear(2, 2, bias=False)})
    model = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 1), torch.nn.BatchNorm2d(4), heads)
    torch.save(model, path)
    found = state_dict(read_pickled(path))
    torch.testing.assert_close(found, dict(model.state_dict()), rtol=0, atol=0)
    assert not any(tensor.requires_grad for tensor in found.values())


def test_no_function_of_the_file_is_called(path, tmp_path):
    mark = tmp_path / "mark"
    code = f"open({str(mark)!r}, 'w').close()"
    calls = [Call(eval, code), Call(exec, code), Call(open, str(mark), "w"), Call(Path.touch, mark)]
    torch.save([*calls, Call(subprocess.call, ["touch", str(mark)])], path)
    assert [isinstance(result, Foreign) for result in read_pickled(path)] == [True] * 5
    torch.save(Call(os.system, f"touch {mark}"), path)
    with pytest.raises(CheckpointError, match=r"without running its code.*system"):
        read_pickled(path)
    assert not mark.exists()


def test_no_module_of_the_file_is_imported(path, tmp_path, monkeypatch):
    with pretend_classes("installed_later", "Thing") as (thing,):
        torch.save(thing(size=1), path)
    (tmp_path / "installed_later.py").write_text("class Thing: pass")
    monkeypatch.syspath_prepend(tmp_path)
    assert read_pickled(path).size == 1
    assert "installed_later" not in sys.modules


def test_safe_globals_are_left_as_they_were(path):
    with torch.serialization.safe_globals([argparse.Namespace]):
        before = set(torch.serialization.get_safe_globals())
        torch.save([argparse.Namespace(a=1), Path("x")], path)
        assert read_pickled(path)[0].a == 1
        torch.save([Path("x"), Call(os.getcwd)], path)
        with pytest.raises(CheckpointError):
            read_pickled(path)
        assert set(torch.serialization.get_safe_globals()) == before


def test_threads_read_at_once(path):
    torch.save([argparse.Namespace(index=i, path=Path("x")) for i in range(200)], path)
    with ThreadPoolExecutor(4) as pool:
        assert [content[-1].index for content in pool.map(read_pickled, [path] * 40)] == [199] * 40


@pytest.mark.parametrize("name", ["model.pt", "model.safetensors", "model"])
@pytest.mark.parametrize(
    "save",
    [torch.save, functools.partial(torch.save, _use_new_zipfile_serialization=False), save_file],
    ids=["zip", "legacy", "safetensors"],
)
def test_the_format_is_told_from_the_content(tmp_path, name, save):
    save({"weight": WEIGHT}, tmp_path / name)
    assert torch.equal(read_pickled(tmp_path / name)["weight"], WEIGHT)


def truncated(path):
    torch.save(WEIGHT, path)
    path.write_bytes(path.read_bytes()[:-100])


def other_archive(path):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("weights/best.pt", "")


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize(
    ("write", "cause"),
    [
        (lambda path: None, "No such file"),
        (Path.mkdir, "directory"),
        (Path.touch, "empty"),
        (lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\n"), "git lfs pull"),
        (lambda path: path.write_text("<!DOCTYPE html>"), "not a file that torch.save wrote"),
        (truncated, "truncated"),
        (other_archive, "unpack it"),
        (lambda path: torch.jit.trace(torch.nn.ReLU(), WEIGHT).save(path), "TorchScript"),
    ],
)
def test_an_unreadable_file_is_named_with_the_cause(path, write, cause):
    write(path)
    with pytest.raises(CheckpointError, match=rf"model\.pt: .*{cause}"):
        read_pickled(path)
