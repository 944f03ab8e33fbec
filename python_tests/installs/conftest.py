import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest
import torch
from PIL import Image

import visionkern as vk
from python_tests.jobs.files import write_video
from python_tests.peers import florence2, layout, lora, vilt
from python_tests.train import shapes
from visionkern.models.dq_detr.predictor import DqDetrPredictor
from visionkern.ops import backend

from . import user

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="session")
def wheel():
    if not (found := sorted(ROOT.glob("build/wheel/*.whl"))):
        pytest.skip("needs the wheel that `make test` builds")
    return found[0]


@pytest.fixture(scope="session")
def workspace(
    florence_peer, falcon_peers, detr_peer, roberta_peer, yolo_files, clip_folder, tmp_path_factory
):
    """A folder of what the jobs of user.py read: a tiny checkpoint of each family, and some inputs."""
    folder = tmp_path_factory.mktemp("workspace")
    sources = {"florence2": florence_peer[0], "detr": detr_peer[0], "roberta": roberta_peer[0]}
    sources |= {f"falcon-{variant}": falcon_peers[variant][0] for variant in ("perception", "ocr")}
    for name, source in (sources | {"clip": clip_folder}).items():
        shutil.copytree(source, folder / name)
    shutil.copy(yolo_files[2], folder / "yolo-world.pt")
    for file in user.__file__, ROOT / "examples/demo.py", ROOT / "examples" / user.PHOTO:
        shutil.copy(file, folder)
    lora.make(florence2.read(florence_peer[0]), folder / "florence2-adapter", **lora.AS_RELEASED)
    DqDetrPredictor.warm_started(str(detr_peer[0]), str(roberta_peer[0])).save(folder / "grounder")
    vk.cpt.CPT(vk.cpt.Florence2Scorer(florence_peer[0])).save(folder / "cpt")
    vilt.make(folder / "vilt")
    layout.make(folder / "layout")
    shapes.write_dataset(folder / "data")
    write_video(folder / "clip.mp4", 3)
    page = Image.open(folder / user.PHOTO)
    page.save(folder / "pages.pdf", save_all=True, append_images=[page], resolution=200)
    (folder / "captions.csv").write_text(f"image,caption\n{user.PHOTO},a cat and a dog by a traffic light\n")
    return folder


@pytest.fixture
def environment(tmp_path):
    """The folder for one, which goes afterwards: torch alone takes gigabytes."""
    yield tmp_path / "environment"
    shutil.rmtree(tmp_path / "environment", ignore_errors=True)


@pytest.fixture
def run_jobs(workspace, environment, tmp_path):
    """Runs jobs of user.py in the environment, out of reach of the checkout, and gives their outcomes."""

    def run(*jobs):
        folder = shutil.copytree(workspace, tmp_path / "work")
        variables = os.environ | {"VISIONKERN_BACKEND": "strict", "CUDA_VISIBLE_DEVICES": ""}
        subprocess.run(
            [environment / "bin/python", "-I", "user.py", *jobs], cwd=folder, env=variables, check=True
        )
        return json.loads((folder / "outcomes.json").read_text())

    return run


@pytest.fixture
def assert_main_job(workspace, environment, tmp_path, monkeypatch):
    def check(outcome):
        assert isinstance(outcome, dict), outcome
        assert Path(outcome["package"]).is_relative_to(environment)
        best = backend._C.instruction_sets()[-1]
        assert outcome["backends"][-1] == best  # and so there is no emulator
        assert f"visionkern's kernels for {best}" in outcome["demo"] and "cup" in outcome["demo"]
        drawn, photo = Image.open(tmp_path / "work/out/demo.png"), Image.open(workspace / user.PHOTO)
        assert drawn.size == photo.size and drawn.tobytes() != photo.tobytes()
        assert outcome["doctor"].endswith("all is well\n") and outcome["run"]["size"] == [600, 400]
        assert outcome["label"]["images"] == 6 and "mAP" in outcome["eval"]
        monkeypatch.chdir(workspace)
        wanted = user.predictions()
        for name, stored in wanted.items():
            ours, theirs = map(vk.Result.from_dict, (outcome["predictions"][name], stored))
            assert theirs.text or len(theirs.boxes), name
            assert (ours.text, ours.labels) == (theirs.text, theirs.labels), name
            torch.testing.assert_close(ours.boxes, theirs.boxes, rtol=0, atol=0.05)
            torch.testing.assert_close(ours.scores, theirs.scores, rtol=0, atol=1e-4)

    return check
