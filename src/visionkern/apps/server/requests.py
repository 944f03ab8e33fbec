"""What a client may ask, in the Falcon server's terms, and what that is in a model's."""

from collections.abc import Collection, Iterable
from typing import Annotated, Any, NamedTuple

from pydantic import BaseModel, ConfigDict, Field, FiniteFloat, model_validator
from pydantic_core import PydanticCustomError

from ...checks import nearest
from ...models.predictor import Predictor
from ...models.record import flag_of
from ...models.steps import Call
from ...models.tiles import call_of

_OFFICIAL_TASKS = {"segmentation": "segment", "detection": "detect", "ocr_plain": "ocr", "ocr_layout": "ocr"}
_SHORTEST_SIDE = 256  # the Falcon server's, for OCR too
_MAX_NAMES, _MAX_CHARACTERS, _LONGEST_PROMPT = 2048, 100_000, 10_000
# The most that a client may ask, unless the server's own default is more.
_CEILINGS = {"num_beams": 10, "max_detections": 3000}
_LONGEST_SIDE, _LONGEST_MASK_SIDE = 2048, 1024  # masks take gigabytes by the square of it, whatever the image


def unknown_field(given: Iterable[str], known: Collection[str]) -> str | None:
    """What to tell of the first."""
    for name in given:
        if name not in known:
            misplaced = name in Options.model_fields and "options" in known
            advice = "it goes inside options" if misplaced else f"there are {', '.join(known)}"
            return f"there is no field {name[:80]!r} here{nearest(name, known)}; {advice}"
    return None


class Fields(BaseModel):
    """Refuses a field that it does not know. pydantic's own check makes an error of each, with no advice."""

    model_config = ConfigDict(extra="forbid")

    @model_validator(mode="before")
    @classmethod
    def _known(cls, given: Any) -> Any:
        if isinstance(given, dict) and (fault := unknown_field(given, cls.model_fields)):
            raise PydanticCustomError("extra_forbidden", "{fault}", {"fault": fault})
        return given


class Options(Fields):
    """Those of `predict` that name no file and set no limit of the server's."""

    threshold: FiniteFloat | None = None
    iou_threshold: FiniteFloat | None = None
    mask_threshold: FiniteFloat | None = None
    max_detections: int | None = None
    num_beams: int | None = None
    kind: str | None = Field(default=None, max_length=100)
    region: tuple[FiniteFloat, FiniteFloat, FiniteFloat, FiniteFloat] | None = None


class Question(Fields):
    query: str | Annotated[list[str], Field(fail_fast=True)] = ""
    task: str | None = None
    max_tokens: int | None = None
    min_image_size: int | None = None
    max_image_size: int | None = None
    options: Options = Options()
    picture: bool = False


class ImageSource(Fields):
    url: str | None = None
    base64: str | None = None


class Prediction(Question):
    image: ImageSource


class Asked(NamedTuple):
    call: Call
    prompt: list[str] | None


def supported_tasks(model: Predictor, defaults: dict[str, Any]) -> list[str]:
    """The default comes first."""
    official = [theirs for theirs, ours in _OFFICIAL_TASKS.items() if ours in model.tasks]
    if "layout" not in model.options and "ocr_layout" in official:
        official.remove("ocr_layout")
    if defaults.get("layout"):
        official.sort(key=lambda name: name != "ocr_layout")
    if not model.family.startswith("Falcon"):
        official.sort(key=lambda name: name != "detection")
    return [*official, *(name for name in model.tasks if name not in _OFFICIAL_TASKS.values())]


def interpret(question: Question, model: Predictor, defaults: dict[str, Any]) -> Asked:
    """`defaults` are the options that the server was started with."""
    known, asked = supported_tasks(model, defaults), question.options.model_dump(exclude_none=True)
    in_one_piece = known[0] == "ocr_layout" and asked.keys() & {"kind", "region"}
    task = question.task or ("ocr_plain" if in_one_piece else known[0])
    if task not in (*known, *model.tasks):
        raise ValueError(
            f"{model.family} has no task {task!r:.80}{nearest(task, known)}; it has {', '.join(known)}"
        )
    options = dict(defaults)
    if task == "ocr_layout":
        options = {"layout": True} | options
        options.pop("kind", None)
    elif "layout" in model.options:
        options = {name: x for name, x in options.items() if name not in ("layout", "threshold")}
    for name in asked.keys() & _CEILINGS.keys() & {*model.options}:
        _expect_at_most(name, asked[name], max(_CEILINGS[name], defaults.get(name, 0)), name)
    task = _OFFICIAL_TASKS.get(task, task)
    options |= asked | _sizes(question, model, task, options)

    texts = [question.query] if isinstance(question.query, str) else question.query
    lengths = [len(text) for text in texts]
    if len(texts) > _MAX_NAMES or sum(lengths) > _MAX_CHARACTERS or max(lengths, default=0) > _LONGEST_PROMPT:
        raise ValueError(
            f"a query has at most {_MAX_NAMES} names, of {_LONGEST_PROMPT:,} characters each "
            f"and {_MAX_CHARACTERS:,} in all"
        )
    if isinstance(question.query, str) and not question.query.strip():
        texts = []
    "".join(texts).encode()  # JSON can spell half a character, which no tokenizer takes
    # The Falcon server demands a query for OCR too, and does not read it.
    return Asked(call_of(model, task, options), texts if texts and task != "ocr" else None)


def _expect_at_most(field: str, value: int, most: int, option: str) -> None:
    if value > most:
        raise ValueError(f"{field} is at most {most} here; for more, start the server with {flag_of(option)}")


def _sizes(question: Question, model: Predictor, task: str, defaults: dict[str, Any]) -> dict[str, Any]:
    """Clients of the Falcon server always send these, so a model takes only what it has a use for."""
    options: dict[str, Any] = {}
    if question.max_tokens is not None and "max_new_tokens" in model.options:
        text: Any = getattr(model.module.config, "text", None)
        most = defaults.get("max_new_tokens", text.max_position_embeddings if text else question.max_tokens)
        options["max_new_tokens"] = min(question.max_tokens, most)
    if "min_image_size" in model.options:
        config: Any = model.module.config
        usual = defaults.get("image_size", [config.max_image_size])[0]
        longest = usual if question.max_image_size is None else question.max_image_size
        ceiling = _LONGEST_MASK_SIDE if task == "segment" else _LONGEST_SIDE
        _expect_at_most("max_image_size", longest, max(ceiling, usual), "image_size")
        shortest = question.min_image_size
        if shortest is None:
            shortest = min(defaults.get("min_image_size", _SHORTEST_SIDE), longest)
        options |= {"image_size": longest, "min_image_size": shortest}
    return options
