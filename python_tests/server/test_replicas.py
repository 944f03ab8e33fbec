"""A replica on each of several devices."""

import json
from contextlib import ExitStack
from unittest import mock

import pytest
import torch

import visionkern as vk
from visionkern.apps.cli import main
from visionkern.apps.server.dispatcher import Dispatcher
from visionkern.apps.server.limits import Limits, Load
from visionkern.apps.server.replicas import Replica
from visionkern.models.predictor import Predictor

from .serving import app_of, asking, body, send, wait_for
from .test_load import SMALL, listening

OPTIONS = {"max_new_tokens": 3, "image_size": (32, 32), "batch_size": 4}


@pytest.fixture(scope="module")
def pair(florence, florence_peer):
    return [florence, vk.load(florence_peer[0])]


def test_a_request_goes_to_the_least_loaded_and_gets_the_same_answer(pair, photos):
    real, held = Dispatcher.submit, []

    def hold(client, query):
        count = len(held)
        with mock.patch.object(Dispatcher, "submit", lambda *both: held.append(both)):
            connection = stack.enter_context(send(client, json.dumps(SMALL | {"query": query})))
            wait_for(lambda: len(held) > count)
        return connection

    with listening(app_of(pair, {"queue": None}, **OPTIONS)) as (_, client), ExitStack() as stack:
        connections = [hold(client, ["a", "b", "c"])]
        served = client.post("/v1/predictions", json=body(photos[1])).json()["result"]
        connections += [hold(client, "") for _ in range(4)]
        assert [pair.index(job.call.model) for _, job in held] == [0, 1, 1, 1, 0]
        assert all(dispatcher._model is job.call.model for dispatcher, job in held)
        assert [each["waiting"] for each in client.get("/v1/status").json()["workers"]] == [2, 3]
        for both in held:
            real(*both)
        assert [each.recv(12) for each in connections] == [b"HTTP/1.1 200"] * 5
        wait_for(lambda: not any(each["waiting"] for each in client.get("/v1/status").json()["workers"]))
    assert vk.Result.from_dict(served).text == pair[0].predict(photos[1], **OPTIONS).text


def test_one_address_may_fill_every_batch_and_no_more(pair):
    jobs = []
    with listening(app_of(pair, {"queue": None}, **OPTIONS)) as (_, client), ExitStack() as stack:
        with mock.patch.object(Dispatcher, "submit", lambda _, job: jobs.append(job)):
            for _ in range(14):
                stack.enter_context(send(client, json.dumps(SMALL)))
            wait_for(lambda: len(jobs) >= 12)
            wait_for(lambda: [x["waiting"] for x in client.get("/v1/status").json()["workers"]] == [7, 7])
        assert client.post("/v1/predictions", json=SMALL, headers={"X-Forwarded-For": "::2"}).is_success
        assert len(jobs) == 2 * (4 + 2)


def test_health_lists_each_card(pair):
    cards = property(lambda model: torch.device("cuda", 2 * pair.index(model)))
    gauges = dict.fromkeys(("memory_allocated", "memory_reserved"), lambda index: index << 30)
    with (
        asking(pair, **OPTIONS) as client,
        mock.patch.object(Predictor, "device", cards),
        mock.patch.multiple(torch.cuda, get_device_name="card {}".format, **gauges),
    ):
        health = client.get("/v1/health").json()
    listed = [(x["gpu_id"], x["device_name"], x["vram_reserved_gib"], x["running"]) for x in health["gpus"]]
    assert health["num_gpus"] == 2 and listed == [(0, "card 0", 0, 0), (2, "card 2", 2, 0)]


@pytest.mark.parametrize(
    ("device", "batch_size", "readers"), [("cpu", 64, 2), ("cuda", 64, 16), ("cuda", 4, 4)]
)
def test_readers_take_the_cores_that_the_model_leaves(florence, device, batch_size, readers):
    with (
        mock.patch.object(Predictor, "device", torch.device(device)),
        mock.patch("torch.get_num_threads", lambda: 16),
        mock.patch("torch.cuda.set_device") as select,
        mock.patch("torch.cuda.get_device_properties", lambda _: mock.Mock(total_memory=80 << 30)),
    ):
        replica = Replica(florence, {"batch_size": batch_size})
        replica.dispatcher.close()
    assert select.called == (device == "cuda")
    assert replica.readers == readers


@pytest.mark.parametrize(("batch_sizes", "places"), [([8], 64), ([8, 64], 192)])
def test_the_queue_and_the_bodies_grow_with_the_replicas(batch_sizes, places):
    load = Load(Limits(None, 100, None, False), batch_sizes)
    with ExitStack() as stack:
        for _ in range(places):
            load.hold(claim := stack.enter_context(load.claim("a")), 15 * 100 * len(batch_sizes) // places)
            load.seat(claim)
        with pytest.raises(Exception, match=f"{places} requests are under way"):
            load.seat(stack.enter_context(load.claim("a")))


def test_the_command_loads_a_replica_for_each_device(detr_peer, capsys):
    with mock.patch("uvicorn.Server"), mock.patch("signal.signal"):
        assert main(["serve", "--model", str(detr_peer[0]), "--port", "0", "--device", "cpu,cpu"]) == 0
    assert "on cpu, cpu at http" in capsys.readouterr().err
