"""What every model offers its users. A family fills in `_save` and the methods of `Steps`."""

import copy
import os
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from functools import partial
from itertools import repeat
from pathlib import Path
from types import MappingProxyType
from typing import Any, ClassVar, Literal, TypeVar

import torch
from PIL import Image
from torch import Tensor, nn

from ..data.errors import out_of_memory
from ..data.images import ImageLike
from ..data.inputs import DPI
from ..data.result import Result
from ..data.saving import saving
from ..data.tracks import Tracker
from ..guard import finishing
from ..ops.backend import on_gpu
from ..runtime.graph import Graphs
from ..runtime.modes import defaulting_to_cpu, in_eval_mode, with_modes
from ..runtime.state import ModuleState
from . import quantized
from .pipeline import Pipeline
from .sources import one_image, results_of
from .steps import (
    Encoded,
    Features,
    Frame,
    Output,
    Plan,
    Prompt,
    Size,
    Steps,
    Work,
    framed,
    read_options,
    read_picture,
    start,
)
from .tiles import call_of

T = TypeVar("T")


class Predictor(Steps[Plan, Frame, Features, Output]):
    """A loaded model, as `load` returns it. `module` is its `torch.nn.Module`."""

    open_vocabulary: ClassVar[bool] = True  # or else it takes no name but those of `classes`
    scores_presence: ClassVar[bool] = True  # whether a score says that the thing is there

    module: nn.Module
    quantize: str | None = None  # as `load` was given it, or as it was saved
    memory: int | None = None  # the budget that `load` was given
    commits: Mapping[str, str] = MappingProxyType({})  # of what was loaded from the hub, by hub id
    _loaded_from: Mapping[Path, object] | None = None  # files that `save` may replace, with their stamps
    _state: ModuleState | None = None  # as the last prediction found the module
    _frozen = False  # set by an owner who will not change the module, to spare the checks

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
        self,
        image: ImageLike | Encoded[Features],
        prompt: Prompt = None,
        *,
        task: str | None = None,
        **options: Any,
    ) -> Result:
        """Runs a task on one image. `tasks` and `options` list what this model takes."""
        call = call_of(self, task, options)
        try:
            work = Work(call, image, call.plan(image, prompt))
            with one_image(image):
                picture = call.prepare(image)

            def run() -> Result:
                if failures := start([(work, picture)]):
                    raise failures.pop(work)
                while work.decoding and work.decoding.open:
                    work.decoding.engine.step()
                return work.finish()

            return finishing(partial(self._infer, run), work.cancel)
        except Exception as error:
            if (memory := out_of_memory(error)) and memory is not error:
                raise memory from None
            raise

    def __call__(self, image: ImageLike | Encoded[Features], prompt: Prompt = None, **options: Any) -> Result:
        """`predict`."""
        return self.predict(image, prompt, **options)

    def predict_many(
        self,
        images: Iterable[ImageLike | Encoded[Features]] | str | os.PathLike[str],
        prompt: Prompt = None,
        *,
        prompts: Iterable[Prompt] | None = None,
        task: str | None = None,
        on_error: Literal["raise", "record"] = "raise",
        track: bool = False,
        **options: Any,
    ) -> Iterator[Result]:
        """Results in the order of `images`, which are read a little ahead. Closing it cancels the rest.

        `prompts` gives each image its own prompt. With `on_error="record"`, a bad image or prompt gives a
        result with `error` set; with "raise", the results before it are still yielded.

        One path stands for the pictures of a folder, a glob, a .txt list, a video or a PDF; those take the
        options `every` and `dpi`. `track` follows objects from one picture to the next, as `track_ids`.
        """
        if isinstance(images, bytes | Image.Image | Encoded):
            raise TypeError("images must be a list or other iterable of images; predict takes a single one")
        if track:
            follow = Tracker()
            results = self.predict_many(
                images, prompt, prompts=prompts, task=task, on_error=on_error, **options
            )
            return (follow(result) for result in results)
        if isinstance(images, str | os.PathLike):
            reading = options.pop("every", 1), options.pop("dpi", DPI)
            asked: dict[str, Any] = {"prompt": prompt, "task": task, "on_error": on_error, **options}
            self.predict_many([], prompts=None if prompts is None else [], **asked)
            predict = partial(self.predict_many, prompts=prompts, **asked)
            return results_of(predict, os.fspath(images), *reading, on_error == "record")
        if on_error not in ("raise", "record"):
            raise ValueError(f"on_error must be 'raise' or 'record', not {on_error!r}")
        if prompts is not None and (prompt is not None or isinstance(prompts, str)):
            raise TypeError("give either prompt, for all the images, or prompts, a list with one for each")
        if isinstance(images, Sized) and isinstance(prompts, Sized) and len(images) != len(prompts):
            raise ValueError(f"there are {len(images)} images but {len(prompts)} prompts")
        call = call_of(self, task, options)
        if prompts is None:
            call.plan(None, prompt)  # a mistake that every image shares is raised at once
        pairs = zip(images, repeat(prompt) if prompts is None else prompts, strict=prompts is not None)
        listed = isinstance(images, list | tuple | Tensor)
        return Pipeline(call, pairs, listed, on_error == "record").results()

    def encode(
        self, image: ImageLike, *, image_size: int | Size | None = None, **options: Any
    ) -> Encoded[Features]:
        """Does the work that no prompt changes. `predict` takes the outcome in place of the image."""
        given = read_options(self, options | {"image_size": image_size}, self.encode_options)
        picture = read_picture(image, self.device, copy=True)
        features = self._infer(lambda: self._encode(framed(self, picture, given)))
        return Encoded(features, picture.size, given.get("image_size"), image, self, given)

    def save(self, folder: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Writes safetensors and JSON that `visionkern.load` reads.

        They replace a checkpoint that visionkern saved, or that this model was loaded from in float32. Any
        other file in their way is an error, unless `overwrite` is set. A quantised model replaces only a
        quantised one.
        """
        with saving(Path(folder).expanduser(), overwrite, self._loaded_from) as scratch:
            if not self.quantize:
                return self._save(scratch)
            hollow = copy.copy(self)
            hollow.module = quantized.hollowed(self.module)
            hollow._save(scratch)
            quantized.save(self.module, self.quantize, scratch)

    def _continue_first_release(self) -> None:
        """Takes the defaults of 0.1.0, to resume a job or run that it began."""

    def clear_cache(self) -> None:
        """Frees the prefix cache, image features and recorded graphs. No edit of the module needs it."""
        if state := self._state:
            state.graphs.clear()
            self._state = state if state.matches(self.module) else None  # it holds the weights that it saw

    def _graphs(self, on_cpu: bool = False) -> Graphs:
        """Inside `_infer`. On a CPU, most passes take so much longer than their Python that none is kept."""
        if (state := self._state) and (on_cpu or on_gpu(state.graphs.device)):
            return state.graphs
        return Graphs(self.device, enabled=False)

    def _follow_module(self, state: ModuleState) -> None:
        """Drops what was computed from earlier weights or layers."""

    def _infer(self, work: Callable[[], T]) -> T:
        """Predictions ignore the caller's autocast and default device, and a module left in training mode."""

        def infer() -> T:
            state = self._state
            if state is None or state.frozen != self._frozen or not state.matches(self.module):
                state = self._state = ModuleState(self.module, self._frozen)
            with defaulting_to_cpu():
                self._follow_module(state)
                return finishing(partial(in_eval_mode, state.modules, work), state.settle)

        return with_modes(infer, no_autocast_on=self.device)
