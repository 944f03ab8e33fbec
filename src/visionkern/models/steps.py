"""An image's way to its result, in steps that are typed by each family.

    source --load_image--> picture --_frame--> Frame --_start--> Output --_finish--> Result

`_plan` checks the prompt and options beforehand. `encode` stops half way, at the Features of an `Encoded`.
"""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, Generic, NamedTuple, TypeVar

import torch
from PIL import Image
from torch import Tensor

from ..checks import expect_number, nearest
from ..data.errors import out_of_memory
from ..data.images import MAX_PIXELS, DeviceImage, ImageLike, load_image, source_of
from ..data.result import Result
from ..engine.loop import Engine
from ..engine.request import Answer
from ..engine.ticket import Ticket
from ..ops.backend import on_gpu
from ..runtime.device import default_batch_size
from ..runtime.modes import defaulting_to_cpu

Prompt = str | Sequence[str] | None
Size = tuple[int, int]
Options = Mapping[str, Any]  # with image_size as a Size, and nothing that is None
T = TypeVar("T")

if TYPE_CHECKING:  # the defaults make a bare `Predictor` one of any family, and need Python 3.13
    import typing_extensions

    Plan = typing_extensions.TypeVar("Plan", default=Any)
    Frame = typing_extensions.TypeVar("Frame", default=Any)
    Features = typing_extensions.TypeVar("Features", default=Any)
    Output = typing_extensions.TypeVar("Output", default=Any)
else:
    Plan, Frame, Features, Output = map(TypeVar, ("Plan", "Frame", "Features", "Output"))

MAX_BATCH_SIZE = 4096
MAX_IMAGE_SIDE = 8192  # of what a model sees

_CRAMPED_PASSES = 256  # then a full batch is tried again, since whatever took the memory may have gone


@dataclass(frozen=True, eq=False)
class Encoded(Generic[Features]):
    """An image's prompt-independent work. Only the model that made it takes it."""

    features: Features = field(repr=False)
    size: Size
    image_size: Size | None  # the option that it was made with
    image: ImageLike = field(repr=False)
    model: "Steps" = field(repr=False)
    options: Options = field(default_factory=dict, repr=False)  # all that it was made with


@dataclass(frozen=True)
class Prepared(Generic[Frame, Features]):
    """An image that is ready for the module."""

    source: Frame | Encoded[Features]
    size: Size  # of the upright image


class Group(NamedTuple):
    """Images of one group can pass through the module together."""

    key: Hashable
    most: int = MAX_BATCH_SIZE


class Steps(ABC, Generic[Plan, Frame, Features, Output]):
    family: ClassVar[str]
    tasks: ClassVar[tuple[str, ...]]
    options: ClassVar[tuple[str, ...]]  # beside image_size and batch_size, which all have
    encode_options: ClassVar[tuple[str, ...]] = ()  # those of them that change what the model sees

    _cramped = MAX_BATCH_SIZE, 0  # since a batch ran out of memory: the most images, and for how many passes

    @property
    @abstractmethod
    def device(self) -> torch.device: ...

    @abstractmethod
    def _plan(self, task: str, texts: list[str], options: Options) -> Plan:
        """Checks a request, and returns what the later steps need of it. It reads no image."""

    @abstractmethod
    def _frame(self, image: Image.Image, options: Options) -> Frame:
        """Resizes an image. It may run on another thread, so uses no torch op: those would start a pool."""

    def _frame_on_device(self, image: DeviceImage, options: Options) -> Frame:
        """Likewise, for a tensor on the GPU. A family that uses `frames.frame` leaves it there."""
        return self._frame(image.on_host(), options)

    def _frame_options(self, size: Size, options: Options) -> Options:
        """The options by which an image of this size is framed, with their defaults."""
        return options

    @abstractmethod
    def _encode(self, framed: Frame) -> Features:
        """Runs the part of the module that no prompt changes."""

    @abstractmethod
    def _start(self, source: Frame | Encoded[Features], size: Size, plan: Plan) -> Output:
        """Runs the module, and gives its raw output. A model that generates tokens gives a `Decoding`."""

    def _group(self, source: Frame | Encoded[Features], plan: Plan) -> Group | None:
        """None for an image that starts alone, as one does whose requests join the engine's batch."""
        return None

    def _start_batch(self, batch: Sequence[Prepared[Frame, Features]], plan: Plan) -> Sequence[Output]:
        """`_start` for images of one group, with the plan of any of them."""
        return [self._start(each.source, each.size, plan) for each in batch]

    @abstractmethod
    def _finish(self, output: Output, size: Size, plan: Plan) -> Result: ...

    @abstractmethod
    def _infer(self, work: Callable[[], T]) -> T:
        """`_encode`, `_start` and `_finish` run inside this."""


class Decoding(Generic[T]):
    """One image's requests in the continuous batch, and what its family keeps of it until they finish."""

    def __init__(self, engine: Engine[Any], tickets: Sequence[Ticket], kept: T) -> None:
        self.engine, self.tickets, self.kept = engine, tickets, kept
        self._unfinished = list(reversed(tickets))  # as far as is known; the first comes last

    @property
    def open(self) -> bool:
        return bool(self.count_open(1))

    def count_open(self, most: int) -> int:
        """Up to `most`. A finished request is looked at once, so a step costs the same however many wait."""
        found: list[Ticket] = []
        while self._unfinished and len(found) < most:
            if not (ticket := self._unfinished.pop()).done:
                found.append(ticket)
        self._unfinished += reversed(found)
        return len(found)

    def renew(self) -> None:
        """The caller may have changed the module since the last result."""
        self.engine.renew(self.tickets)
        self._unfinished = list(reversed(self.tickets))

    def answers(self) -> list[Answer]:
        """Raises the error of a request that failed."""
        return [ticket.answer() for ticket in self.tickets]


class Call(Generic[Plan, Frame, Features, Output]):
    """A call's task and options, checked against what the model has."""

    def __init__(
        self, model: Steps[Plan, Frame, Features, Output], task: str | None, options: dict[str, Any]
    ) -> None:
        self.model, self.task = model, model.tasks[0] if task is None else task
        if self.task not in model.tasks:
            raise ValueError(
                f"{model.family} has no task {task!r}{nearest(task, model.tasks)}; "
                f"it has {', '.join(model.tasks)}"
            )
        given = read_options(model, options, (*model.options, "batch_size", "tile", "tile_overlap"))
        self.device = model.device
        self.options = {"batch_size": default_batch_size(self.device)} | given
        expect_number("batch_size", self.options["batch_size"], 1, MAX_BATCH_SIZE, whole=True)
        self.batch_size = self.options["batch_size"] = int(self.options["batch_size"])
        expect_number("threshold", self.options.get("threshold", 0), 0, 1)

    def plan(self, image: object, prompt: Prompt) -> Plan:
        texts = read_prompt(prompt)
        options = self._options_for(image) if isinstance(image, Encoded) else self.options
        with defaulting_to_cpu():
            return self.model._plan(self.task, texts, options)

    def _options_for(self, encoded: Encoded[Features]) -> Options:
        if encoded.model is not self.model:
            raise ValueError(
                "this image was encoded by another model, or is to be tiled; pass the image itself"
            )
        used = self.model._frame_options(encoded.size, encoded.options)
        for name in "image_size", *self.model.encode_options:
            if self.options.get(name) not in (None, used.get(name)):
                raise ValueError(
                    f"this image is already encoded at another size; give {name} to encode instead"
                )
        return {**self.options, **encoded.options}

    def prepare(
        self, image: ImageLike | DeviceImage | Encoded[Features], max_pixels: int = MAX_PIXELS
    ) -> Prepared[Frame, Features]:
        if isinstance(image, Encoded):
            return Prepared(image, image.size)
        picture = image if isinstance(image, DeviceImage) else read_picture(image, self.device, max_pixels)
        return Prepared(framed(self.model, picture, self.options), picture.size)


def read_picture(
    image: ImageLike, device: torch.device, max_pixels: int = MAX_PIXELS, *, copy: bool = False
) -> Image.Image | DeviceImage:
    """A tensor on a model's GPU stays there, and shares its memory unless `copy` is set."""
    if isinstance(image, Tensor) and image.device.type == device.type and on_gpu(device):
        return DeviceImage.of(image.clone() if copy and image.dtype == torch.uint8 else image, max_pixels)
    return load_image(image, max_pixels=max_pixels)


def framed(model: Steps[Any, Frame, Any, Any], picture: Image.Image | DeviceImage, options: Options) -> Frame:
    if isinstance(picture, DeviceImage):
        return model._frame_on_device(picture, options)
    return model._frame(picture, options)


class Work(Generic[Plan, Frame, Features, Output]):
    """One image's last steps. Between `start` and `finish`, its owner steps the engine while any is open."""

    def __init__(
        self, call: Call[Plan, Frame, Features, Output], image: ImageLike | Encoded[Features], plan: Plan
    ) -> None:
        self.call, self.plan = call, plan
        self._image = image.image if isinstance(image, Encoded) else image
        self.decoding: Decoding[object] | None = None

    def group(self, prepared: Prepared[Frame, Features]) -> Group | None:
        return self.call.model._group(prepared.source, self.plan)

    def take(self, output: Output, size: Size, interleave: bool) -> None:
        self._output, self._size = output, size
        if isinstance(output, Decoding):
            self.decoding = output  # first, so that `cancel` finds them
            (output.engine.interleave if interleave else output.engine.queue)(output.tickets)

    def finish(self) -> Result:
        result = self.call.model._finish(self._output, self._size, self.plan)
        result.source, result.size = source_of(self._image), self._size
        return result.of(self._image)

    def cancel(self) -> None:
        if self.decoding:
            self.decoding.engine.cancel(self.decoding.tickets)


def start(ready: Iterable[tuple[Work, Prepared]], *, interleave: bool = False) -> dict[Work, Exception]:
    """Starts one model's work in batches, and gives the error of each that failed.

    A batch that fails goes on in halves. With `interleave`, requests take turns with those that wait.
    """
    groups, failures = defaultdict[Group, list[tuple[Work, Prepared]]](list), dict[Work, Exception]()
    for work, prepared in ready:
        groups[work.group(prepared) or Group(work, 1)].append((work, prepared))
    pending = [(group.most, members) for group, members in reversed(groups.items())]
    while pending:
        most, members = pending.pop()
        first, model = members[0][0], members[0][0].call.model
        largest, passes = model._cramped
        if len(members) > (most := min(most, first.call.batch_size, largest if passes else most)):
            pending += (most, members[most:]), (most, members[:most])
            continue
        try:
            outputs = model._start_batch([prepared for _, prepared in members], first.plan)
            for (work, prepared), output in zip(members, outputs, strict=True):
                work.take(output, prepared.size, interleave)
            model._cramped = largest, max(0, passes - 1)
        except Exception as error:
            if half := len(members) // 2:
                pending.append((half, members))
            else:
                failures[first] = error
            if out_of_memory(error):  # if one alone fails, a smaller batch was no help
                model._cramped = half, _CRAMPED_PASSES if half else 0
    return failures


def read_prompt(prompt: Prompt) -> list[str]:
    texts = [] if prompt is None else [prompt] if isinstance(prompt, str) else prompt
    if not isinstance(texts, Sequence) or not all(isinstance(text, str) for text in texts):
        raise TypeError(f"a prompt is a string or a list of strings, not {prompt!r:.80}")
    if prompt is not None and not (texts and all(text.strip() for text in texts)):
        raise ValueError("a prompt cannot be empty; give None for no prompt")
    return list(texts)


def read_options(model: Steps, options: Options, names: Sequence[str]) -> dict[str, Any]:
    known = sorted((*names, "image_size"))
    if unknown := options.keys() - known:
        hint = nearest(name := min(unknown), known)
        raise ValueError(f"{model.family} has no option {name!r}{hint}; it has {', '.join(known)}")
    given = {name: value for name, value in options.items() if value is not None}
    if (size := given.get("image_size")) is not None:
        sides = size if isinstance(size, tuple | list) and len(size) == 2 else (size, size)
        for side in sides:
            expect_number(
                "image_size, or each of its width and height,", side, 32, MAX_IMAGE_SIDE, whole=True
            )
        given["image_size"] = int(sides[0]), int(sides[1])
    return given
