"""The routes."""

import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from functools import cache, partial
from importlib.metadata import version
from importlib.resources import files
from typing import Annotated, Any

import torch
from fastapi import Depends, FastAPI, Form, HTTPException, Request, UploadFile
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import HTMLResponse, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic import Json

from ...models.predictor import Predictor
from .chat import Chat
from .errors import ANSWERED, CHAT_ROUTE, refuse
from .guard import Guard
from .images import image_bytes
from .limits import Limits, Load
from .metrics import Metrics
from .requests import Options, Prediction, Question, supported_tasks, unknown_field
from .service import Service

# The pages load nothing, and talk to this server alone.
_PAGE_POLICY = "default-src 'unsafe-inline'; connect-src 'self'; img-src data:"


def make_app(models: Sequence[Predictor], name: str, defaults: dict[str, Any], limits: Limits) -> FastAPI:
    """`models` are copies of one model, each on its device."""
    metrics = Metrics(lambda: workers())
    replicas = (service := Service(models, name, defaults, limits, metrics)).replicas
    listing = {"id": name, "object": "model", "created": int(time.time()), "owned_by": "visionkern"}
    load = Load(limits, [each.batch_size for each in replicas])

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        yield
        for each in replicas:
            each.dispatcher.close()

    # FastAPI's pages of documentation would load scripts from elsewhere.
    app = FastAPI(
        title="visionkern", version=version("visionkern"), lifespan=lifespan, docs_url=None, redoc_url=None
    )
    app.add_middleware(Guard, load=load)
    app.add_middleware(CORSMiddleware, allow_origins=limits.origins, allow_methods=["*"], allow_headers=["*"])
    app.add_middleware(metrics.around, routes=lambda: [getattr(x, "path", "") for x in app.routes])
    for kind in ANSWERED:
        app.add_exception_handler(kind, refuse)

    @app.post("/v1/predictions", dependencies=[Depends(_expect_known_fields)])
    async def predict(prediction: Prediction, request: Request) -> Response:
        """Runs a task on an image that is given in base64 or by its URL."""
        claim = request.state.claim
        return await service.answer(prediction, image_bytes(prediction.image, load, claim), claim.address)

    @app.post("/v1/predictions/upload", dependencies=[Depends(_expect_known_fields)])
    async def upload(
        request: Request,
        image: UploadFile,
        query: Annotated[list[str] | None, Form()] = None,
        task: Annotated[str | None, Form()] = None,
        max_tokens: Annotated[int | None, Form()] = None,
        min_image_size: Annotated[int | None, Form()] = None,
        max_image_size: Annotated[int | None, Form()] = None,
        options: Annotated[Json[Options] | None, Form()] = None,
        picture: Annotated[bool, Form()] = False,
    ) -> Response:
        """The same, for a file."""
        question = Question(
            query=query if query and len(query) > 1 else "".join(query or ()),
            task=task,
            max_tokens=max_tokens,
            min_image_size=min_image_size,
            max_image_size=max_image_size,
            options=options or Options(),
            picture=picture,
        )
        return await service.answer(question, image.read(), request.state.claim.address)

    @app.post(CHAT_ROUTE)
    async def complete(chat: Chat, request: Request) -> Response:
        """As OpenAI's, for one image and one text."""
        claim = request.state.claim
        return await service.chat(chat, partial(image_bytes, load=load, claim=claim), claim.address)

    def workers() -> list[dict[str, Any]]:
        """The requests that have no replica yet are spread over all."""
        undealt, rows = len(load.places) - sum(len(each.requests) for each in replicas), []
        for number, each in enumerate(replicas):
            device, running = each.model.device, each.dispatcher.running
            waiting = max(0, len(each.requests) + len(range(number, undealt, len(replicas))) - running)
            rows.append(
                {"gpu_id": device.index or 0, "device": str(device), "waiting": waiting, "running": running}
            )
        return rows

    @app.get("/v1/health")
    async def health() -> dict[str, Any]:
        """The model, its tasks with the default first, and each GPU's memory."""
        gpus = [each | _card(each["gpu_id"]) for each in workers() if each["device"].startswith("cuda")]
        served = {"model_id": name, "supported_tasks": supported_tasks(models[0], defaults)}
        return {"status": "ready", "num_gpus": len(gpus), "gpus": gpus} | served

    @app.get("/v1/status")
    async def status() -> dict[str, Any]:
        """How many requests wait and run on each device."""
        return {"status": "ready", "workers": [each | {"status": "ready"} for each in workers()]}

    @app.get("/v1/models", name="models")
    async def names() -> dict[str, Any]:
        """The model's name, as OpenAI lists it."""
        return {"object": "list", "data": [listing]}

    @app.get("/v1/models/{model:path}")
    async def named(model: str) -> dict[str, Any]:
        """That list's entry, or 404."""
        if model != name:
            raise HTTPException(404, f"this server's model is {name!r}")
        return listing

    @app.get("/metrics")
    async def prometheus() -> Response:
        """In Prometheus's text format."""
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @app.get("/", include_in_schema=False)
    async def home() -> Response:
        return _page("page.html")

    @app.get("/docs", include_in_schema=False)
    async def schema() -> Response:
        return _page("schema.html")

    return app


@cache
def _text_of(name: str) -> bytes:
    return files(__package__).joinpath(name).read_bytes()


def _page(name: str) -> Response:
    return HTMLResponse(_text_of(name), headers={"Content-Security-Policy": _PAGE_POLICY})


async def _expect_known_fields(request: Request) -> None:
    """FastAPI would pass over these."""
    if request.query_params:
        raise HTTPException(422, "fields go in the request's body, not in its URL")
    form = await request.form()
    if fault := unknown_field(form, Prediction.model_fields):
        raise HTTPException(422, fault)
    for name in form:
        if name != "query" and len(form.getlist(name)) > 1:
            raise HTTPException(422, f"the form has more than one {name}; only query may be repeated")


def _card(device: int) -> dict[str, Any]:
    return {
        "device_name": torch.cuda.get_device_name(device),
        "vram_allocated_gib": round(torch.cuda.memory_allocated(device) / 2**30, 2),
        "vram_reserved_gib": round(torch.cuda.memory_reserved(device) / 2**30, 2),
    }
