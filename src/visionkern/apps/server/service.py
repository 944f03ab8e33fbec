"""A request's way from its bytes to a dispatcher and back."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AsyncExitStack, nullcontext, suppress
from functools import partial
from typing import Any, TypeVar
from weakref import WeakValueDictionary

from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.responses import Response

from ...data.images import ImageTooLarge, shown_size
from ...models.generative import Generative
from ...models.predictor import Predictor
from .chat import Chat, Completion
from .dispatcher import Job
from .errors import as_json
from .limits import Limits
from .metrics import Metrics
from .replicas import Replica, least_loaded
from .replies import picture, reply, token_counts
from .requests import Asked, ImageSource, Question, interpret

T = TypeVar("T")
_Begun = Callable[[Job], None]

_LONG_REQUESTS = 2  # of one address, for each replica
_LARGE_PIXELS = 16_000_000
_MAX_SIDE = 65_535  # JPEG's; a strip one pixel wide costs many times its pixels


class _Slots:
    """A request takes its address's own before the shared ones, so no address's backlog precedes another."""

    def __init__(self, replicas: Sequence[Replica], spare: int = 0) -> None:
        readers = sum(each.readers for each in replicas)
        self.readers = asyncio.Semaphore(readers)  # the shared ones are the pool's threads
        # The others wait as files, which are smaller.
        self.decoded = asyncio.Semaphore(sum(each.batch_size for each in replicas) + readers + spare)
        # Costly requests wait among themselves: those with a large image, and with more names than a batch.
        self.large, self.long = (
            asyncio.Semaphore(1),
            asyncio.Semaphore(_LONG_REQUESTS * len(replicas) + spare),
        )


class Service:
    def __init__(
        self,
        models: Sequence[Predictor],
        name: str,
        defaults: dict[str, Any],
        limits: Limits,
        metrics: Metrics,
    ) -> None:
        self._tokens, self._painter = metrics.tokens, ThreadPoolExecutor(1, "visionkern-painter")
        self._model, self._name, self._defaults, self._limits = models[0], name, defaults, limits
        self.replicas = [Replica(model, defaults) for model in models]
        # There is one more of each than an address may take, so none holds them all.
        self._shared = _Slots(self.replicas, spare=1)
        self._readers = ThreadPoolExecutor(sum(x.readers for x in self.replicas) + 1, "visionkern-reader")
        self._large_reader = ThreadPoolExecutor(1, "visionkern-reader")
        self._by_address: WeakValueDictionary[str | None, _Slots] = WeakValueDictionary()

    async def answer(self, question: Question, image: Awaitable[bytes], address: str | None) -> Response:
        arrived, data = time.perf_counter(), await image
        job = await self._admit(question, self._defaults, data, address)
        query, result = (
            question.query if isinstance(question.query, str) else ", ".join(question.query),
            job.done.result(),
        )
        drawn = (
            {"picture": await _finished(self._painter.submit(picture, result, data))}
            if question.picture
            else {}
        )
        return await run_in_threadpool(
            lambda: as_json(reply(self._model, self._name, query, result, job, arrived) | drawn)
        )

    async def chat(
        self, chat: Chat, fetch: Callable[[ImageSource], Awaitable[bytes]], address: str | None
    ) -> Response:
        question, image, sampling = chat.asked(self._model)
        run = partial(self._admit, question, self._defaults | sampling, await fetch(image), address)
        return await Completion(chat, self._model, self._name).respond(run)

    async def _admit(
        self,
        question: Question,
        defaults: dict[str, Any],
        data: bytes,
        address: str | None,
        begun: _Begun = lambda _: None,
    ) -> Job:
        ask = partial(interpret, question, defaults=defaults)
        asked, own = ask(self._model), self._by_address.setdefault(address, _Slots(self.replicas))
        if await self._pixels(data, own) <= _LARGE_PIXELS:
            with suppress(ImageTooLarge):  # its bands or tiles make it large; nothing was decoded
                return await self._run(ask, asked, data, own, begun, large=False)
        return await self._run(ask, asked, data, own, begun, large=True)

    async def _run(
        self,
        ask: Callable[[Predictor], Asked],
        asked: Asked,
        data: bytes,
        own: _Slots,
        begun: _Begun,
        large: bool,
    ) -> Job:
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
                # As late as can be: an image is prepared for the model that will take it.
                replica = until_done.enter_context(least_loaded(self.replicas, prompt))
                if replica.model is not self._model:
                    call = ask(replica.model).call
                job = Job(call, prompt, await _finished(readers.submit(call.prepare, data, max_pixels)))
            until_done.callback(job.drop)
            replica.dispatcher.submit(job)
            await asyncio.wrap_future(job.begun)
            await until_begun.aclose()
            begun(job)
            result = await asyncio.wrap_future(job.done)
        for kind, count in zip(("input", "output"), token_counts(result, job), strict=True):
            self._tokens.labels(kind).inc(count)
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
