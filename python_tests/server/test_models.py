"""Each family behind the same routes."""

import functools
import socket
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest
import torch

import visionkern as vk
from visionkern.apps.cli import main

from .serving import asking, body, png

OFFICIAL = {"max_tokens": 8192, "min_image_size": 256, "max_image_size": 1024}


def test_a_detector_takes_the_official_clients_fields(yolo_files, photos):
    with asking(model := vk.load(yolo_files[2]), image_size=(96, 96)) as client:
        reply = client.post(
            "/v1/predictions", json=body(photos[1], **OFFICIAL, options={"threshold": 0.1})
        ).json()
        form = {"options": '{"threshold": 0.1}'}
        uploaded = client.post("/v1/predictions/upload", data=form, files={"image": png(photos[1])}).json()
    alone = model.predict(photos[1], image_size=96, threshold=0.1)
    assert vk.Result.from_dict(reply["result"]) == alone and uploaded["masks"] == reply["masks"] != []
    assert [(x["label"], x["rle"]) for x in reply["masks"]] == [(label, {}) for label in alone.labels]


def test_florence2_captions(florence, photos):
    with asking(florence, max_new_tokens=6) as client:
        reply = client.post("/v1/predictions", json=body(photos[1], task="caption", **OFFICIAL)).json()
        assert client.get("/v1/health").json()["supported_tasks"][:3] == [
            "detection",
            "segmentation",
            "ocr_plain",
        ]
    assert reply["text"] == florence.predict(photos[1], task="caption", max_new_tokens=6).text


def test_ocr_plain_and_by_layout(falcon_peers, photos):
    def detector(page):
        return vk.Result(boxes=torch.tensor([[0.0, 0, 200, 90]]), scores=torch.ones(1), labels=["text"])

    with asking(model := vk.load(falcon_peers["ocr"][0]), layout=detector, max_new_tokens=4) as client:
        plain, page = (
            client.post("/v1/predictions", json=body(photos[1], "unread", task=task)).json()
            for task in ("ocr_plain", "ocr_layout")
        )
        assert client.get("/v1/health").json()["supported_tasks"] == ["ocr_layout", "ocr_plain"]
        for options, wanted in ({}, page), ({"kind": "text"}, plain):
            unnamed = client.post("/v1/predictions", json=body(photos[1], options=options)).json()
            assert unnamed["result"] == wanted["result"]
    assert plain["text"] == model.predict(photos[1], max_new_tokens=4, min_image_size=256).text
    (region,) = page["layout_regions"]
    assert region == {
        "category": "text",
        "bbox": [0, 0, 200, 90],
        "score": 1,
        "text": page["result"]["texts"][0],
    }
    assert plain["layout_regions"] == page["masks"] == []


def test_a_model_that_fails_is_a_500_and_the_server_goes_on(detr_peer, photos):
    with asking(model := vk.load(detr_peer[0]), image_size=(64, 64)) as client:
        hook = model.module.register_forward_hook(lambda *_: torch.empty(-1))
        assert client.post("/v1/predictions", json=body(photos[1])).status_code == 500
        hook.remove()
        assert client.post("/v1/predictions", json=body(photos[1])).status_code == 200


def test_urls_are_fetched_when_allowed(detr_peer, photos, tmp_path, monkeypatch):
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    (tmp_path / "moved").mkdir()
    (tmp_path / "moved/index.html").write_bytes(png(photos[1]))
    (tmp_path / "large").write_bytes(bytes(1_000_001))
    handler = functools.partial(SimpleHTTPRequestHandler, directory=tmp_path)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as files:
        threading.Thread(target=files.serve_forever, daemon=True).start()
        here = f"http://127.0.0.1:{files.server_port}"
        urls = {f"{here}/moved": 200, f"{here}/large": 413, f"{here}/gone": 400, "http://[": 400}
        urls |= {(tmp_path / "moved/index.html").as_uri(): 400}
        urls |= {"data:image/png;base64," + body(photos[1])["image"]["base64"].rstrip("="): 200}
        with asking(vk.load(detr_peer[0]), {"urls": True}, image_size=(64, 64)) as client:
            for url, status in urls.items():
                assert client.post("/v1/predictions", json={"image": {"url": url}}).status_code == status
        files.shutdown()


@pytest.mark.parametrize(
    ("options", "said"),
    [(("--api-key", ""), "empty"), (("--max-queue", 0), "--max-queue"), (("--num-beams", 2), "no option")],
)
def test_bad_flags_stop_it_at_once(detr_peer, capsys, options, said):
    assert main(["serve", "--model", str(detr_peer[0]), "--port", "0", *map(str, options)]) == 1
    assert said in capsys.readouterr().err


def test_a_port_in_use_is_named(capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert main(["serve", "--port", str(taken.getsockname()[1])]) == 1
    assert "another --port" in capsys.readouterr().err
