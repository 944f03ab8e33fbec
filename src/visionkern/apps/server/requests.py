"""What a client may ask, in the Falcon server's terms, and what that is in a model's."""

from typing import Any, NamedTuple

from pydantic import BaseModel, ConfigDict, FiniteFloat

from ...models.predictor import Call, Predictor

_OFFICIAL_TASKS = {"segmentation": "segment", "detection": "detect", "ocr_plain": "ocr", "ocr_layout": "ocr"}
_SHORTEST_SIDE = 256  # the Falcon server's, for OCR too
_MAX_NAMES, _MAX_CHARACTERS = 2048, 100_000


class Options(BaseModel):
    """Those of `predict` that name no file and set no limit of the server's."""

    model_config = ConfigDict(extra="forbid")

    threshold: FiniteFloat | None = None
    iou_threshold: FiniteFloat | None = None
    mask_threshold: FiniteFloat | None = None
    max_detections: int | None = None
    num_beams: int | None = None
    kind: str | None = None
    region: tuple[FiniteFloat, FiniteFloat, FiniteFloat, FiniteFloat] | None = None


class Question(BaseModel):
    query: str | list[str] = ""
    task: str | None = None
    max_tokens: int | None = None
    min_image_size: int | None = None
    max_image_size: int | None = None
    options: Options = Options()


class ImageSource(BaseModel):
    url: str | None = None
    base64: str | None = None


class Prediction(Question):
    image: ImageSource


class Asked(NamedTuple):
    call: Call
    prompt: list[str] | None


def supported_tasks(model: Predictor) -> list[str]:
    """The default comes first."""
    official = [theirs for theirs, ours in _OFFICIAL_TASKS.items() if ours in model.tasks]
    if "layout" not in model.options and "ocr_layout" in official:
        official.remove("ocr_layout")
    if not model.family.startswith("Falcon"):
        official.sort(key=lambda name: name != "detection")
    return [*official, *(name for name in model.tasks if name not in _OFFICIAL_TASKS.values())]


def interpret(question: Question, model: Predictor, defaults: dict[str, Any]) -> Asked:
    """`defaults` are the options that the server was started with."""
    known = supported_tasks(model)
    task = question.task or known[0]
    if task not in (*known, *model.tasks):
        raise ValueError(f"{model.family} has no task {task!r:.80}; it has {', '.join(known)}")
    options = dict(defaults)
    if task == "ocr_layout":
        options = {"layout": True} | options
        options.pop("kind", None)
    elif "layout" in model.options:
        options = {name: x for name, x in options.items() if name not in ("layout", "threshold")}
    options |= question.options.model_dump(exclude_none=True) | _sizes(question, model, options)

    task, texts = _OFFICIAL_TASKS.get(task, task), question.query
    texts = [texts] * bool(texts.strip()) if isinstance(texts, str) else texts
    if len(texts) > _MAX_NAMES or sum(map(len, texts)) > _MAX_CHARACTERS:
        raise ValueError(f"a query has at most {_MAX_NAMES} names and {_MAX_CHARACTERS:,} characters")
    "".join(texts).encode()  # JSON can spell half a character, which no tokenizer takes
    # The Falcon server demands a query for OCR too, and does not read it.
    return Asked(Call(model, task, options), texts if texts and task != "ocr" else None)


def _sizes(question: Question, model: Predictor, defaults: dict[str, Any]) -> dict[str, Any]:
    """Clients of the Falcon server always send these, so a model takes only what it has a use for."""
    options: dict[str, Any] = {}
    if question.max_tokens is not None and "max_new_tokens" in model.options:
        text: Any = getattr(model.module.config, "text", None)
        most = defaults.get("max_new_tokens", text.max_position_embeddings if text else question.max_tokens)
        options["max_new_tokens"] = min(question.max_tokens, most)
    if "min_image_size" in model.options:
        config: Any = model.module.config
        longest = question.max_image_size
        if longest is None:
            longest = defaults.get("image_size", [config.max_image_size])[0]
        shortest = question.min_image_size
        if shortest is None:
            shortest = min(defaults.get("min_image_size", _SHORTEST_SIDE), longest)
        options |= {"image_size": longest, "min_image_size": shortest}
    return options
