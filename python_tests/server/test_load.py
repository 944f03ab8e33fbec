"""Clients beside each other, over real sockets to a server in this process."""

import json
import socket
import threading
from contextlib import ExitStack, contextmanager, suppress
from unittest import mock

import httpx
import pytest
import uvicorn
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from starlette.exceptions import HTTPException
from starlette.responses import Response

from visionkern.apps.server import connections, guard, service
from visionkern.apps.server.dispatcher import Dispatcher
from visionkern.apps.server.limits import Limits, Load

from .serving import app_of, body, connect, load_of, send, wait_for

SMALL, LARGE = (body(Image.new("RGB", (side, side))) for side in (8, 9))


@contextmanager
def listening(app):
    config = uvicorn.Config(app, http=connections.Connection, log_config=None, timeout_keep_alive=600)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        server, url = uvicorn.Server(config), f"http://127.0.0.1:{listener.getsockname()[1]}"
        (thread := threading.Thread(target=server.run, args=[[listener]])).start()
        try:
            with httpx.Client(base_url=url, trust_env=False, timeout=60, verify=False) as client:
                yield server, client
        finally:
            server.should_exit = True
            thread.join()


@pytest.fixture
def app(florence):
    return app_of(florence, {"queue": 5, "body_bytes": 10_000}, max_new_tokens=2, image_size=(32, 32))


@contextmanager
def holding_back():
    """The next jobs never reach the model."""
    jobs = []
    with mock.patch.object(Dispatcher, "submit", lambda _, job: jobs.append(job)):
        yield jobs


def test_stalled_uploads_take_no_place_and_leave_room(app):
    with listening(app) as (server, client), ExitStack() as stack:
        stalled = [stack.enter_context(send(client, " " * 9000, 9001)) for _ in range(20)]
        wait_for(lambda: len(server.server_state.connections) == 20)
        assert client.post("/v1/predictions", json=SMALL).is_success and load_of(client) == (0, 0)
        stalled[-1].sendall(b" ")
        assert stalled[-1].recv(12) == b"HTTP/1.1 429"  # their bytes count


def test_an_upload_has_a_deadline(app, monkeypatch):
    monkeypatch.setattr(guard, "_UPLOAD_SECONDS", 0.01)
    monkeypatch.setattr(guard, "_DISCARD_SECONDS", 0.01)
    with listening(app) as (_, client), send(client, "{", 99) as stalled:
        assert stalled.recv(12) == b"HTTP/1.1 408"


def test_a_full_queue_refuses_the_address_that_filled_it(app):
    with listening(app) as (_, client):
        with ExitStack() as stack:
            with holding_back() as jobs:
                for count in range(1, 6):
                    newest = stack.enter_context(send(client, json.dumps(SMALL)))
                    wait_for(lambda count=count: len(jobs) == count)
            reply = client.post("/v1/predictions", json=SMALL)
            assert reply.status_code == 429 and reply.headers["Retry-After"]
            # As a proxy on this machine names its client.
            assert client.post("/v1/predictions", json=SMALL, headers={"X-Forwarded-For": "::2"}).is_success
            assert newest.recv(12) == b"HTTP/1.1 429" and load_of(client) == (4, 0)
        wait_for(lambda: all(job.done.cancelled() and job.prepared is None for job in jobs))
        assert load_of(client) == (0, 0)


@pytest.mark.parametrize(("costly", "at_once"), [(LARGE, 1), (SMALL | {"query": ["a"] * 9}, 2)])
def test_costly_requests_wait_among_themselves(app, monkeypatch, costly, at_once):
    monkeypatch.setattr(service, "_LARGE_PIXELS", 64)
    with listening(app) as (_, client), ExitStack() as stack:
        with holding_back() as jobs:
            for _ in range(at_once):
                first = stack.enter_context(send(client, json.dumps(costly)))
            wait_for(lambda: len(jobs) == at_once)
        last = stack.enter_context(send(client, json.dumps(costly)))
        wait_for(lambda: load_of(client) == (at_once + 1, 0))
        assert client.post("/v1/predictions", json=SMALL).is_success
        assert load_of(client) == (at_once + 1, 0)
        first.close()
        assert last.recv(12) == b"HTTP/1.1 200"


@given(st.lists(st.tuples(st.sampled_from("aaabc"), st.integers(0, 100), st.booleans()), max_size=60))
def test_the_load_keeps_its_bounds_and_is_given_back(requests):
    load = Load(Limits(None, 100, 4, False), [8])
    with ExitStack() as stack:
        claims = []
        for address, size, whole in requests:
            with suppress(HTTPException), ExitStack() as attempt:
                load.hold(claim := attempt.enter_context(load.claim(address)), size)
                load.seat(claim) if whole else None
                claims.append(claim)
                stack.push(attempt.pop_all())
            assert len(load.places) <= 4 and sum(claim.size for claim in claims) <= 1600
            # No address loses its last request.
            kept = {claim.address for claim in claims if not claim.displaced.is_set()}
            assert kept == {claim.address for claim in claims}
    assert (load.places, load._claims, load._held) == ([], [], 0)


def test_idle_connections_end_but_not_one_that_waits_for_its_answer(app, monkeypatch):
    monkeypatch.setattr(connections, "_PATIENCE_SECONDS", 0.2)
    app.get("/large")(lambda: Response(bytes(32_000_000)))
    with listening(app) as (server, client), holding_back() as jobs, send(client, json.dumps(SMALL)):
        wait_for(lambda: jobs)
        with connect(client) as silent, connect(client) as halting, connect(client) as deaf:
            halting.sendall(b"GET / HTTP/1.1\r\nHo")
            deaf.sendall(b"GET /large HTTP/1.1\r\nHost: localhost\r\n\r\n")
            assert silent.recv(1) == halting.recv(1) == b""
            wait_for(lambda: len(server.server_state.connections) == 1)
            assert not jobs[0].done.cancelled()
