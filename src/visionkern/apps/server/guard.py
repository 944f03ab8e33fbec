"""Turns requests away before they cost anything, and ends those whose client has left."""

import asyncio
import hmac
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

_OPEN = "/", "/v1/health"  # the page asks for the key, and a load balancer has none
_UPLOAD_SECONDS, _DISCARD_SECONDS = 120, 5


@dataclass
class Limits:
    api_key: str | None
    body_bytes: int
    queue: int
    urls: bool
    origins: Sequence[str] = ()
    taken: int = 0  # places of the queue


class Guard:
    def __init__(self, app: ASGIApp, limits: Limits) -> None:
        self._app, self._limits = app, limits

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
            self._expect_key(request := Request(scope, noting))
            if request.method == "POST":
                await self._queued(request, send)
            else:
                await self._app(scope, receive, send)
        except HTTPException as error:
            if "expect" not in request.headers:  # a client that is still writing would never read the reply
                with suppress(asyncio.TimeoutError):
                    await asyncio.wait_for(discard(), _DISCARD_SECONDS)
            refusal = JSONResponse({"detail": error.detail}, error.status_code, error.headers)
            await refusal(scope, receive, send)
        except ClientDisconnect:
            pass

    def _expect_key(self, request: Request) -> None:
        if (key := self._limits.api_key) is None or request.scope["path"] in _OPEN:
            return
        headers = request.headers
        given = headers.get("authorization", "").partition(" ")[2], headers.get("x-api-key", "")
        if not any(hmac.compare_digest(each.strip().encode("latin-1"), key.encode()) for each in given):
            raise HTTPException(
                401, "send the API key as 'Authorization: Bearer KEY'", {"WWW-Authenticate": "Bearer"}
            )

    async def _queued(self, request: Request, send: Send) -> None:
        limits = self._limits
        expect_size(int(request.headers.get("content-length", 0)), limits)
        if limits.taken >= limits.queue:
            raise HTTPException(
                429, f"{limits.queue} requests are under way; try again", {"Retry-After": "1"}
            )
        limits.taken += 1
        try:
            body = await asyncio.wait_for(self._read(request), _UPLOAD_SECONDS)
            await self._answer(request, body, send)
        except asyncio.TimeoutError:
            raise HTTPException(408, f"the request took over {_UPLOAD_SECONDS} seconds to arrive") from None
        finally:
            limits.taken -= 1

    async def _read(self, request: Request) -> bytes:
        body = bytearray()
        async for chunk in request.stream():
            body += chunk
            expect_size(len(body), self._limits)
        return bytes(body)

    async def _answer(self, request: Request, body: bytes, send: Send) -> None:
        messages: asyncio.Queue[Message] = asyncio.Queue()
        messages.put_nowait({"type": "http.request", "body": body})
        answering = asyncio.ensure_future(self._app(request.scope, messages.get, send))
        leaving = asyncio.ensure_future(request.receive())  # after the body, only a disconnection can come
        try:
            await asyncio.wait([answering, leaving], return_when=asyncio.FIRST_COMPLETED)
            if answering.done():
                answering.result()
        finally:
            answering.cancel()
            leaving.cancel()


def expect_size(size: int, limits: Limits) -> None:
    if size > limits.body_bytes:
        raise HTTPException(
            413, f"the limit is {limits.body_bytes:,} bytes; send a smaller image, or raise --max-body-mb"
        )
