"""What every model offers its users. A family fills in the abstract methods."""

import os
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence, Sized
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from itertools import islice, repeat
from pathlib import Path
from typing import Any, ClassVar, Literal

import torch
from PIL import Image
from torch import Tensor, nn

from ..data.checkpoint import Checkpoint
from ..data.images import ImageLike, load_image, source_of
from ..data.result import Result
from ..engine.settings import expect_number

Prompt = str | Sequence[str] | None
Size = tuple[int, int]

DEFAULT_BATCH_SIZE = 8
MAX_BATCH_SIZE = 4096

_MODE_LOCK = threading.Lock()  # not a model's own, which could then not be copied


@dataclass(frozen=True, eq=False)
class Encoded:
    """An image's prompt-independent work. Only the model that made it takes it."""

    features: Tensor = field(repr=False)
    size: Size
    image_size: Size | None  # the option that it was made with
    image: ImageLike = field(repr=False)
    model: "Predictor" = field(repr=False)


class Predictor(ABC):
    family: ClassVar[str]
    tasks: ClassVar[tuple[str, ...]]
    options: ClassVar[tuple[str, ...]]  # beside image_size and batch_size, which all have

    module: nn.Module
    _predicting = 0  # calls under way, on any thread
    _paused: tuple[nn.Module, ...] = ()  # taken out of training mode until the last of them ends

    @classmethod
    @abstractmethod
    def from_checkpoint(
        cls, checkpoint: Checkpoint, device: torch.device, dtype: torch.dtype
    ) -> "Predictor": ...

    @abstractmethod
    def _plan(self, task: str, texts: list[str], image_size: Size | None, options: dict[str, Any]) -> Any:
        """Checks a request, and returns what `_finish` needs of it. No image has been read yet."""

    @abstractmethod
    def _encode(self, image: Image.Image, image_size: Size | None) -> Tensor: ...

    @abstractmethod
    def _finish(self, jobs: Sequence[tuple[Encoded, Any]], batch_size: int) -> list[Result]:
        """The result of each encoded image under its plan."""

    @abstractmethod
    def _save(self, folder: Path) -> None: ...

    def _check(self, size: Size, plan: Any) -> None:  # noqa: B027 (most plans suit any image)
        """Refuses a plan that does not suit an image of this size."""

    @property
    def device(self) -> torch.device:
        return next(self.module.parameters()).device

    @property
    def dtype(self) -> torch.dtype:
        return next(self.module.parameters()).dtype

    def __repr__(self) -> str:
        return f"<{self.family} on {self.device} in {self.dtype}>"

    def predict(
        self, image: ImageLike | Encoded, prompt: Prompt = None, *, task: str | None = None, **options: Any
    ) -> Result:
        """Runs a task on one image. `tasks` and `options` list what this model takes."""
        return next(self.predict_many([image], prompt, task=task, on_error="raise", **options))

    def predict_many(
        self,
        images: Iterable[ImageLike | Encoded],
        prompt: Prompt = None,
        *,
        prompts: Iterable[Prompt] | None = None,
        task: str | None = None,
        on_error: Literal["raise", "record"] = "raise",
        **options: Any,
    ) -> Iterator[Result]:
        """Results in the order of `images`, which are read a batch at a time.

        `prompts` gives each image its own prompt. With `on_error="record"`, a bad image or prompt gives a
        result with `error` set; with "raise", the results before it are still yielded.
        """
        if isinstance(images, str | bytes | os.PathLike | Image.Image | Encoded):
            raise TypeError("images must be a list or other iterable of images; predict takes a single one")
        if on_error not in ("raise", "record"):
            raise ValueError(f"on_error must be 'raise' or 'record', not {on_error!r}")
        if prompts is not None and (prompt is not None or isinstance(prompts, str)):
            raise TypeError("give either prompt, for all the images, or prompts, a list with one for each")
        if isinstance(images, Sized) and isinstance(prompts, Sized) and len(images) != len(prompts):
            raise ValueError(f"there are {len(images)} images but {len(prompts)} prompts")
        request = _Request(self, task, options)
        if prompts is None:
            request.plan(prompt, request.image_size)  # a mistake that every image shares is raised at once
        pairs = zip(images, repeat(prompt) if prompts is None else prompts, strict=prompts is not None)
        return self._results(pairs, request, on_error)

    def encode(self, image: ImageLike, *, image_size: int | Size | None = None) -> Encoded:
        """Does the work that no prompt changes. `predict` takes the outcome in place of the image."""
        return self._encoded(image, load_image(image), _read_size(image_size))

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Writes safetensors and JSON that `visionkern.load` reads."""
        self._save(Path(folder).expanduser())

    def _encoded(self, image: ImageLike, picture: Image.Image, image_size: Size | None) -> Encoded:
        with self._inference():
            return Encoded(self._encode(picture, image_size), picture.size, image_size, image, self)

    def _results(
        self, pairs: Iterator[tuple[Any, Prompt]], request: "_Request", on_error: str
    ) -> Iterator[Result]:
        while True:
            entries: list[Result | tuple[Encoded, Any]] = []
            failure = None
            try:
                for image, prompt in islice(pairs, request.batch_size):
                    try:
                        with defaulting_to_cpu():
                            entries.append(self._prepare(image, prompt, request))
                    except (OSError, TypeError, ValueError) as error:
                        if on_error == "raise":
                            raise
                        entries.append(Result(source_of(image), error=str(error)))
            except Exception as error:  # the caller's iterators may fail too
                failure = error
            jobs = [entry for entry in entries if not isinstance(entry, Result)]
            with self._inference():
                results = iter(self._finish(jobs, request.batch_size))
            yield from [
                entry if isinstance(entry, Result) else _place(next(results), entry[0]) for entry in entries
            ]
            if failure is not None:
                raise failure
            if len(entries) < request.batch_size:
                return

    def _prepare(
        self, image: ImageLike | Encoded, prompt: Prompt, request: "_Request"
    ) -> tuple[Encoded, Any]:
        if not isinstance(image, Encoded):
            plan, picture = request.plan(prompt, request.image_size), load_image(image)
            self._check(picture.size, plan)
            return self._encoded(image, picture, request.image_size), plan
        if image.model is not self:
            raise ValueError("this image was encoded by another model; encode it with this one")
        if request.image_size not in (None, image.image_size):
            raise ValueError(
                "this image is already encoded at another size; give image_size to encode instead"
            )
        plan = request.plan(prompt, image.image_size)
        self._check(image.size, plan)
        return image, plan

    @contextmanager
    def _inference(self) -> Iterator[None]:
        """Predictions ignore the caller's autocast and a module left in training mode."""
        with _MODE_LOCK:
            self._predicting += 1
            self._paused += tuple(module for module in self.module.modules() if module.training)
            for module in self._paused:
                module.training = False
        try:
            with torch.no_grad(), torch.autocast(self.device.type, enabled=False), defaulting_to_cpu():
                yield
        finally:
            with _MODE_LOCK:
                self._predicting -= 1
                if not self._predicting:
                    for module in self._paused:
                        module.training = True
                    self._paused = ()


class _Request:
    """A call's task and options, checked against what the model has."""

    def __init__(self, model: Predictor, task: str | None, options: dict[str, Any]) -> None:
        self.model, self.task = model, model.tasks[0] if task is None else task
        if self.task not in model.tasks:
            raise ValueError(f"{model.family} has no task {task!r}; it has {', '.join(model.tasks)}")
        known = sorted((*model.options, "batch_size", "image_size"))
        if unknown := options.keys() - known:
            raise ValueError(f"{model.family} has no option {min(unknown)!r}; it has {', '.join(known)}")
        self.options = {name: value for name, value in options.items() if value is not None}
        self.image_size = _read_size(self.options.pop("image_size", None))
        self.batch_size = self.options.pop("batch_size", DEFAULT_BATCH_SIZE)
        expect_number("batch_size", self.batch_size, 1, MAX_BATCH_SIZE, whole=True)
        expect_number("threshold", self.options.get("threshold", 0), 0, 1)

    def plan(self, prompt: Prompt, image_size: Size | None) -> Any:
        texts = [] if prompt is None else [prompt] if isinstance(prompt, str) else prompt
        if not isinstance(texts, Sequence) or not all(isinstance(text, str) for text in texts):
            raise TypeError(f"a prompt is a string or a list of strings, not {prompt!r:.80}")
        if prompt is not None and not (texts and all(text.strip() for text in texts)):
            raise ValueError("a prompt cannot be empty; give None for no prompt")
        return self.model._plan(self.task, list(texts), image_size, self.options)


def defaulting_to_cpu() -> AbstractContextManager[object]:
    """Undoes `torch.set_default_device`. Doing so slows every torch call, so it is not done idly."""
    return nullcontext() if torch.empty(0).is_cpu else torch.device("cpu")


def _read_size(size: Any) -> Size | None:
    if size is None:
        return None
    sides = size if isinstance(size, tuple | list) and len(size) == 2 else (size, size)
    for side in sides:
        expect_number("image_size, or each of its width and height,", side, 32, 8192, whole=True)
    return int(sides[0]), int(sides[1])


def _place(result: Result, encoded: Encoded) -> Result:
    result.source, result.size = source_of(encoded.image), encoded.size
    return result.of(encoded.image)
