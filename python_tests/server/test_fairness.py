"""One address beside another. The app is called directly, so a test decides when each body arrives."""

import asyncio
import io
import json
import threading
from unittest import mock

import httpx
import numpy as np
import pytest
import tifffile
from PIL import Image

from visionkern.apps.server import guard, service
from visionkern.apps.server.dispatcher import Dispatcher
from visionkern.models.steps import Call

from .serving import app_of, body, png

SMALL, LARGE = (body(Image.new("RGB", (side, side))) for side in (8, 17))
LONG = SMALL | {"query": ["a"] * 3}


@pytest.fixture
def post(florence, monkeypatch):
    """Starts a request, whose task gives its status."""
    monkeypatch.setattr(service, "_LARGE_PIXELS", 256)
    limits = {"queue": 64, "body_bytes": 20_000, "pixels": 1000}
    app = app_of(florence, limits, max_new_tokens=1, image_size=(32, 32), batch_size=2)

    async def status(address, asked):
        content = json.dumps(asked) if isinstance(asked, dict) else asked
        async with httpx.AsyncClient(transport=httpx.ASGITransport(app, client=(address, 1))) as client:
            reply = await client.post(
                "http://localhost/v1/predictions",
                content=content,
                headers={"Content-Type": "application/json"},
            )
        return reply.status_code

    return lambda address, asked: asyncio.ensure_future(status(address, asked))


def run(scenario):
    asyncio.run(asyncio.wait_for(scenario(), 30))


async def until(condition):
    while not condition():
        await asyncio.sleep(0.001)


@pytest.mark.parametrize(
    ("bands", "status", "limits"), [(4, 200, [256]), (64, 200, [256, 1000]), (200, 413, [256, 1000])]
)
def test_an_images_bands_count_towards_its_size(post, bands, status, limits):
    tifffile.imwrite(
        file := io.BytesIO(),
        np.zeros((8, 8, bands), "u1"),
        photometric="minisblack",
        planarconfig="contig",
        compression="zlib",
    )

    async def scenario():
        assert await post("a", body(file.getvalue())) == status

    with mock.patch.object(Call, "prepare", autospec=True, side_effect=Call.prepare) as prepare:
        run(scenario)
    assert [call.args[2] for call in prepare.call_args_list] == limits


@pytest.mark.parametrize("leaving", [False, True])
@pytest.mark.parametrize("stage", [(service, "shown_size"), (Call, "prepare")], ids=["header", "pixels"])
def test_no_address_holds_every_reader(post, monkeypatch, stage, leaving):
    real, slow, ended = getattr(*stage), [], threading.Event()
    ours = b"no image" if stage[0] is service else png(Image.new("L", (9, 9)))

    def read(*args):
        if ours in args:
            slow.append(ours)
            ended.wait(30)
        return real(*args)

    async def scenario():
        first = [post("a", body(ours)) for _ in range(2)]
        try:
            await until(lambda: len(slow) == 2)
            for request in first * leaving:
                request.cancel()
            later = [post("a", body(ours)) for _ in range(2)]
            assert await post("b", SMALL) == 200 and len(slow) == 2
        finally:
            ended.set()
        await asyncio.gather(*later)
        assert len(slow) == 4

    monkeypatch.setattr(*stage, read)
    run(scenario)


@pytest.mark.parametrize(
    ("backlog", "at_once", "other"),
    [([SMALL] * 6, 4, SMALL), ([LONG] * 4, 2, LONG), ([SMALL] * 5 + [LARGE], 4, LARGE)],
    ids=["short", "long", "large"],
)
def test_an_address_fills_the_batch_and_another_passes_its_backlog(post, backlog, at_once, other):
    async def scenario():
        jobs = []
        with mock.patch.object(Dispatcher, "submit", lambda _, job: jobs.append(job)):
            held = [post("a", asked) for asked in backlog]
            await until(lambda: len(jobs) == at_once)
        assert await post("b", other) == 200 and not any(request.done() for request in held)

    run(scenario)


def test_stalled_uploads_give_way_to_another_address(post, monkeypatch):
    monkeypatch.setattr(guard, "_DISCARD_SECONDS", 0)
    sizes, free, sent = [], 16 * 20_000, []
    while free > 100:
        sizes.append(min(20_000, free // 2))
        free -= sizes[-1]

    async def stalled(size):
        yield b" " * size
        sent.append(size)
        await asyncio.Future()

    async def scenario():
        uploads = [post("a", stalled(size)) for size in sizes]
        await until(lambda: sent == sizes)
        assert await post("a", SMALL) == 429
        assert await post("b", SMALL) == 200
        (refused,), _ = await asyncio.wait(uploads, return_when=asyncio.FIRST_COMPLETED)
        assert refused.result() == 429 and sizes[uploads.index(refused)] == 20_000

    run(scenario)
