"""The server as a real process."""

import importlib.util
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection
from pathlib import Path

import httpx
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import visionkern as vk

from .serving import KEY, body, load_of, png, send, serving, wait_for


@pytest.fixture(scope="module")
def small(photos):
    return [photo.resize((photo.width // 4, photo.height // 4)) for photo in photos]


@pytest.fixture(scope="module")
def official():
    """The Falcon server's own schemas, without the engine that its package would import."""
    folder = Path(importlib.util.find_spec("falcon_perception").origin).parent
    spec = importlib.util.spec_from_file_location("official_schemas", folder / "server/schemas.py")
    spec.loader.exec_module(sys.modules.setdefault(spec.name, importlib.util.module_from_spec(spec)))
    return sys.modules[spec.name]


def test_replies_have_the_official_fields(server, official, small, falcon):
    asked = official.PredictionRequest(**body(small[0], "dog", max_tokens=24, max_image_size=256))
    reply = server.post("/v1/predictions", json=asked.model_dump()).json()
    assert official.Response.model_fields.keys() <= reply.keys()
    parsed = official.Response.model_validate(reply, strict=True)
    alone = falcon.predict(small[0], "dog", task="segment", max_new_tokens=24, image_size=256)
    assert [x.rle for x in parsed.masks] == alone.masks.rle() and parsed.masks
    torch.testing.assert_close(torch.tensor([x.bbox for x in parsed.masks]), alone.boxes)
    assert parsed.output_tokens == parsed.num_decode_steps == len(alone.generations[0].token_ids)
    assert (
        0 < parsed.prefill_time_ms + parsed.decode_time_ms < parsed.inference_time_ms < parsed.total_time_ms
    )

    fields = asked.model_dump(exclude={"image"})
    uploaded = server.post("/v1/predictions/upload", data=fields, files={"image": png(small[0])}).json()
    assert uploaded["masks"] == reply["masks"] and uploaded["text"] == reply["text"] != ""
    health = official.HealthResponse.model_validate(server.get("/v1/health").json(), strict=True)
    assert health.supported_tasks == ["segmentation", "detection", "ground"]
    assert server.get("/v1/models").json()["data"][0]["id"] == health.model_id == reply["model"]


def test_sixteen_clients_good_and_bad(server, small, falcon):
    bad = [
        (400, {"json": body(b"no image", "dog")}),
        (400, {"json": body(png(small[0])[:200], "dog")}),
        (400, {"json": body(small[0], "")}),
        (400, {"json": body(small[0], "dog", task="ocr_plain")}),
        (400, {"json": body(small[0], "dog " * 9000)}),
        (400, {"json": {"image": {"url": str(server.base_url)}, "query": "dog"}}),
        (422, {"json": body(small[0], "dog", options={"layout": "a/model"})}),
        (422, {"content": b"{", "headers": {"Content-Type": "application/json"}}),
        (413, {"content": bytes(1_000_001)}),
        (401, {"json": body(small[0], "dog"), "headers": {"Authorization": "Bearer guess"}}),
    ]

    def client(number):
        status, request = bad[number % len(bad)]
        assert server.post("/v1/predictions", **request).status_code == status
        asked = body(small[number % 3], [f"thing {number}", "cat"][: 1 + number % 2], max_tokens=20 + number)
        return server.post("/v1/predictions", json=asked).raise_for_status().json()

    with ThreadPoolExecutor(16) as pool:
        replies = list(pool.map(client, range(32)))
    assert max(reply["avg_decode_batch_size"] for reply in replies) > 2
    for number, reply in enumerate(replies):
        options = {"task": "segment", "image_size": 96, "max_new_tokens": 20 + number}
        served = vk.Result.from_dict(reply["result"])
        alone = falcon.predict(small[number % 3], reply["query"].split(", "), **options)
        assert [x.token_ids for x in served.generations] == [x.token_ids for x in alone.generations]
        torch.testing.assert_close(served.boxes, alone.boxes)
        assert (served.masks.dense() != alone.masks.dense()).sum() <= 2 * len(alone.boxes)
    assert load_of(server) == (0, 0)


VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.sampled_from([10**400, -(10**400)])
    | st.floats()
    | st.text(max_size=5)
    | st.just("\ud800"),
    lambda inner: st.lists(inner, max_size=4),
    max_leaves=4,
)
OPTIONS = "threshold", "iou_threshold", "mask_threshold", "max_detections", "num_beams", "kind", "region"


@given(
    st.sampled_from(["image", "query", "task", "max_tokens", "min_image_size", "max_image_size", *OPTIONS]),
    VALUES,
)
def test_no_value_of_a_field_is_the_servers_fault(server, small, name, value):
    asked = body(small[1], "dog", max_tokens=2) | (
        {"options": {name: value}} if name in OPTIONS else {name: value}
    )
    reply = server.post(
        "/v1/predictions", content=json.dumps(asked), headers={"Content-Type": "application/json"}
    )
    assert reply.status_code in (200, 400, 422) and reply.json()


def test_only_the_page_and_health_need_no_key(server):
    with httpx.Client(base_url=server.base_url, trust_env=False) as stranger:
        routes = "/", "/v1/health", "/v1/status", "/v1/models", "/openapi.json"
        assert [stranger.get(route).status_code for route in routes] == [200, 200, 401, 401, 401]
    assert server.base_url.host == "127.0.0.1" and server.get("/openapi.json").is_success


def test_a_body_of_unstated_length_is_limited_too(server):
    assert server.post("/v1/predictions", content=iter([bytes(600_000)] * 2)).status_code == 413


def test_a_client_that_writes_before_it_reads_is_told_why(server):
    with closing(HTTPConnection(server.base_url.host, server.base_url.port)) as connection:
        connection.request(
            "POST", "/v1/predictions", bytes(9_000_000), {"X-API-Key": KEY, "Connection": "close"}
        )
        assert connection.getresponse().status == 413


def test_a_server_with_a_key_answers_to_any_name(server):
    assert server.get("/v1/status", headers={"Host": "proxy.example"}).is_success


def test_only_the_allowed_sites_pages_may_call(server):
    for origin, status in ("https://app.example", 200), ("https://other.example", 400):
        asking = {"Origin": origin, "Access-Control-Request-Method": "POST", "Authorization": ""}
        assert server.options("/v1/predictions", headers=asking).status_code == status


def test_a_client_that_leaves_is_freed_and_sigterm_drains(falcon_peers, small):
    options = "--model", falcon_peers["perception-300m"][0], "--image-size", 64, "--min-new-tokens", 300
    with (
        serving(*options, "--allow-host", "Proxy.Example:443") as (process, client),
        ThreadPoolExecutor(3) as pool,
    ):
        assert client.get("/v1/status", headers={"Host": "other.example"}).status_code == 403
        assert client.get("/v1/status", headers={"Host": "proxy.example"}).is_success
        # Left to run, these would take longer than any wait here, and would share the next one's steps.
        with send(client, json.dumps(body(small[0], [f"thing {i}" for i in range(2000)], max_tokens=300))):
            wait_for(lambda: load_of(client) == (0, 1))
            assert client.post("/v1/predictions", json=body(small[1], "dog", max_tokens=300)).is_success
            assert load_of(client) == (0, 1)  # the small request did not wait for it
        wait_for(lambda: load_of(client) == (0, 0))
        asked = body(small[1], "dog", max_tokens=300)
        assert client.post("/v1/predictions", json=asked).json()["avg_decode_batch_size"] == 1

        replies = [
            pool.submit(client.post, "/v1/predictions", json=asked | {"query": ["a"] * 8}) for _ in range(3)
        ]
        wait_for(lambda: sum(load_of(client)) + sum(reply.done() for reply in replies) >= 3)
        process.terminate()
        assert [reply.result().json()["output_tokens"] for reply in replies] == [2400] * 3
        assert process.wait(60) == 0


def test_the_example_client(server, small, falcon, tmp_path):
    small[0].save(tmp_path / "photo.png")
    script = Path(__file__).parents[2] / "examples/client.py"
    command = [
        sys.executable,
        script,
        tmp_path / "photo.png",
        "dog",
        "--url",
        str(server.base_url).rstrip("/"),
    ]
    said = subprocess.check_output(command, env={"VISIONKERN_API_KEY": KEY}, text=True)
    assert (
        said.count("dog [")
        == len(falcon.predict(small[0], "dog", image_size=96, max_new_tokens=64).boxes)
        > 0
    )
