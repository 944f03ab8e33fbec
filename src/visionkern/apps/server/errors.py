"""Whose fault an error is, and what its client is told."""

import json
import logging
from collections.abc import Mapping
from typing import Any

from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from ...data.errors import CheckpointError, out_of_memory
from ...data.images import ImageTooLarge
from ...models.pipeline import BAD_INPUT

CHAT_ROUTE = "/v1/chat/completions"
_FAILURES = ArithmeticError, ImportError, LookupError, MemoryError, RuntimeError
ANSWERED = HTTPException, RequestValidationError, *BAD_INPUT, *_FAILURES


async def refuse(request: Request, error: Exception) -> Response:
    response = refusal(error, request.scope["path"] == CHAT_ROUTE)
    # Its frames hold the body or the image, and often the error too: a cycle, which is collected late.
    link: BaseException | None = error
    while link and link.__traceback__:
        link.__traceback__, link = None, link.__cause__ or link.__context__
    return response


def refusal(error: Exception, for_chat: bool) -> Response:
    """OpenAI's clients look for `error`."""
    detail, status, headers = _explained(error)
    said = (
        detail if isinstance(detail, str) else f"{'.'.join(map(str, detail[0]['loc']))}: {detail[0]['msg']}"
    )
    theirs = {"message": said, "type": "server_error" if status >= 500 else "invalid_request_error"}
    return as_json({"detail": detail} | ({"error": theirs} if for_chat else {}), status, headers)


def _explained(error: Exception) -> tuple[Any, int, Mapping[str, str] | None]:
    """Quotes little of the input, which may be a whole image."""
    log = logging.getLogger("uvicorn.error")
    if out_of_memory(error):  # also where FastAPI has called it a bad request
        log.error("out of memory; try a smaller --image-size, --batch-size, --memory or --max-megapixels")
        return "the server is out of memory; try again", 503, {"Retry-After": "5"}
    if isinstance(error, HTTPException):
        if isinstance(error.__cause__, RecursionError):
            return "the JSON is nested too deeply", 422, None
        return error.detail, error.status_code, error.headers
    if isinstance(error, RequestValidationError):
        faults = [
            {
                "type": each["type"],
                "loc": [part[:80] if isinstance(part, str) else part for part in each["loc"]],
                "msg": each["msg"],
            }
            for each in error.errors()[:20]
        ]
        return faults, 422, None
    if isinstance(error, BAD_INPUT) and not isinstance(error, CheckpointError):
        return f"{error!s:.2000}", 413 if isinstance(error, ImageTooLarge) else 400, None
    log.error("a request failed", exc_info=error)
    return f"the model failed: {error!s:.300}", 500, None


def as_json(content: object, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    """Unlike Starlette's, it can quote half a character."""
    return Response(json.dumps(content), status, headers, "application/json")
