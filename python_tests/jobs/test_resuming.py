import os
import signal
import sys
import time
from pathlib import Path
from unittest import mock

import psutil
import pytest
import torch

from visionkern.jobs.journal import Journal
from visionkern.jobs.output import Output

from .files import write_video


def stopped_after(count):
    real = Journal.add

    def add(self, record):
        if len(self) == count:
            self._file.write(b'{"schema_version": 1, "sou')
            raise KeyboardInterrupt
        real(self, record)

    return mock.patch.object(Journal, "add", add)


def content(path):
    path = Path(path)
    files = [path] if path.is_file() else filter(Path.is_file, path.rglob("*"))
    return {x.relative_to(path): x.read_bytes() for x in files}


@pytest.mark.parametrize("suffix", [".jsonl", ""])
def test_stopping_anywhere_changes_nothing(label, yolo, folder, suffix):
    write_video("clip.mp4", 5)
    job = "photos", "clip.mp4", *yolo, "--previews", "photos/seen", "--out"
    label(*job, f"whole{suffix}")
    real_write = Output.finish

    def written_and_stopped(*arguments):
        real_write(*arguments)
        raise KeyboardInterrupt

    renaming = mock.patch.object(Path, "replace", side_effect=KeyboardInterrupt)
    for stop in (
        *map(stopped_after, (0, 2, 5)),
        renaming,
        mock.patch.object(Output, "finish", written_and_stopped),
    ):
        with stop:
            label(*job, f"out{suffix}", status=130)
    assert label(*job, f"out{suffix}")["images"] == 8
    assert content(f"out{suffix}") == content(f"whole{suffix}")
    assert {x.name for x in folder.iterdir()} == {"photos", "clip.mp4", f"out{suffix}", f"whole{suffix}"}


def during_the_job(action):
    real = Journal.add

    def add(self, record):
        real(self, record)
        if len(self) == 1:
            action()

    return mock.patch.object(Journal, "add", add)


def test_an_output_that_appears_meanwhile_costs_nothing(label, yolo):
    with during_the_job(lambda: Path("out.json").write_text("mine")):
        assert "exists" in label("photos", *yolo, "--out", "out.json", status=1)
    assert Path("out.json").read_text() == "mine"
    os.remove("out.json")
    with stopped_after(3):
        assert label("photos", *yolo, "--out", "out.json")["boxes"] == 15


def test_a_folder_that_goes_away_stops_the_job(label, yolo):
    job = "photos", *yolo, "--out", "out.json", "--batch-size", 1
    with during_the_job(lambda: os.rename("photos", "away")):
        assert "has gone" in label(*job, status=1)
    os.rename("away", "photos")
    assert label(*job) == {"images": 3, "boxes": 15, "failed": 0}


def test_what_a_job_made_is_no_later_jobs_input(label, yolo):
    write_video("photos/clip.mp4", 2)
    for out in "photos/set", "photos/a.json", "b.jsonl":
        assert label("photos", *yolo, "--out", out, "--previews", f"photos/{out[-1]}")["images"] == 5
    os.remove("photos/a.json")
    assert "another job's pictures" in label("photos", *yolo, "--out", "photos/a.json", status=1)


def test_other_settings_are_refused(label, yolo, photos, folder):
    model = folder / "model.pt"
    model.write_bytes(yolo[1].read_bytes())
    job = "photos", "--out", "out.jsonl", "--model", model, *yolo[2:]
    with stopped_after(1):
        label(*job, status=130)
    assert "whose threshold is 0.02, not 0.5" in label(*job, "--threshold", 0.5, status=1)
    assert "whose max_detections is 5, not None" in label(*job[:-2], status=1)
    photos[0].save("photos/new.jpg")
    assert "list of files" in label(*job, status=1)
    os.remove("photos/new.jpg")
    before = model.stat()
    os.utime(model, (1, 1))
    assert "weights" in label(*job, status=1)
    os.utime(model, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert label(*job, "--batch-size", 2)["images"] == 3


def test_a_job_resumes_only_with_its_own_precision(label, detr_peer):
    job, int8 = ("photos", "--model", detr_peer[0], "--image-size", 64, "--out"), ("--quantize", "int8")
    with stopped_after(1):
        label(*job, "plain.jsonl", status=130)
        label(*job, "int8.jsonl", *int8, status=130)
    assert "quantize" not in Path("plain.jsonl.progress.jsonl").read_text()
    assert "whose dtype is None, not 'bfloat16'" in label(
        *job, "plain.jsonl", "--dtype", "bfloat16", status=1
    )
    assert "whose quantize is None, not 'int8'" in label(*job, "plain.jsonl", *int8, status=1)
    assert "whose quantize is 'int8', not None" in label(*job, "int8.jsonl", status=1)
    assert label(*job, "plain.jsonl")["images"] == label(*job, "int8.jsonl", *int8)["images"] == 3


@pytest.fixture
def long_job(label, yolo, photos):
    """Starts it as a process, and returns once that has done some. whole.jsonl is what it should write."""
    for number in range(300):
        photos[number % 3].resize((40 + number, 64)).save(f"photos/{number}.jpg")
    # Rounding depends on the number of threads, and each of Ray's workers is to have one.
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    env = {"OMP_NUM_THREADS": "1", "RAY_ADDRESS": "local", "RAY_OVERRIDE_RESOURCES": '{"CPU": 2}'}
    env |= {"HOME": os.getcwd()}  # for Ray's token
    label("photos", *yolo, "--out", "whole.jsonl")
    job, started = ("photos", *yolo, "--out", "out.jsonl"), []

    def start(*options):
        command = [sys.executable, "-m", "visionkern", "label", "--device", "cpu", *map(str, job + options)]
        started.append(process := psutil.Popen(command, env=os.environ | env))
        progress = Path("out.jsonl.progress.jsonl")
        while not (progress.exists() and progress.read_bytes().count(b"\n") > 10):
            assert process.poll() is None
            time.sleep(0.01)
        return process, job

    yield start
    torch.set_num_threads(threads)
    for process in started:
        if process.poll() is None:
            process.send_signal(signal.SIGINT)
            process.wait()


def test_a_killed_process_resumes(long_job, label):
    process, job = long_job()
    process.kill()
    process.wait()
    assert not Path("out.jsonl").exists()
    label(*job)
    assert content("out.jsonl") == content("whole.jsonl")


def test_ray_outlives_a_worker(long_job):
    process, _ = long_job("--ray", "--workers", 2)
    workers = [x for x in process.children(recursive=True) if "_Actor" in " ".join(_command_of(x))]
    assert len(workers) == 2
    workers[0].kill()
    assert Path("out.jsonl.progress.jsonl").read_bytes().count(b"\n") < 250
    assert process.wait(240) == 0
    assert content("out.jsonl") == content("whole.jsonl")


def _command_of(process):
    try:
        return process.cmdline()
    except psutil.Error:
        return []
