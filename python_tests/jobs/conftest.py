import json

import pytest

from visionkern.apps.cli import main


@pytest.fixture
def folder(photos, tmp_path, monkeypatch):
    """The working folder, whose photos/ holds three images."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "photos/images").mkdir(parents=True)
    for photo, name in zip(photos, ("a.JPG", "a.png", "images/é b.webp"), strict=True):
        photo.save(tmp_path / "photos" / name)
    return tmp_path


@pytest.fixture
def yolo(yolo_files):
    return "--model", yolo_files[2], "--image-size", 96, "--threshold", 0.02, "--max-detections", 5


@pytest.fixture
def label(folder, capsys):
    """Gives the counts, or what it said if it is to fail."""

    def run(*arguments, status=0):
        capsys.readouterr()
        found, said = main(["label", "--device", "cpu", *map(str, arguments)]), capsys.readouterr()
        assert found == status, said.err
        return said.err if status else json.loads(said.out)

    return run
