"""The routes."""

from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from importlib.metadata import version
from importlib.resources import files
from typing import Annotated, Any

import torch
from fastapi import Depends, FastAPI, Form, HTTPException, Request, UploadFile
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import HTMLResponse, Response
from pydantic import Json

from ...models.predictor import Predictor
from .errors import ANSWERED, refuse
from .guard import Guard
from .images import image_bytes
from .limits import Limits, Load
from .requests import Options, Prediction, Question, supported_tasks, unknown_field
from .service import Service

# The page loads nothing, and talks to this server alone.
_PAGE_POLICY = "default-src 'unsafe-inline'; connect-src 'self'; img-src data:"


def make_app(models: Sequence[Predictor], name: str, defaults: dict[str, Any], limits: Limits) -> FastAPI:
    """`models` are copies of one model, each on its device."""
    service = Service(models, name, defaults, limits)
    replicas, page = service.replicas, files(__package__).joinpath("page.html").read_bytes()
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
    for kind in ANSWERED:
        app.add_exception_handler(kind, refuse)

    @app.post("/v1/predictions", dependencies=[Depends(_expect_known_fields)])
    async def predict(prediction: Prediction, request: Request) -> Response:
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
    ) -> Response:
        question = Question(
            query=query if query and len(query) > 1 else "".join(query or ()),
            task=task,
            max_tokens=max_tokens,
            min_image_size=min_image_size,
            max_image_size=max_image_size,
            options=options or Options(),
        )
        return await service.answer(question, image.read(), request.state.claim.address)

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
        gpus = [each | _card(each["gpu_id"]) for each in workers() if each["device"].startswith("cuda")]
        served = {"model_id": name, "supported_tasks": supported_tasks(models[0])}
        return {"status": "ready", "num_gpus": len(gpus), "gpus": gpus} | served

    @app.get("/v1/status")
    async def status() -> dict[str, Any]:
        return {"status": "ready", "workers": [each | {"status": "ready"} for each in workers()]}

    @app.get("/v1/models", name="models")
    async def names() -> dict[str, Any]:
        return {"object": "list", "data": [{"id": name, "object": "model", "owned_by": "visionkern"}]}

    @app.get("/", include_in_schema=False)
    async def home() -> Response:
        return HTMLResponse(page, headers={"Content-Security-Policy": _PAGE_POLICY})

    return app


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
