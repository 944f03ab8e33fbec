"""What every model offers its users. A family fills in the abstract methods."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass, field, replace
from itertools import repeat
from pathlib import Path
from types import MappingProxyType
from typing import Any, ClassVar, Literal, TypeVar

import torch
from PIL import Image
from torch import nn

from ..checks import expect_number
from ..data.images import MAX_PIXELS, ImageLike, load_image, source_of
from ..data.result import Result
from ..data.saving import saving
from ..engine.request import Answer
from ..runtime.modes import defaulting_to_cpu, in_eval_mode, with_modes
from ..runtime.state import ModuleState
from .pipeline import Pipeline, Work

Prompt = str | Sequence[str] | None
Size = tuple[int, int]
T = TypeVar("T")
Options = Mapping[str, Any]  # with image_size as a Size, and nothing that is None

DEFAULT_BATCH_SIZE = 8
MAX_BATCH_SIZE = 4096
MAX_IMAGE_SIDE = 8192  # of what a model sees


@dataclass(frozen=True, eq=False)
class Encoded:
    """An image's prompt-independent work. Only the model that made it takes it."""

    features: Any = field(repr=False)
    size: Size
    image_size: Size | None  # the option that it was made with
    image: ImageLike = field(repr=False)
    model: "Predictor" = field(repr=False)
    options: Options = field(default_factory=dict, repr=False)  # all that it was made with


class Predictor(ABC):
    family: ClassVar[str]
    tasks: ClassVar[tuple[str, ...]]
    options: ClassVar[tuple[str, ...]]  # beside image_size and batch_size, which all have
    encode_options: ClassVar[tuple[str, ...]] = ()  # those of them that change what the model sees

    module: nn.Module
    quantize: str | None = None  # as `load` was given it
    memory: int | None = None  # the budget that `load` was given
    commits: Mapping[str, str] = MappingProxyType({})  # of what was loaded from the hub, by hub id
    _loaded_from: Mapping[Path, object] | None = None  # files that `save` may replace, with their stamps
    _state: ModuleState | None = None  # as the last prediction found the module
    _frozen = False  # set by an owner who will not change the module, to spare the checks

    @abstractmethod
    def _plan(self, task: str, texts: list[str], options: Options) -> Any:
        """Checks a request, and returns what `_start` needs of it. No image has been read yet."""

    @abstractmethod
    def _frame(self, image: Image.Image, options: Options) -> Any:
        """Resizes an image. It may run on another thread, and uses no torch op."""

    def _frame_options(self, size: Size, options: Options) -> Options:
        """The options by which an image of this size is framed, with their defaults."""
        return options

    @abstractmethod
    def _encode(self, framed: Any) -> Any:
        """The features of an `Encoded`."""

    @abstractmethod
    def _start(self, source: Any, size: Size, plan: Any) -> Work:
        """`source` is an `Encoded`, or what `_frame` gave."""

    @abstractmethod
    def _save(self, folder: Path) -> None: ...

    @property
    def device(self) -> torch.device:
        return next(self.module.parameters()).device

    @property
    def dtype(self) -> torch.dtype:
        return next(self.module.parameters()).dtype

    @property
    def classes(self) -> list[str] | None:
        """The names that it finds without a prompt, if those are fixed."""
        return None

    def __repr__(self) -> str:
        weights = f", {self.quantize} weights" if self.quantize else ""
        return f"<{self.family} on {self.device} in {self.dtype}{weights}>"

    def predict(
        self, image: ImageLike | Encoded, prompt: Prompt = None, *, task: str | None = None, **options: Any
    ) -> Result:
        """Runs a task on one image. `tasks` and `options` list what this model takes."""
        (result,) = self.predict_many([image], prompt, task=task, on_error="raise", **options)
        return result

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
        """Results in the order of `images`, which are read a little ahead. Closing it cancels the rest.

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
        call = Call(self, task, options)
        if prompts is None:
            call.plan(None, prompt)  # a mistake that every image shares is raised at once
        pairs = zip(images, repeat(prompt) if prompts is None else prompts, strict=prompts is not None)
        return Pipeline(call, pairs, isinstance(images, list | tuple), on_error == "record").results()

    def encode(self, image: ImageLike, *, image_size: int | Size | None = None, **options: Any) -> Encoded:
        """Does the work that no prompt changes. `predict` takes the outcome in place of the image."""
        given = read_options(self, options | {"image_size": image_size}, self.encode_options)
        picture = load_image(image)
        features = self._infer(lambda: self._encode(self._frame(picture, given)))
        return Encoded(features, picture.size, given.get("image_size"), image, self, given)

    def save(self, folder: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Writes safetensors and JSON that `visionkern.load` reads.

        They replace a checkpoint that visionkern saved, or that this model was loaded from in float32. Any
        other file in their way is an error, unless `overwrite` is set.
        """
        if self.quantize:
            raise ValueError(
                "a quantised model has lost its exact weights; load it without quantize to save it"
            )
        with saving(Path(folder).expanduser(), overwrite, self._loaded_from) as scratch:
            self._save(scratch)

    def _continue_first_release(self) -> None:  # noqa: B027 (few defaults have changed)
        """Takes the defaults of 0.1.0, to resume a job or run that it began."""

    def clear_cache(self) -> None:  # noqa: B027 (not every model has one)
        """Frees what is kept of recent images."""

    def _follow_module(self, state: ModuleState) -> None:  # noqa: B027 (not every model keeps anything)
        """Drops what was computed from earlier weights or layers."""

    def _infer(self, work: Callable[[], T]) -> T:
        """Predictions ignore the caller's autocast and default device, and a module left in training mode."""

        def infer() -> T:
            if (state := self._state) is None or not state.matches(self.module):
                state = self._state = ModuleState(self.module)
            state.frozen = self._frozen
            with defaulting_to_cpu():
                self._follow_module(state)
                return in_eval_mode(state.modules, work)

        return with_modes(infer, no_autocast_on=self.device)


class Call:
    """A call's task and options, checked against what the model has, and the stages of its pipeline."""

    def __init__(self, model: Predictor, task: str | None, options: dict[str, Any]) -> None:
        self.model, self.task = model, model.tasks[0] if task is None else task
        if self.task not in model.tasks:
            raise ValueError(f"{model.family} has no task {task!r}; it has {', '.join(model.tasks)}")
        given = read_options(model, options, (*model.options, "batch_size"))
        self.options = {"batch_size": DEFAULT_BATCH_SIZE} | given
        expect_number("batch_size", self.options["batch_size"], 1, MAX_BATCH_SIZE, whole=True)
        self.batch_size = self.options["batch_size"] = int(self.options["batch_size"])
        expect_number("threshold", self.options.get("threshold", 0), 0, 1)

    def infer(self, work: Callable[[], T]) -> T:
        return self.model._infer(work)

    def plan(self, image: object, prompt: Prompt) -> Any:
        texts = read_prompt(prompt)
        options = self._options_for(image) if isinstance(image, Encoded) else self.options
        with defaulting_to_cpu():
            return self.model._plan(self.task, texts, options)

    def _options_for(self, encoded: Encoded) -> Options:
        if encoded.model is not self.model:
            raise ValueError("this image was encoded by another model; encode it with this one")
        used = self.model._frame_options(encoded.size, encoded.options)
        for name in "image_size", *self.model.encode_options:
            if self.options.get(name) not in (None, used.get(name)):
                raise ValueError(
                    f"this image is already encoded at another size; give {name} to encode instead"
                )
        return {**self.options, **encoded.options}

    def detach(self, image: ImageLike | Encoded) -> ImageLike | Encoded:
        return image if isinstance(image, Encoded) else load_image(image)

    def prepare(self, image: ImageLike | Encoded, max_pixels: int = MAX_PIXELS) -> tuple[Any, Size]:
        if isinstance(image, Encoded):
            return image, image.size
        picture = load_image(image, max_pixels=max_pixels)
        return self.model._frame(picture, self.options), picture.size

    def start(self, image: ImageLike | Encoded, prepared: tuple[Any, Size], plan: Any) -> Work:
        work, size = self.model._start(*prepared, plan), prepared[1]
        given = image.image if isinstance(image, Encoded) else image

        def finish(answers: list[Answer]) -> Result:
            result = work.finish(answers)
            result.source, result.size = source_of(given), size
            return result.of(given)

        return replace(work, finish=finish)


def read_prompt(prompt: Prompt) -> list[str]:
    texts = [] if prompt is None else [prompt] if isinstance(prompt, str) else prompt
    if not isinstance(texts, Sequence) or not all(isinstance(text, str) for text in texts):
        raise TypeError(f"a prompt is a string or a list of strings, not {prompt!r:.80}")
    if prompt is not None and not (texts and all(text.strip() for text in texts)):
        raise ValueError("a prompt cannot be empty; give None for no prompt")
    return list(texts)


def read_options(model: Predictor, options: Options, names: Sequence[str]) -> dict[str, Any]:
    known = sorted((*names, "image_size"))
    if unknown := options.keys() - known:
        raise ValueError(f"{model.family} has no option {min(unknown)!r}; it has {', '.join(known)}")
    given = {name: value for name, value in options.items() if value is not None}
    if (size := given.get("image_size")) is not None:
        sides = size if isinstance(size, tuple | list) and len(size) == 2 else (size, size)
        for side in sides:
            expect_number(
                "image_size, or each of its width and height,", side, 32, MAX_IMAGE_SIDE, whole=True
            )
        given["image_size"] = int(sides[0]), int(sides[1])
    return given
