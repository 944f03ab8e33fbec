"""OpenAI's chat completions, for one image and one text."""

import asyncio
import json
import re
import time
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import TYPE_CHECKING, Annotated, Any, Literal, cast

from pydantic import BaseModel, Field, FiniteFloat, model_validator
from starlette.concurrency import run_in_threadpool
from starlette.responses import Response, StreamingResponse

from ...data.result import Result
from ...models.falcon import KINDS
from ...models.predictor import Predictor
from .dispatcher import Job
from .errors import ANSWERED, as_json, refusal
from .replies import expect_size, token_counts
from .requests import Fields, ImageSource, Options, Question

if TYPE_CHECKING:
    from ...models.falcon.predictor import FalconPredictor

Run = Callable[[Callable[[Job], None]], Awaitable[Job]]  # which tells of its job once that has begun

_POLL_SECONDS = 0.05


class Url(BaseModel):
    url: str


class Part(BaseModel):
    type: Literal["text", "image_url"]
    text: str = ""
    image_url: Url | str = ""


class Message(BaseModel):
    role: str
    content: str | Annotated[list[Part], Field(fail_fast=True)] | None = None


class Streaming(BaseModel):
    include_usage: bool | None = None


class Format(BaseModel):
    type: Literal["text"]


class Chat(Fields):
    """`model`, `user`, `metadata` and `store` are not read. `task` and `options` are ours."""

    messages: Annotated[list[Message], Field(fail_fast=True)]
    model: str | None = None
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    temperature: FiniteFloat | None = None
    top_p: FiniteFloat | None = None
    seed: int | None = None
    stop: str | Annotated[list[str], Field(max_length=16)] | None = None
    stream: bool | None = None
    stream_options: Streaming | None = None
    n: Literal[1] | None = None
    frequency_penalty: Annotated[float, Field(ge=0, le=0)] | None = None
    presence_penalty: Annotated[float, Field(ge=0, le=0)] | None = None
    logprobs: Literal[False] | None = None
    response_format: Format | None = None
    user: str | None = None
    metadata: Any = None
    store: bool | None = None
    task: str | None = None
    options: Options = Options()

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        """To OpenAI, a field that is null was not sent."""
        return {name: x for name, x in given.items() if x is not None} if isinstance(given, dict) else given

    def asked(self, model: Predictor) -> tuple[Question, ImageSource, dict[str, Any]]:
        """Of the last message, with the options that sample. No model here holds a conversation."""
        last = self.messages[-1].content if self.messages and self.messages[-1].role == "user" else None
        parts = last if isinstance(last, list) else []
        if len(images := [x.image_url for x in parts if x.type == "image_url"]) != 1:
            raise ValueError(f"the last message must be the user's and hold one image_url, not {len(images)}")
        text, task, options = (
            "\n".join(x.text for x in parts if x.type == "text").strip(),
            self.task,
            self.options,
        )
        query: str | list[str] = [line.strip() for line in text.splitlines() if line.strip()]
        if "kind" in model.options:
            named = re.fullmatch(r"(?:extract the )?(\S+)(?: content from this image\.?)?", text.lower())
            if named and named[1] in KINDS and task != "ocr_layout":
                options = options.model_copy(update={"kind": options.kind or named[1]})
            query = ""
        elif task is None and "generate" in model.tasks and not text.startswith("<"):
            task, query = "generate" if text else "caption", text
        most = self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens
        sampling: dict[str, Any] = {}
        if self.temperature and "do_sample" in model.options:
            sampling = {"do_sample": True} | self.model_dump(include={"temperature", "top_p", "seed"})
        image = ImageSource(url=images[0] if isinstance(images[0], str) else images[0].url)
        return Question(query=query, task=task, max_tokens=most, options=options), image, sampling


class Completion:
    def __init__(self, chat: Chat, model: Predictor, name: str) -> None:
        self._chat, self._model = chat, model
        self._stops = [x for x in ([chat.stop] if isinstance(chat.stop, str) else chat.stop or ()) if x]
        self._head = {"id": f"chatcmpl-{uuid.uuid4().hex}", "created": int(time.time()), "model": name}

    async def respond(self, run: Run) -> Response:
        if not self._chat.stream:
            text, reason, usage = await run_in_threadpool(self._outcome, await run(lambda _: None))
            choice = {"index": 0, "message": {"role": "assistant", "content": text}, "finish_reason": reason}
            return as_json(self._head | {"object": "chat.completion", "choices": [choice], "usage": usage})
        await anext(events := self._events(run))  # so that a bad request gets its status
        return StreamingResponse(events, media_type="text/event-stream", headers={"X-Accel-Buffering": "no"})

    async def _events(self, run: Run) -> AsyncIterator[str]:
        begun: asyncio.Future[Job] = asyncio.Future()
        running, sent = asyncio.ensure_future(run(lambda job: begun.set_result(job))), ""
        try:
            either: list[asyncio.Future[Job]] = [begun, running]
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
            if running.done() or begun.result().done.done():
                await running
            yield ""
            yield self._delta({"role": "assistant", "content": ""})
            while not (await asyncio.wait([running], timeout=_POLL_SECONDS))[0]:
                if len(text := self._so_far(begun.result())) > len(sent) and text.startswith(sent):
                    yield self._delta({"content": text[len(sent) :]})
                    sent = text
            try:
                text, reason, usage = await run_in_threadpool(self._outcome, running.result())
                if not text.startswith(sent):
                    raise RuntimeError("the answer began again, and came out otherwise")
            except ANSWERED as error:
                yield f"data: {bytes(refusal(error, for_chat=True).body).decode()}\n\n"
                return
            yield self._delta({"content": text[len(sent) :]})
            yield self._delta({}, reason)
            if self._chat.stream_options and self._chat.stream_options.include_usage:
                yield self._chunk(choices=[], usage=usage)
            yield "data: [DONE]\n\n"
        finally:
            running.cancel()

    def _so_far(self, job: Job) -> str:
        """Only Falcon OCR's plain reading is text before it ends. Its last token may be the end's."""
        if (
            self._stops
            or "kind" not in self._model.options
            or job.call.options.get("layout")
            or not job.tickets
        ):
            return ""
        words = cast("FalconPredictor", self._model).vocabulary
        return words.decode(map(ord, job.tickets[0].search.answer[:-1])).rstrip("\ufffd").rstrip()

    def _outcome(self, job: Job) -> tuple[str, str, dict[str, int]]:
        expect_size(result := job.done.result())
        text = _objects(result) if result.text is None else result.text
        end = min((text.find(stop) for stop in self._stops if stop in text), default=None)
        read, written = token_counts(result, job)
        usage = {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}
        return text[:end], "length" if result.truncated and end is None else "stop", usage

    def _delta(self, delta: dict[str, str], reason: str | None = None) -> str:
        return self._chunk(choices=[{"index": 0, "delta": delta, "finish_reason": reason}])

    def _chunk(self, **fields: Any) -> str:
        return f"data: {json.dumps(self._head | {'object': 'chat.completion.chunk'} | fields)}\n\n"


def _objects(result: Result) -> str:
    return json.dumps(
        {name: x for name, x in result.to_dict().items() if x is not None and name != "generations"}
    )
