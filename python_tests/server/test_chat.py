"""OpenAI's route, through its official client, and Prometheus's."""

import base64
import json
import time
from unittest import mock

import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families

import visionkern as vk
from visionkern.apps.server.dispatcher import Dispatcher, Job
from visionkern.engine.loop import Engine

from .serving import KEY, asking, load_of, png, wait_for


def messages(image, text):
    """As docling sends them."""
    url = f"data:image/png;base64,{base64.b64encode(png(image.convert('RGBA'))).decode()}"
    parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": text}]
    return [{"role": "user", "content": parts}]


def official(client, key=KEY):
    return openai.OpenAI(
        api_key=key, base_url=str(client.base_url.join("/v1")), http_client=client, max_retries=0
    )


def test_falcon_ocr_answers_docling_whole_or_streamed(falcon_peers, photos):
    model, step = vk.load(falcon_peers["ocr"][0]), Engine.step
    wanted = model.predict(photos[1], image_size=64, min_image_size=64, max_new_tokens=24)
    asked = {
        "model": "falcon-ocr",
        "max_tokens": 4096,
        "temperature": 0.0,
        "messages": messages(photos[1], ""),
    }
    with asking(model, image_size=(64, 64), max_new_tokens=24) as client:
        create = official(client).chat.completions.create
        reply = create(**asked)
        assert (reply.choices[0].message.content, reply.choices[0].finish_reason) == (wanted.text, "length")
        assert reply.usage.completion_tokens == 24 < reply.usage.total_tokens
        with mock.patch.object(Engine, "step", lambda engine: (time.sleep(0.02), step(engine))):
            *chunks, last = create(**asked, stream=True, stream_options={"include_usage": True})
        pieces = [x.choices[0].delta.content for x in chunks if x.choices[0].delta.content]
        assert "".join(pieces) == wanted.text and len(pieces) > 1
        assert chunks[-1].choices[0].finish_reason == "length" and last.usage == reply.usage
        (stopped,) = create(**asked, stop=wanted.text[5:9]).choices
        assert (stopped.message.content, stopped.finish_reason) == (
            wanted.text.split(wanted.text[5:9])[0],
            "stop",
        )
        table = create(
            **asked | {"messages": messages(photos[1], "Extract the table content from this image.")}
        )
        options = {"image_size": 64, "min_image_size": 64, "max_new_tokens": 24}
        assert table.choices[0].message.content == model.predict(photos[1], kind="table", **options).text
        first, second = (create(**asked | {"temperature": 2, "seed": n}).choices[0] for n in (1, 2))
        assert first != second


def test_florence2_takes_a_tag_a_question_or_nothing(florence, photos):
    neutral = {"tools": None, "logprobs": False, "response_format": {"type": "text"}}
    with asking(florence, max_new_tokens=6) as client:
        for text, task in ("", "caption"), ("<OCR>", None), ("What is it?", "generate"):
            reply = official(client).chat.completions.create(
                model="", messages=messages(photos[1], text), **neutral
            )
            wanted = florence.predict(photos[1], text or None, task=task, max_new_tokens=6)
            assert reply.choices[0].message.content == wanted.text
            assert wanted.truncated and reply.usage.completion_tokens == 6


def test_a_failure_is_known_before_a_stream_could_start():
    job, known = Job(None, None, None), []
    job.begun.add_done_callback(lambda _: known.append(job.done.done()))
    Dispatcher._settle(mock.Mock(_running={}), job, ValueError("no prompt"))
    assert known == [True]


def test_names_are_lines_and_the_limits_and_the_key_apply(server, photos):
    client = openai.OpenAI(api_key=KEY, base_url=str(server.base_url.join("/v1")), max_retries=0)
    small, create = photos[1].resize((60, 40)), client.chat.completions.create
    (listed,) = client.models.list()
    assert client.models.retrieve(listed.id) == listed and listed.created
    reply = create(model=listed.id, messages=messages(small, "cat, big\ndog"))
    assert {*vk.Result.from_dict(json.loads(reply.choices[0].message.content)).labels} == {"cat, big", "dog"}
    url = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "http://127.0.0.1:9/a"}}]}]
    for fields, status, said in (
        ({"messages": [{"role": "user", "content": "hello"}]}, 400, "one image_url"),
        ({"messages": messages(small, ""), "stream": True}, 400, "needs a prompt"),
        ({"messages": url}, 400, "--allow-urls"),
        ({"messages": messages(small, "cat" * 400_000)}, 413, "--max-body-mb"),
        ({"messages": messages(small, "cat"), "n": 2}, 422, "body.n"),
        ({"messages": messages(small, "cat"), "tools": []}, 422, "no field 'tools'"),
    ):
        with pytest.raises(openai.APIStatusError) as refused:
            create(model="", **fields)
        assert refused.value.status_code == status and said in refused.value.body["message"]
    with pytest.raises(openai.AuthenticationError):
        client.with_options(api_key="wrong").chat.completions.create(
            model="", messages=messages(small, "cat")
        )
    create(model="", messages=messages(small, "cat\n" * 2000), stream=True).close()
    wait_for(lambda: load_of(server) == (0, 0))

    assert server.get("/metrics", headers={"Authorization": ""}).status_code == 401
    server.get("/no/such/route")
    samples = [
        x for family in text_string_to_metric_families(server.get("/metrics").text) for x in family.samples
    ]
    counts = {(x.name.removeprefix("visionkern_"), *x.labels.values()): x.value for x in samples}
    assert (
        counts["requests_total", "/v1/chat/completions", "400"] >= 3
        and counts["requests_total", "other", "404"]
    )
    assert (
        counts["tokens_total", "output"] >= reply.usage.completion_tokens and counts["requests_running",] == 0
    )
