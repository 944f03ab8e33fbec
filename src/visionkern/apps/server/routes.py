"""The routes, and a request's way from its bytes to the dispatcher and back."""

import asyncio
import json
import logging
import time
from collections.abc import AsyncIterator, Awaitable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from importlib.metadata import version
from importlib.resources import files
from typing import Annotated, Any

import torch
from fastapi import FastAPI, Form, Request, UploadFile
from fastapi.exceptions import RequestValidationError
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import HTMLResponse, Response
from pydantic import Json

from ...models.pipeline import BAD_INPUT
from ...models.predictor import Predictor
from .dispatcher import Dispatcher, Job
from .guard import Guard, Limits
from .images import image_bytes
from .replies import reply
from .requests import Options, Prediction, Question, interpret, supported_tasks

_READERS = 2
# The page loads nothing, and talks to this server alone.
_PAGE_POLICY = "default-src 'unsafe-inline'; connect-src 'self'; img-src data:"


class _Service:
    def __init__(self, model: Predictor, name: str, defaults: dict[str, Any]) -> None:
        self._model, self._name, self._defaults = model, name, defaults
        try:  # a bad default would fail every request
            (call := interpret(Question(), model, defaults).call).plan(None, None)
        except ValueError:
            call, prompt = interpret(Question(query="object"), model, defaults)
            call.plan(None, prompt)
        self.dispatcher = Dispatcher(model)
        self._readers = ThreadPoolExecutor(_READERS, "visionkern-reader")
        # The others wait as files, which are smaller.
        self._decoded = asyncio.Semaphore(call.batch_size + _READERS)

    async def answer(self, question: Question, image: Awaitable[bytes]) -> Response:
        arrived = time.perf_counter()
        try:
            data = await image
            call, prompt = interpret(question, self._model, self._defaults)
            async with self._decoded:
                job = Job(call, prompt, await asyncio.wrap_future(self._readers.submit(call.prepare, data)))
                self.dispatcher.submit(job)
                result = await asyncio.wrap_future(job.done)
        except BAD_INPUT as error:
            return _json({"detail": f"{error!s:.2000}"}, 400)
        except (FloatingPointError, ImportError, MemoryError, RuntimeError) as error:
            logging.getLogger("uvicorn.error").exception("a request failed")
            return _json({"detail": f"the model failed: {error!s:.300}"}, 500)
        query = question.query if isinstance(question.query, str) else ", ".join(question.query)
        return _json(reply(self._model, self._name, query, result, job, arrived))


def make_app(model: Predictor, name: str, defaults: dict[str, Any], limits: Limits) -> FastAPI:
    service, page = _Service(model, name, defaults), files(__package__).joinpath("page.html").read_bytes()

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        yield
        service.dispatcher.close()

    # FastAPI's pages of documentation would load scripts from elsewhere.
    app = FastAPI(
        title="visionkern", version=version("visionkern"), lifespan=lifespan, docs_url=None, redoc_url=None
    )
    app.add_middleware(Guard, limits=limits)
    app.add_middleware(CORSMiddleware, allow_origins=limits.origins, allow_methods=["*"], allow_headers=["*"])

    @app.exception_handler(RequestValidationError)
    async def invalid(_: Request, error: RequestValidationError) -> Response:
        """Without the input, which may be a whole image."""
        faults = [{x: each[x] for x in ("type", "loc", "msg")} for each in error.errors()[:20]]
        return _json({"detail": faults}, 422)

    @app.post("/v1/predictions")
    async def predict(request: Prediction) -> Response:
        return await service.answer(request, image_bytes(request.image, limits))

    @app.post("/v1/predictions/upload")
    async def upload(
        image: UploadFile,
        query: Annotated[list[str] | None, Form()] = None,
        task: Annotated[str | None, Form()] = None,
        max_tokens: Annotated[int | None, Form()] = None,
        min_image_size: Annotated[int | None, Form()] = None,
        max_image_size: Annotated[int | None, Form()] = None,
        options: Annotated[Json[Options] | None, Form()] = None,
    ) -> Response:
        question = Question(
            query=query if query and len(query) > 1 else "".join(query or ()),
            task=task,
            max_tokens=max_tokens,
            min_image_size=min_image_size,
            max_image_size=max_image_size,
            options=options or Options(),
        )
        return await service.answer(question, image.read())

    def worker() -> dict[str, int]:
        running = service.dispatcher.running
        waiting = max(0, limits.taken - running)
        return {"gpu_id": model.device.index or 0, "waiting": waiting, "running": running}

    @app.get("/v1/health")
    async def health() -> dict[str, Any]:
        gpus = [worker() | _card(model.device)] if model.device.type == "cuda" else []
        served = {"model_id": name, "supported_tasks": supported_tasks(model)}
        return {"status": "ready", "num_gpus": len(gpus), "gpus": gpus} | served

    @app.get("/v1/status")
    async def status() -> dict[str, Any]:
        return {"status": "ready", "workers": [worker() | {"status": "ready"}]}

    @app.get("/v1/models")
    async def models() -> dict[str, Any]:
        return {"object": "list", "data": [{"id": name, "object": "model", "owned_by": "visionkern"}]}

    @app.get("/", include_in_schema=False)
    async def home() -> Response:
        return HTMLResponse(page, headers={"Content-Security-Policy": _PAGE_POLICY})

    return app


def _card(device: torch.device) -> dict[str, Any]:
    return {
        "device_name": torch.cuda.get_device_name(device),
        "vram_allocated_gib": round(torch.cuda.memory_allocated(device) / 2**30, 2),
        "vram_reserved_gib": round(torch.cuda.memory_reserved(device) / 2**30, 2),
    }


def _json(content: object, status: int = 200) -> Response:
    return Response(json.dumps(content), status, media_type="application/json")
