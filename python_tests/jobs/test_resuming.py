import json
import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from unittest import mock

import psutil
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from visionkern.data import output
from visionkern.data.inputs import File, Item
from visionkern.jobs.journal import Journal
from visionkern.jobs.output import Output

from .files import write_video
from .journals import as_first_format, labelled, stopped_after


def content(path):
    path = Path(path)
    files = [path] if path.is_file() else filter(Path.is_file, path.rglob("*"))
    return {x.relative_to(path): x.read_bytes() for x in files}


@pytest.mark.parametrize("suffix", [".json", ""])
def test_stopping_anywhere_changes_nothing(label, yolo, folder, suffix):
    write_video("clip.mp4", 5)
    job = "photos", "clip.mp4", *yolo, "--previews", "photos/seen", "--out", f"to/out{suffix}"
    label(*job)
    whole, previews, real_write, real_move = (
        content("to"),
        content("photos/seen"),
        Output.finish,
        output._move,
    )
    os.rename("to", "whole")

    def written_and_stopped(*arguments):
        real_write(*arguments)
        raise KeyboardInterrupt

    def publishing(new, target, overwrite):
        if target.name == f"out{suffix}":
            raise KeyboardInterrupt
        real_move(new, target, overwrite)

    for stop in (
        *map(stopped_after, (0, 2, 5)),
        mock.patch.object(output, "_move", publishing),
        mock.patch.object(Output, "finish", written_and_stopped),
    ):
        with stop:
            label(*job, status=130)
    with labelled() as again:
        assert label(*job)["images"] == 8
    assert (again, content("to"), content("photos/seen")) == ([], whole, previews)
    assert sorted(os.listdir("to")) == sorted(os.listdir("whole"))


def during_the_job(action):
    real = Journal.add

    def add(self, item, record):
        real(self, item, record)
        if len(self) == 1:
            action()

    return mock.patch.object(Journal, "add", add)


def test_an_output_that_appears_meanwhile_costs_nothing(label, yolo):
    with during_the_job(lambda: Path("out.json").write_text("mine")):
        assert "exists" in label("photos", *yolo, "--out", "out.json", status=1)
    assert Path("out.json").read_text() == "mine"
    Path("photos/new.png").touch()
    with labelled() as again:
        assert "exists" in label("photos", *yolo, "--out", "out.json", status=1) and not again
    os.remove("photos/new.png")
    os.remove("out.json")
    with stopped_after(3):
        assert label("photos", *yolo, "--out", "out.json")["boxes"] == 15


def test_a_file_that_is_replaced_during_the_job_is_done_again(label, yolo, photos):
    with during_the_job(lambda: photos[0].resize((20, 30)).save("photos/a.JPG")):
        label("photos", *yolo, "--out", "out.jsonl")
    assert json.loads(Path("out.jsonl").read_text().splitlines()[0])["size"] == [20, 30]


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
    assert label("photos", *yolo, "--out", "c.jsonl", "--previews", "photos/images")["images"] == 5
    assert "a.json.images exists" in label("photos", *yolo, "--out", "photos/a.json", status=1)


def test_other_settings_are_refused(label, yolo, folder):
    model = folder / "model.pt"
    model.write_bytes(yolo[1].read_bytes())
    job = "photos", "--out", "out.jsonl", "--model", model, *yolo[2:]
    with stopped_after(1):
        label(*job, status=130)
    assert "whose threshold is 0.02, not 0.5" in label(*job, "--threshold", 0.5, status=1)
    assert "whose max_detections is 5, not None" in label(*job[:-2], status=1)
    assert "whose threshold" in label(*job, "--threshold", 0.5, "--overwrite", status=1)
    before = model.stat()
    os.utime(model, (1, 1))
    assert "weights" in label(*job, status=1)
    os.utime(model, ns=(before.st_atime_ns, before.st_mtime_ns))
    os.symlink(model, "another-name.pt")
    assert label(*job[:4], "another-name.pt", *job[5:], "--batch-size", 2)["images"] == 3


def test_a_change_to_the_models_settings_is_refused(label, detr_peer):
    job = "photos", "--model", shutil.copytree(detr_peer[0], "detr"), "--image-size", 64, "--out", "out.jsonl"
    with stopped_after(1):
        label(*job, status=130)
    config = json.loads(Path("detr/config.json").read_text())
    Path("detr/config.json").write_text(json.dumps(config | {"id2label": config["id2label"] | {"1": "imp"}}))
    assert "weights and settings" in label(*job, status=1)


def test_a_resume_follows_the_files(label, yolo, photos):
    write_video("photos/0.mp4", 2)
    photos[0].save("photos/1.png")
    Path("photos/2.png").write_text("not yet whole")
    job = "photos", *yolo, "--out"
    with stopped_after(6):
        label(*job, "to/out.json", status=130)
    os.remove("photos/1.png")
    photos[1].save("photos/2.png")
    photos[2].save("photos/a.JPG")
    photos[2].save("photos/0.jpg")  # which takes the stem of the video's frames
    with labelled() as again:
        label(*job, "to/out.json")
    assert again == ["photos/0.jpg", "photos/2.png", "photos/a.JPG", "photos/images/é b.webp"]
    os.rename("to", "resumed")
    label(*job, "to/out.json")
    assert content("resumed") == content("to")


@pytest.mark.parametrize("moved", [False, True])
def test_work_on_other_inputs_outlasts_a_job_without_them(label, yolo, moved):
    with stopped_after(2):
        label("photos/images", "photos", *yolo, "--out", "out.jsonl", status=130)
    if moved:
        os.rename("photos/images", "away")
    assert label("photos/a.png", *yolo, "--out", "out.jsonl")["images"] == 1
    if moved:
        os.rename("away", "photos/images")
    with labelled() as again:
        assert label("photos", *yolo, "--out", "out.jsonl", "--overwrite")["images"] == 3
    assert again == [] and not list(Path().glob("*progress*"))


@pytest.mark.parametrize("changed", [False, True])
@pytest.mark.parametrize("out", ["out.json", "out"])
def test_a_journal_of_format_1_resumes(label, yolo, photos, out, changed):
    write_video("clip.mp4", 2)
    job = "clip.mp4", "photos", *yolo, "--out", f"to/{out}"
    with stopped_after(4):
        label(*job, status=130)
    as_first_format(f"to/{out}", ["clip.mp4", "photos"])
    assert "whose threshold is 0.02, not 0.5" in label(*job, "--threshold", 0.5, status=1)
    os.rename("photos", "away")
    assert "bring that back" in label(job[0], *job[2:], status=1)
    os.rename("away", "photos")
    if changed:
        for name in "0.png", "a.png":
            photos[2].save(f"photos/{name}")
        os.utime("photos/a.png", (1, 1))
    with labelled() as again:
        label(*job)
    assert again == ["photos/0.png", "photos/a.png"] * changed + ["photos/images/é b.webp"]
    os.rename("to", "resumed")
    label(*job)
    assert content("resumed") == content("to")


@pytest.mark.parametrize("text", ["my notes", '{"version": 1}\n', "[]\n"])
def test_another_file_in_the_journals_place_is_left(label, yolo, text):
    Path("out.json.progress.jsonl").write_text(text)
    assert "not a job's journal" in label("photos", *yolo, "--out", "out.json", status=1)
    assert Path("out.json.progress.jsonl").read_text() == text


@settings(derandomize=True, deadline=None, max_examples=30)
@given(st.data())
def test_damage_to_a_journal_costs_only_its_lines(tmp_path_factory, data):
    items = [Item(File("a", "/a", (1, 2)), part) for part in range(6)]
    journal = Journal(path := tmp_path_factory.mktemp("journal") / "journal")
    journal.begin({}, {}, False)
    for item in items:
        journal.add(item, {"part": item.part})
    header, *entries = path.read_bytes().splitlines(keepends=True)
    spoiled = data.draw(st.sets(st.integers(0, 5)))
    for index in spoiled:
        entries[index] = entries[index][: data.draw(st.integers(0, 40))] + (b"" if index == 5 else b"\0\0\n")
    path.write_bytes(header + b"".join(entries))
    (journal := Journal(path)).begin({}, {}, False)
    assert {item.part for item in items if item not in journal} == spoiled
    for index in spoiled:
        journal.add(items[index], {"part": index})
    assert [record["part"] for _, record in Journal(path).records(items)] == list(range(6))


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
    env |= {"RAY_worker_niceness": "0"}  # or the other tests would starve its workers
    label("photos", *yolo, "--out", "whole.jsonl")
    job, started = ("photos", *yolo, "--out", "out.jsonl"), []

    def start(*options, **popen):
        command = [sys.executable, "-m", "visionkern", "label", "--device", "cpu", *map(str, job + options)]
        started.append(process := psutil.Popen(command, env=os.environ | env, **popen))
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
    workers = [x for x in process.children(recursive=True) if "ray::Actor" in " ".join(_command_of(x))]
    assert len(workers) == 2
    workers[0].kill()
    assert Path("out.jsonl.progress.jsonl").read_bytes().count(b"\n") < 250
    assert process.wait(240) == 0
    assert content("out.jsonl") == content("whole.jsonl")


def test_several_devices_outlive_a_worker_end_at_ctrl_c_and_resume(long_job, label):
    process, job = long_job("--device", "cpu,cpu", stderr=subprocess.PIPE, start_new_session=True)
    lost, kept = process.children()
    kept.suspend()  # or it might finish the job first
    lost.kill()
    while not (new := set(process.children()) - {lost, kept}):
        assert process.poll() is None
        time.sleep(0.01)
    os.killpg(process.pid, signal.SIGINT)  # as a terminal does
    with suppress(psutil.NoSuchProcess):
        kept.resume()
    assert b"Traceback" not in process.communicate()[1] and process.returncode == 130
    assert not any(each.is_running() for each in (kept, *new)) and not Path("out.jsonl").exists()
    label(*job, "--device", "cpu,cpu")
    assert content("out.jsonl") == content("whole.jsonl")


def _command_of(process):
    try:
        return process.cmdline()
    except psutil.Error:
        return []
