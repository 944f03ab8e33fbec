"""What every model returns."""

import zlib
from collections.abc import Callable
from dataclasses import asdict, dataclass, fields
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from ..extras import needs_extra
from .dataset import folded
from .images import ImageLike, load_image
from .plot import draw
from .rle import Masks

if TYPE_CHECKING:
    import supervision

SCHEMA_VERSION = 1


@dataclass
class Generation:
    """One query of a model that generates tokens."""

    prompt: str | None  # the caller's text, if the task took any
    token_ids: list[int]
    presence: float | None = None
    truncated: bool = False


@dataclass(eq=False)
class Result:
    """A prediction, on the CPU, with None for what its task does not give. Coordinates are in pixels."""

    source: str | None = None  # the image's path, if it had one
    size: tuple[int, int] | None = None  # width and height of the upright image
    error: str | None = None
    boxes: Tensor | None = None  # [n, 4]: x1, y1, x2, y2
    scores: Tensor | None = None
    class_ids: Tensor | None = None  # into the vocabulary in use
    labels: list[str] | None = None
    masks: Masks | None = None
    polygons: list[list[Tensor]] | None = None  # each instance's rings, [points, 2]
    quads: Tensor | None = None  # [n, 4, 2]
    spans: list[list[tuple[int, int]]] | None = None  # each instance's half-open characters of the prompt
    texts: list[str] | None = None
    embeddings: Tensor | None = None
    text: str | None = None
    truncated: bool | None = None
    generations: list[Generation] | None = None

    def __post_init__(self) -> None:
        self._image: ImageLike | None = self.source

    def of(self, image: ImageLike) -> "Result":
        """Remembers the image, as the caller gave it, for `plot`."""
        self._image = image
        return self

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Result) and self.to_dict() == other.to_dict()

    def to_dict(self) -> dict[str, Any]:
        """The fields as JSON values, with `schema_version`."""
        values = {f.name: _plain(getattr(self, f.name)) for f in fields(self)}
        return {"schema_version": SCHEMA_VERSION} | values

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> "Result":
        """The inverse of `to_dict`."""
        version = data.get("schema_version")
        if version != SCHEMA_VERSION:
            raise ValueError(
                f"this visionkern reads results of schema_version {SCHEMA_VERSION}, not {version!r}"
            )
        readers: dict[str, Callable[[Any], Any]] = {
            "size": tuple,
            "boxes": lambda boxes: _floats(boxes).view(len(boxes), 4),
            "scores": _floats,
            "class_ids": lambda ids: torch.tensor(ids, dtype=torch.int64),
            "masks": lambda masks: Masks(tuple(data["size"]), tuple(mask["counts"] for mask in masks)),
            "polygons": lambda shapes: [[_floats(r).view(len(r), 2) for r in rings] for rings in shapes],
            "quads": lambda quads: _floats(quads).view(len(quads), 4, 2),
            "spans": lambda instances: [[tuple(span) for span in spans] for spans in instances],
            "embeddings": _floats,
            "generations": lambda generations: [Generation(**generation) for generation in generations],
        }
        values = {}
        for name in (f.name for f in fields(cls) if data.get(f.name) is not None):
            try:
                values[name] = readers[name](data[name]) if name in readers else data[name]
            except (KeyError, RuntimeError, TypeError, ValueError) as error:
                raise ValueError(f"the result's {name} are not as to_dict writes them: {error}") from None
        return cls(**values)

    def to_supervision(self) -> "supervision.Detections":
        """Needs the supervision package. Without `class_ids`, `class_id` is a hash of the label."""
        with needs_extra("supervision", "to_supervision"):
            import supervision

        if self.boxes is None:
            return supervision.Detections.empty()
        labels = self.labels or [""] * len(self.boxes)
        data: dict[str, Any] = {"class_name": np.array(labels, dtype=str)}
        if self.quads is not None:
            data["xyxyxyxy"] = self.quads.numpy()
        return supervision.Detections(
            xyxy=self.boxes.numpy(),
            mask=None if self.masks is None else self.masks.dense().numpy(),
            confidence=None if self.scores is None else self.scores.numpy(),
            class_id=np.array(self.label_numbers(), dtype=int),
            data=data,
        )

    def label_numbers(self) -> list[int]:
        """`class_ids`, or else a number that follows from the label alone, so that every run agrees."""
        if self.class_ids is not None:
            return self.class_ids.tolist()
        labels = self.labels or [""] * (0 if self.boxes is None else len(self.boxes))
        return [zlib.crc32(folded(label).encode(errors="replace")) >> 1 for label in labels]

    def class_names(self) -> list[str]:
        """The labels as a dataset's classes."""
        labels = self.labels or [""] * (0 if self.boxes is None else len(self.boxes))
        return [class_name(label, self.quads is not None) for label in labels]

    def plot(self, image: ImageLike | None = None) -> Image.Image:
        """The result drawn on its image. Pass `image` if the file has moved, or after `from_dict`."""
        image = self._image if image is None else image
        if self.error is not None or image is None:
            cause = self.error or "this result has no source, so pass the image"
            raise ValueError(f"nothing to plot: {cause}")
        picture = load_image(image)
        if picture.size != self.size:
            raise ValueError(f"the image's size is {picture.size}, but the result is of one of {self.size}")
        shown = "boxes", "quads", "masks", "labels", "scores", "text"
        return draw(picture, self.label_numbers(), **{name: getattr(self, name) for name in shown})


def class_name(label: str, of_text: bool = False) -> str:
    """The label of a line of text is the text itself, which is no class."""
    return "text" if of_text else label.strip() or "object"


def _floats(values: Any) -> Tensor:
    return torch.tensor(values, dtype=torch.float32)


def _plain(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.tolist()
    if isinstance(value, Masks):
        return value.rle()
    if isinstance(value, Generation):
        return asdict(value)
    return [_plain(item) for item in value] if isinstance(value, list | tuple) else value
