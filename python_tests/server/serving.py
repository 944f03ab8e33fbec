import base64
import io
import socket
import subprocess
import sys
import time
from contextlib import contextmanager

import httpx
from fastapi.testclient import TestClient

from visionkern.apps.server.limits import Limits
from visionkern.apps.server.routes import make_app

KEY = "open-sesame"


@contextmanager
def serving(*options):
    command = [
        sys.executable,
        "-m",
        "visionkern",
        "serve",
        "--port",
        "0",
        "--device",
        "cpu",
        *map(str, options),
    ]
    process = subprocess.Popen(command, stderr=subprocess.PIPE, text=True)
    try:
        line = process.stderr.readline()
        assert line.startswith("serving"), line + process.stderr.read()
        settings = {"headers": {"Authorization": f"Bearer {KEY}"}, "timeout": 120, "trust_env": False}
        with httpx.Client(base_url=line.split()[-1], **settings) as client:
            yield process, client
    finally:
        process.terminate()
        said = process.communicate(timeout=60)[1]
    assert process.returncode == 0 and "Traceback" not in said, said


def app_of(model, limits=None, **defaults):
    usual = {"api_key": None, "body_bytes": 1_000_000, "queue": 4, "urls": False}
    return make_app(
        model if isinstance(model, list) else [model], "m", defaults, Limits(**usual | (limits or {}))
    )


def asking(model, limits=None, **defaults):
    return TestClient(app_of(model, limits, **defaults), "http://127.0.0.1:7860")


def connect(client):
    return socket.create_connection((client.base_url.host, client.base_url.port), timeout=60)


def send(client, content, length=None):
    """A socket on which a request has been written."""
    head = f"POST /v1/predictions HTTP/1.1\r\nHost: localhost\r\nX-API-Key: {KEY}\r\n"
    head += f"Content-Type: application/json\r\nContent-Length: {length or len(content)}\r\n\r\n"
    (connection := connect(client)).sendall((head + content).encode())
    return connection


def png(image):
    image.save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def body(image, query="", **fields):
    data = image if isinstance(image, bytes) else png(image)
    return {"image": {"base64": base64.b64encode(data).decode()}, "query": query} | fields


def load_of(client):
    (worker,) = client.get("/v1/status").json()["workers"]
    return worker["waiting"], worker["running"]


def wait_for(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)
