"""Turns requests away before they cost anything, and ends those whose client has left."""

import asyncio
from collections.abc import Awaitable
from contextlib import suppress
from typing import Any

from python_multipart.multipart import parse_options_header
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from .access import expect_access
from .errors import refuse
from .limits import Claim, Load, busy

_UPLOAD_SECONDS, _DISCARD_SECONDS = 120, 5
_MAX_VALUES = 20_000


class Guard:
    """Stands before every route. A POST's route finds its claim in `request.state`."""

    def __init__(self, app: ASGIApp, load: Load) -> None:
        self._app, self._load = app, load

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        unread = True

        async def noting() -> Message:
            nonlocal unread
            unread = (message := await receive()).get("more_body", False)
            return message

        async def discard() -> None:
            while unread:
                await noting()

        try:
            expect_access(request := Request(scope, noting), self._load.limits)
            if request.method == "POST":
                return await self._queued(request, send)
            return await self._app(scope, receive, send)
        except ClientDisconnect:
            return
        except (HTTPException, MemoryError) as error:
            refusal = await refuse(request, error)
        if "expect" not in request.headers:  # a client that is still writing would never read the reply
            with suppress(asyncio.TimeoutError):
                await asyncio.wait_for(discard(), _DISCARD_SECONDS)
        await refusal(scope, receive, send)

    async def _queued(self, request: Request, send: Send) -> None:
        load = self._load
        load.limits.expect_size(int(request.headers.get("content-length", 0)))
        with load.claim(request.client.host if request.client else None) as claim:
            load.expect_place(claim)
            try:
                reading = _first(load.read(claim, request.stream()), _displaced(claim))
                body = await asyncio.wait_for(reading, _UPLOAD_SECONDS)
            except asyncio.TimeoutError:
                raise HTTPException(
                    408, f"the request took over {_UPLOAD_SECONDS} seconds to arrive"
                ) from None
            _expect_cheap_parsing(request.headers.get("content-type", ""), body)
            load.seat(claim)
            request.state.claim = claim
            await self._answer(request, claim, body, send)

    async def _answer(self, request: Request, claim: Claim, body: bytes, send: Send) -> None:
        messages: asyncio.Queue[Message] = asyncio.Queue()
        messages.put_nowait({"type": "http.request", "body": body})
        started = False

        async def sending(message: Message) -> None:
            nonlocal started
            started = True
            await send(message)

        async def displaced() -> None:
            await claim.displaced.wait()
            if started:  # too late to refuse
                await asyncio.Future()
            await _displaced(claim)

        # After the body, only a disconnection can come.
        await _first(self._app(request.scope, messages.get, sending), request.receive(), displaced())


async def _displaced(claim: Claim) -> None:
    await claim.displaced.wait()
    raise busy("the server is full, and this address holds more than its share")


async def _first(*ends: Awaitable[Any]) -> Any:
    """The outcome of the first to end. The others are cancelled."""
    tasks = [asyncio.ensure_future(each) for each in ends]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        return next(task for task in tasks if task.done()).result()
    finally:
        for task in tasks:
            task.cancel()


def _expect_cheap_parsing(content_type: str, body: bytes) -> None:
    """Parsing holds up the event loop, and a value of two bytes can become an error of a thousand."""
    kind, parameters = parse_options_header(content_type)
    if kind.lower() == b"multipart/form-data":
        if body.count(b"\r\n--" + parameters.get(b"boundary", b"")) > _MAX_VALUES:
            raise HTTPException(422, "the form's boundary comes too often; a form holds 1,000 fields")
    elif kind.lower() == b"application/x-www-form-urlencoded":  # what `curl -d` says unless told
        raise HTTPException(422, "send JSON with 'Content-Type: application/json', or a multipart form")
    elif sum(map(body.count, b",[{")) > _MAX_VALUES:
        raise HTTPException(422, f"send JSON of at most {_MAX_VALUES:,} commas and brackets, or a form")
