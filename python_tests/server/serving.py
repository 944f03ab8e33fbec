import base64
import io
import subprocess
import sys
import time
from contextlib import contextmanager

import httpx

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
