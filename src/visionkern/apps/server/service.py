"""A request's way from its bytes to the dispatcher and back."""

import asyncio
import time
from collections.abc import Awaitable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack
from typing import Any

from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.responses import Response

from ...data.images import shown_size
from ...models.generative import Generative
from ...models.predictor import Predictor
from .dispatcher import Dispatcher, Job
from .errors import as_json
from .limits import Limits
from .replies import reply
from .requests import Asked, Question, interpret

_READERS = 2
_LARGE_PIXELS = 16_000_000
_MAX_SIDE = 65_535  # JPEG's; a strip one pixel wide costs many times its pixels


class Service:
    def __init__(self, model: Predictor, name: str, defaults: dict[str, Any], limits: Limits) -> None:
        self._model, self._name, self._defaults, self._limits = model, name, defaults, limits
        try:  # a bad default would fail every request
            (call := interpret(Question(), model, defaults).call).plan(None, None)
        except ValueError:
            call, prompt = interpret(Question(query="object"), model, defaults)
            call.plan(None, prompt)
        self.dispatcher = Dispatcher(model)
        self._readers = ThreadPoolExecutor(_READERS, "visionkern-reader")
        self._large_reader = ThreadPoolExecutor(1, "visionkern-reader")
        # The others wait as files, which are smaller.
        self._decoded = asyncio.Semaphore(call.batch_size + _READERS)
        # Costly requests wait among themselves: those with a large image, and with more names than a batch.
        self._large, self._long = asyncio.Semaphore(1), asyncio.Semaphore(_READERS)

    async def answer(self, question: Question, image: Awaitable[bytes]) -> Response:
        arrived = time.perf_counter()
        data = await image
        job = await self._run(interpret(question, self._model, self._defaults), data)
        query = question.query if isinstance(question.query, str) else ", ".join(question.query)
        return await run_in_threadpool(
            lambda: as_json(reply(self._model, self._name, query, job.done.result(), job, arrived))
        )

    async def _run(self, asked: Asked, data: bytes) -> Job:
        call, prompt = asked
        large = await self._pixels(data) > _LARGE_PIXELS
        async with AsyncExitStack() as until_done, AsyncExitStack() as until_begun:
            if isinstance(self._model, Generative) and len(prompt or ()) > call.batch_size:
                await until_done.enter_async_context(self._long)
            if large:
                await until_begun.enter_async_context(self._large)
            await until_done.enter_async_context(self._decoded)
            readers = self._large_reader if large else self._readers
            job = Job(call, prompt, await asyncio.wrap_future(readers.submit(call.prepare, data)))
            until_done.callback(job.drop)
            self.dispatcher.submit(job)
            await asyncio.wrap_future(job.begun)
            await until_begun.aclose()
            await asyncio.wrap_future(job.done)
        return job

    async def _pixels(self, data: bytes) -> int:
        """From the header, before any are decoded."""
        width, height = await asyncio.wrap_future(self._readers.submit(shown_size, data))
        if width * height > self._limits.pixels or max(width, height) > _MAX_SIDE:
            raise HTTPException(
                413,
                f"the image is {width} x {height}, and the limit is {self._limits.pixels:,} pixels, "
                f"{_MAX_SIDE:,} to a side; send a smaller one, or raise --max-megapixels",
            )
        return width * height
