"""A request's way from its bytes to the dispatcher and back."""

import asyncio
import time
from collections.abc import Awaitable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AsyncExitStack, nullcontext, suppress
from typing import Any, TypeVar
from weakref import WeakValueDictionary

from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.responses import Response

from ...data.images import ImageTooLarge, shown_size
from ...models.generative import Generative
from ...models.predictor import Predictor
from .dispatcher import Dispatcher, Job
from .errors import as_json
from .limits import Limits
from .replies import reply
from .requests import Asked, Question, interpret

T = TypeVar("T")

_READERS = 2  # for one address
_LARGE_PIXELS = 16_000_000
_MAX_SIDE = 65_535  # JPEG's; a strip one pixel wide costs many times its pixels


class _Slots:
    """A request takes its address's own before the shared ones, so no address's backlog precedes another."""

    def __init__(self, batch_size: int, spare: int = 0) -> None:
        self.readers = asyncio.Semaphore(_READERS)  # the shared ones are the pool's threads
        # The others wait as files, which are smaller.
        self.decoded = asyncio.Semaphore(batch_size + _READERS + spare)
        # Costly requests wait among themselves: those with a large image, and with more names than a batch.
        self.large, self.long = asyncio.Semaphore(1), asyncio.Semaphore(_READERS + spare)


class Service:
    def __init__(self, model: Predictor, name: str, defaults: dict[str, Any], limits: Limits) -> None:
        self._model, self._name, self._defaults, self._limits = model, name, defaults, limits
        try:  # a bad default would fail every request
            (call := interpret(Question(), model, defaults).call).plan(None, None)
        except ValueError:
            call, prompt = interpret(Question(query="object"), model, defaults)
            call.plan(None, prompt)
        self.dispatcher = Dispatcher(model)
        # There is one more of each than an address may take, so none holds them all.
        self._shared = _Slots(call.batch_size, spare=1)
        self._readers = ThreadPoolExecutor(_READERS + 1, "visionkern-reader")
        self._large_reader = ThreadPoolExecutor(1, "visionkern-reader")
        self._by_address: WeakValueDictionary[str | None, _Slots] = WeakValueDictionary()

    async def answer(self, question: Question, image: Awaitable[bytes], address: str | None) -> Response:
        arrived = time.perf_counter()
        data = await image
        job = await self._admit(interpret(question, self._model, self._defaults), data, address)
        query = question.query if isinstance(question.query, str) else ", ".join(question.query)
        return await run_in_threadpool(
            lambda: as_json(reply(self._model, self._name, query, job.done.result(), job, arrived))
        )

    async def _admit(self, asked: Asked, data: bytes, address: str | None) -> Job:
        own = self._by_address.setdefault(address, _Slots(asked.call.batch_size))
        if await self._pixels(data, own) <= _LARGE_PIXELS:
            with suppress(ImageTooLarge):  # its bands or tiles make it large; nothing was decoded
                return await self._run(asked, data, own, large=False)
        return await self._run(asked, data, own, large=True)

    async def _run(self, asked: Asked, data: bytes, own: _Slots, large: bool) -> Job:
        call, prompt = asked
        max_pixels = self._limits.pixels if large else min(self._limits.pixels, _LARGE_PIXELS)
        async with AsyncExitStack() as until_done, AsyncExitStack() as until_begun:
            for slots in own, self._shared:
                if isinstance(self._model, Generative) and len(prompt or ()) > call.batch_size:
                    await until_done.enter_async_context(slots.long)
                if large:
                    await until_begun.enter_async_context(slots.large)
                await until_done.enter_async_context(slots.decoded)
            readers = self._large_reader if large else self._readers
            async with nullcontext() if large else own.readers:
                job = Job(call, prompt, await _finished(readers.submit(call.prepare, data, max_pixels)))
            until_done.callback(job.drop)
            self.dispatcher.submit(job)
            await asyncio.wrap_future(job.begun)
            await until_begun.aclose()
            await asyncio.wrap_future(job.done)
        return job

    async def _pixels(self, data: bytes, own: _Slots) -> int:
        """From the header, before any are decoded."""
        async with own.readers:
            width, height = await _finished(self._readers.submit(shown_size, data))
        if width * height > self._limits.pixels or max(width, height) > _MAX_SIDE:
            raise HTTPException(
                413,
                f"the image is {width} x {height}, and the limit is {self._limits.pixels:,} pixels, "
                f"{_MAX_SIDE:,} to a side; send a smaller one, or raise --max-megapixels",
            )
        return width * height


async def _finished(reading: Future[T]) -> T:
    """A thread goes on after its client has left, so the request keeps its slots until then."""
    try:
        return await asyncio.wrap_future(reading)
    except asyncio.CancelledError:
        with suppress(Exception):
            await asyncio.wrap_future(reading)
        raise
