"""What a request may not be, and what its client is told."""

import gc
import json
import tracemalloc
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageFile

import visionkern as vk
from visionkern.apps.server import replies
from visionkern.apps.server.requests import ImageSource, Options, Prediction, Question, interpret
from visionkern.models.florence2.decoder import Florence2Decoder
from visionkern.models.steps import Call

from .serving import asking, body, png

DOT = png(Image.new("RGB", (8, 8)))
JSON, FORM = "/v1/predictions", "/v1/predictions/upload"


@pytest.fixture(scope="module")
def client(florence):
    limits = {"origins": ["https://app.example"], "hosts": ["proxy.example"], "pixels": 1_000_000}
    with asking(florence, limits, max_new_tokens=2, image_size=(32, 32)) as client:
        yield client


@pytest.mark.parametrize(
    ("headers", "advice"),
    [
        ({}, None),
        ({"Origin": "http://127.0.0.1:7860"}, None),
        ({"Origin": "https://app.example", "Sec-Fetch-Site": "cross-site"}, None),
        ({"Origin": "https://behind.example", "Sec-Fetch-Site": "same-origin"}, None),
        ({"Origin": "http://proxy.example:8080", "Host": "proxy.example:8080"}, None),
        ({"Host": "[::1]:7860"}, None),
        ({"Host": "App.Localhost.:7860"}, None),
        ({"Origin": "https://other.example"}, "--allow-origin https://other.example"),
        ({"Origin": "http://127.0.0.1:3000"}, "--allow-origin http://127.0.0.1:3000"),
        ({"Origin": "https://127.0.0.1:7860", "Sec-Fetch-Site": "cross-site"}, "--allow-origin"),
        ({"Origin": "null"}, "--allow-origin"),
        ({"Host": "localhost.other.example"}, "--allow-host localhost.other.example"),
        ({"Host": "other.example:7860", "Origin": "http://other.example:7860"}, "--allow-host other.example"),
    ],
)
def test_no_other_sites_page_is_served(client, headers, advice):
    reply = client.post(FORM, files={"image": DOT}, headers=headers)
    assert reply.status_code == (403 if advice else 200)
    assert not advice or advice in reply.json()["detail"]


def test_any_site_may_be_allowed(florence):
    with asking(florence, {"origins": ["*"]}) as client:
        assert client.get("/v1/models", headers={"Origin": "null", "Host": "other.example"}).is_success


@settings(max_examples=20)
@given(st.text("abct_", min_size=1) | st.sampled_from([*Options.model_fields, "batch_size", "image_size"]))
def test_no_field_is_ignored(client, name):
    asked, image = body(DOT), {"image": DOT}
    for reply in (
        client.post(JSON, json=asked | {name: 1}),
        client.post(JSON, json={"image": asked["image"] | {name: 1}}),
        client.post(JSON, json=asked | {"options": {f"{name}s": 1}}),
        client.post(FORM, files=image, data={name: 1}),
        client.post(FORM, files=image | {name: DOT}),
        client.post(FORM, files=image, data={"options": json.dumps({f"{name}s": 1})}),
    ):
        assert reply.status_code == 422 and f"no field '{name}" in reply.text


def test_a_misplaced_field_is_told_its_place(client):
    assert "inside options" in client.post(JSON, json=body(DOT, threshold=0.5)).text
    assert "inside options" in client.post(FORM, files={"image": DOT}, data={"threshold": 0.5}).text
    assert "body" in client.post(f"{JSON}?threshold=0.5", json=body(DOT)).json()["detail"]
    assert "more than one image" in client.post(FORM, files=[("image", DOT)] * 2).json()["detail"]
    schemas = client.get("/openapi.json").json()["components"]["schemas"]
    assert all(schemas[x.__name__]["additionalProperties"] is False for x in (Prediction, ImageSource))


PART = b'--b\r\nContent-Disposition: form-data; name="image"; filename="a"\r\n\r\n'
MALFORMED = {
    "numbers": ("application/json", json.dumps(body(DOT, [1] * 300_000))),
    "fewer numbers": ("application/json", json.dumps(body(DOT, [1] * 19_000))),
    "lists": ("application/json", "[" + "[]," * 300_000 + "[]]"),
    "fields": ("application/json", json.dumps({str(i): 1 for i in range(19_000)})),
    "deep": ("application/json", "[" * 19_000),
    "digits": ("application/json", '{"max_tokens": ' + "9" * 900_000 + "}"),
    "long field": ("application/json", json.dumps(body(DOT) | {"x" * 900_000: 1})),
    "long task": ("application/json", json.dumps(body(DOT, task="x" * 900_000))),
    "long blank": ("application/json", json.dumps(body(DOT, " " * 900_000))),
    "encoded": ("application/x-www-form-urlencoded", "&" * 900_000),
    "parts": ("multipart/form-data; boundary=b", (PART + b"\r\n") * 2000 + b"--b--"),
    "near parts": ("multipart/form-data; boundary=b", PART + b"\r\n--bx" * 150_000 + b"\r\n--b--"),
}


@pytest.mark.parametrize("name", MALFORMED)
def test_a_malformed_request_costs_little_and_is_not_quoted(client, name):
    content_type, content = MALFORMED[name]
    tracemalloc.start()
    try:
        reply = client.post(
            FORM if "form" in content_type else JSON, content=content, headers={"Content-Type": content_type}
        )
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert reply.status_code in (400, 422) and len(reply.content) < 3000 and peak < 8_000_000
    assert name != "deep" or "nested too deeply" in reply.text


def test_a_refused_request_is_freed_without_the_garbage_collector(client):
    cut_off = png(Image.new("RGB", (8, 8)))[:45] + bytes(600_000)
    contents = (
        '"' + "a" * 900_000,
        json.dumps(body(cut_off)),
        json.dumps(body(DOT + bytes(600_000), task="x")),
    )
    gc.disable()
    tracemalloc.start()
    try:
        for content in contents:
            assert client.post(
                JSON, content=content, headers={"Content-Type": "application/json"}
            ).is_client_error
        ours = tracemalloc.take_snapshot().filter_traces([tracemalloc.Filter(False, "*httpx*")])
    finally:
        tracemalloc.stop()
        gc.enable()
    assert max(trace.size for trace in ours.traces) < 500_000


@pytest.mark.parametrize("size", [(1001, 1000), (1, 65_536)])
def test_a_large_image_is_refused_from_its_header(client, size):
    image = png(Image.new("1", size))
    with mock.patch.object(ImageFile.ImageFile, "load") as decode:
        reply = client.post(FORM, files={"image": image})
    assert reply.status_code == 413 and f"{size[0]} x {size[1]}" in reply.text and not decode.called


def test_options_have_ceilings_that_the_servers_flags_raise(florence, falcon, yolo_files):
    for model, fields, most, raised in [
        (florence, lambda x: {"options": {"num_beams": x}}, 10, {"num_beams": 11}),
        (
            vk.load(yolo_files[2]),
            lambda x: {"options": {"max_detections": x}},
            3000,
            {"max_detections": 3001},
        ),
        (falcon, lambda x: {"max_image_size": x}, 1024, {"image_size": (1025, 1025)}),
        (falcon, lambda x: {"max_image_size": x, "task": "detect"}, 2048, {"image_size": (2049, 2049)}),
    ]:
        interpret(Question(**fields(most)), model, {})
        with pytest.raises(ValueError, match=f"at most {most} here; .* --"):
            interpret(Question(**fields(most + 1)), model, {})
        assert raised.items() <= interpret(Question(**fields(most + 1)), model, raised).call.options.items()


def test_a_query_has_limits(florence):
    for fits, longer in [
        ("a" * 10_000, "a" * 10_001),
        (["a" * 10_000] * 10, ["a" * 10_000] * 10 + ["a"]),
        (["a, b"] * 2048, ["a"] * 2049),
    ]:
        assert interpret(Question(query=fits), florence, {}).prompt
        with pytest.raises(ValueError, match="a query has at most"):
            interpret(Question(query=longer), florence, {})


@pytest.mark.parametrize(
    "result", [vk.Result(labels=["\U0001f415" * 10_000] * 3000), vk.Result(spans=[[(0, 1)] * 2000] * 3000)]
)
def test_a_prompt_is_not_multiplied_into_a_huge_reply(result):
    with pytest.raises(ValueError, match="the reply would take over"):
        replies.reply(None, "m", "", result, None, 0)


def test_running_out_of_memory_is_not_the_clients_fault(client, florence):
    for owner, name, failure in [
        (Call, "plan", MemoryError),
        (ImageFile.ImageFile, "load", MemoryError),
        (json, "loads", MemoryError),
        (Florence2Decoder, "image_tokens", lambda *_: torch.empty(1 << 60, dtype=torch.uint8)),
    ]:
        florence.clear_cache()
        with mock.patch.object(owner, name, side_effect=failure):
            reply = client.post(JSON, json=body(DOT))
        assert reply.status_code == 503 and reply.headers["Retry-After"]
        assert client.post(JSON, json=body(DOT)).is_success
