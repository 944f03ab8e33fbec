"""`run` and `predict_many` on folders, streams, videos and documents."""

import io
import json
import sys
import threading
from fractions import Fraction
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from itertools import count
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import av
import numpy as np
import pytest
import torch
from PIL import Image

import visionkern as vk
from python_tests.jobs.files import write_video
from visionkern.data.decoding.video import Camera
from visionkern.data.tracks import Tracker
from visionkern.models.detr.predictor import DetrPredictor
from visionkern.models.falcon.ocr import OcrPredictor


@pytest.fixture
def detect(run, detr_peer):
    def detect(*arguments, status=0):
        ended, out, err = run("run", *arguments, "--model", detr_peer[0], "--image-size", 64)
        assert ended == status, err
        return [json.loads(line) for line in out.splitlines()], err

    return detect


def write_pdf(path, pages=2):
    first, *others = (Image.new("RGB", (72, 72), (200, 90 * n, 0)) for n in range(pages))
    first.save(path, save_all=True, append_images=others)


def frames_of(path):
    with av.open(path) as file:
        return [(round(x.time, 3), x.to_image()) for x in file.decode(video=0)], file.duration / av.time_base


def test_folders_globs_and_lists_give_what_python_does(detect, detr_peer):
    Path("in/deep").mkdir(parents=True)
    Path("cat.png").rename("in/deep/a [1].png")
    write_pdf("in/b.pdf"), write_video("in/c.mp4", 3), Path("in/d.doc").touch()
    Path("list.txt").write_text("in/b.pdf\nin/c.mp4\nin/deep/a [1].png")
    lines, err = detect("in", "--every", 2, "--out", "in/seen")
    places = [(x["source"], x.get("page"), x.get("frame"), x.get("time")) for x in lines]
    assert places[1:4] == [("in/b.pdf", 2, None, None), ("in/c.mp4", None, 0, 0), ("in/c.mp4", None, 2, 0.2)]
    assert "skipped" in err[0] and err[-1].startswith("[5/5, ")
    assert sorted(x.name for x in Path("in/seen").iterdir()) == [
        "a [1].png",
        "b.000001.png",
        "b.000002.png",
        "c.mp4",
    ]
    for given in "in", "in/*", "list.txt":  # none takes what was just written
        assert detect(given, "--every", 2, "--out", "in/seen")[0] == lines
    model = vk.load(detr_peer[0])
    found = list(model.predict_many(Path("list.txt"), every=2, image_size=64))
    assert [x.to_dict() for x in found] == lines and found[2].plot().size == (64, 48)
    assert model("in/deep/a [1].png", image_size=64) == next(
        model.predict_many("in/**/*].png", image_size=64)
    )
    Path("bad.pdf").write_text("no")
    assert next(model.predict_many("bad.pdf", on_error="record")).error
    with pytest.raises(ValueError, match=r"bad\.pdf"):
        next(model.predict_many("bad.pdf"))


def test_a_glob_inside_the_output_folder_is_read_and_so_is_a_name_with_a_tilde(detect):
    Path("cat.png").rename("~cat.png")
    for number, given in enumerate(("*.png", "~cat.png"), 2):
        assert [x["source"] for x in detect(given, "--out", ".")[0]] == ["~cat.png"]
        assert Path(f"~cat-{number}.png").exists()


def test_no_model_is_loaded_for_inputs_that_cannot_be_read(run):
    status, out, err = run("run", "gone.png", "rtsp://127.0.0.1/a", "--model", "./nowhere")
    assert status == 1 and all(json.loads(line)["error"] for line in out.splitlines())
    assert err[0] == "error: gone.png: no such file or folder" and "only http and https" in err[1]


def test_a_piped_tiff_gives_every_page(detect, monkeypatch):
    write_pdf("two.tif")
    with open("two.tif", "rb") as file:
        monkeypatch.setattr(sys, "stdin", SimpleNamespace(isatty=bool, buffer=file))
        assert [x["page"] for x in detect("-")[0]] == [1, 2]


def test_a_document_is_read_by_ocr_and_without_earlier_figures(run, florence, florence_peer):
    for folder in "x_figures", "x-2_figures":
        Path(folder).mkdir()
        Image.new("RGB", (9, 9)).save(f"{folder}/a.png")
    status, out, _ = run("run", ".", "--out", "x.md", "--model", florence_peer[0], "--max-new-tokens", 3)
    wanted = florence.predict("cat.png", task="ocr", max_new_tokens=3).text
    assert status == 0 and json.loads(out)["text"] == wanted and wanted in Path("x.md").read_bytes().decode()


def test_urls_and_standard_input(detect, tmp_path, monkeypatch):
    write_pdf("two.pdf")
    Path("é %").symlink_to(".")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(
        sys, "stdin", SimpleNamespace(isatty=bool, buffer=io.BytesIO(Path("two.pdf").read_bytes()))
    )
    monkeypatch.setattr(SimpleHTTPRequestHandler, "log_message", lambda *_: None)
    with ThreadingHTTPServer(
        ("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)
    ) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        url, gone = (f"http://127.0.0.1:{server.server_port}/{x}" for x in ("é %25/cat.png?v=é", "gone.png"))
        try:
            lines, _ = detect("cat.png", url, gone, "-", "--out", "seen", status=1)
        finally:
            server.shutdown()
    assert [x["source"] for x in lines] == ["cat.png", url, gone, "-", "-"] and "404" in lines[2]["error"]
    torch.testing.assert_close(lines[0]["boxes"], lines[1]["boxes"], rtol=0, atol=1e-3)
    assert Path("seen/cat-2.png").exists() and Path("seen/stdin.000002.png").exists()


def test_a_camera_is_read_until_it_fails(detect):
    write_video("clip.mp4", 3)
    with mock.patch.object(Camera, "_open", lambda _: av.open("clip.mp4")):
        lines, err = detect("0", "--out", "seen.mkv", status=1)
    assert [x["frame"] for x in lines] == [0, 1, 2, 3] and err[-1].startswith("error: camera 0, frame 3")
    assert len(frames_of("seen.mkv")[0]) == 3


def test_a_video_keeps_its_timing_and_what_was_done_before_an_interrupt(detect):
    times = [0, 0.04, 0.1, 0.5, 0.533, 0.566]
    with av.open("clip.mkv", "w") as file:
        stream = file.add_stream("ffv1", 30, width=65, height=47)
        stream.codec_context.time_base = Fraction(1, 1000)
        for number, time in enumerate(times):
            frame = av.VideoFrame.from_image(Image.new("RGB", (65, 47), (40 * number, 200, 30)))
            frame.pts, frame.time_base = round(1000 * time), Fraction(1, 1000)
            file.mux(stream.encode(frame))
    detect("clip.mkv", "--threshold", 1, "--out", "seen.mp4")
    frames, length = frames_of("seen.mp4")
    assert [time for time, _ in frames] == times and length == pytest.approx(0.599, abs=0.002)
    assert np.allclose([x.getpixel((9, 9)) for _, x in frames], [(40 * n, 200, 30) for n in range(6)], atol=6)

    finish, calls = DetrPredictor._finish, count()

    def interrupted(*args):
        if next(calls) == 4:
            raise KeyboardInterrupt
        return finish(*args)

    with mock.patch.object(DetrPredictor, "_finish", interrupted):
        lines, _ = detect("clip.mkv", "--track", "--threshold", 0, "--out", "seen.mp4", status=130)
    assert len(frames_of("seen-2.mp4")[0]) == len(lines) == 4 and max(lines[1]["track_ids"]) > 0


def test_tracks_follow_objects_whatever_their_order():
    follow, ids = Tracker(), []
    for source, frame in *(("a", n) for n in range(6)), ("b", 0):
        boxes = torch.tensor([[3.0 * frame, 0, 3 * frame + 20, 20], [80, 50 - frame, 99, 90 - frame]])
        found = vk.Result(source, boxes=boxes, scores=torch.tensor([0.1, 0.9]), frame=frame)
        order = [] if frame == 3 else [frame % 2, 1 - frame % 2]
        ids.append(follow(found[order]).track_ids[order].tolist())
    assert ids == [[-1, -1], ids[1], ids[1], [], ids[1], ids[1], [-1, -1]] and sorted(ids[1]) == [0, 1]


def test_a_pdf_becomes_one_markdown_file(run, falcon_peers):
    write_pdf("my report.pdf", 4)
    boxes = torch.tensor([[0.0, 0, 200, 40], [10, 50, 110, 120], [0, 130, 200, 200]])
    page = vk.Result(boxes=boxes, labels=["doc_title", "image", "table"])
    detector = mock.Mock(side_effect=[page, ValueError("a `bad`\n--> page"), page, KeyboardInterrupt])
    flags = "--model", falcon_peers["ocr"][0], "--image-size", 64, "--max-new-tokens", 5, "--batch-size", 1
    with (
        mock.patch.object(OcrPredictor, "_detector", return_value=detector),
        mock.patch.object(OcrPredictor, "_text", side_effect=["Title", "<table></table>"] * 2),
    ):
        assert run("run", "my report.pdf", "--out", "out/a b.md", *flags)[0] == 130
    blocks = Path("out/a b.md").read_text().split("\n\n")
    figure = "![figure](a%20b_figures/my%20report.000001.1.png)"
    assert (
        blocks[:4] == ["<!-- page 1 -->", "# Title", figure, "<table></table>"]
        and "1 was cut off" in blocks[4]
    )
    assert blocks[5:8] == [
        "<!-- page 2 -->",
        "> **Missing text:** `page 2 could not be read: a 'bad' --> page`",
        "<!-- page 3 -->",
    ]
    assert "page 4 and what follows were not read" in blocks[-2]
    assert Image.open("out/a b_figures/my report.000003.1.png").size == (100, 70)
