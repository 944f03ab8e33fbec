"""What every model returns."""

import json
import os
import zlib
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, fields, replace
from math import ceil, floor
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from ..extras import needs_extra
from . import output
from .dataset import folded
from .images import ImageLike, load_image
from .plot import draw
from .rle import Masks

if TYPE_CHECKING:
    import supervision

SCHEMA_VERSION = 1
OF_INSTANCES = (
    *("boxes", "scores", "class_ids", "labels", "masks", "polygons"),
    *("quads", "spans", "texts", "embeddings", "track_ids"),
)

_SPARSE = "track_ids", "page", "frame", "time"  # in JSON only where they have a value
_NOTEBOOK_SIDE = 1280


@dataclass
class Generation:
    """One query of a model that generates tokens."""

    prompt: str | None  # the caller's text, if the task took any
    token_ids: list[int]
    presence: float | None = None
    truncated: bool = False


@dataclass(eq=False, repr=False)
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
    track_ids: Tensor | None = None  # -1 until an object has been seen twice
    page: int | None = None  # from 1
    frame: int | None = None  # from 0
    time: float | None = None  # of the frame, in seconds

    def __post_init__(self) -> None:
        self._image: ImageLike | None = self.source if self.page is self.frame is None else None

    def of(self, image: ImageLike) -> "Result":
        """Remembers the image, as the caller gave it, for `plot`."""
        self._image = image
        return self

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Result) and self.to_dict() == other.to_dict()

    def __len__(self) -> int:
        """The number of instances."""
        return next((len(x) for name in OF_INSTANCES if (x := getattr(self, name)) is not None), 0)

    def __bool__(self) -> bool:
        return True

    def __getitem__(self, chosen: Any) -> "Result":
        """Some instances, by an index, a slice, a list of indices or a mask."""
        listed = chosen.cpu() if isinstance(chosen, Tensor) else chosen
        places = (
            np.arange(len(self))[listed if isinstance(listed, slice) else _index(listed)].reshape(-1).tolist()
        )
        kept: dict[str, Any] = {}
        for name in OF_INSTANCES:
            if (values := getattr(self, name)) is not None:
                kept[name] = [values[i] for i in places] if isinstance(values, list) else values[places]
        chosen = replace(self, **kept)
        chosen._image = self._image
        return chosen

    def __iter__(self) -> Iterator["Result"]:
        return (self[i] for i in range(len(self)))

    def __repr__(self) -> str:
        parts = [
            self.source or "",
            *(f"{x} {n}" for x in ("page", "frame") if (n := getattr(self, x)) is not None),
        ]
        parts += (
            "{} x {}".format(*self.size) if self.size else "",
            f"error {self.error!r:.120}" if self.error else "",
        )
        counts = Counter(self.class_names()).most_common()
        parts += [f"{count} {name:.30}" for name, count in counts[:5]] + ["..."] * (len(counts) > 5)
        parts += ["nothing found"] * (self.boxes is not None and not counts) + ["with masks"] * bool(
            self.masks
        )
        if self.text is not None:
            parts.append(repr(self.text[:60]) + "..." * (len(self.text) > 60))
        return f"<Result {', '.join(filter(None, [*parts, 'cut off' * bool(self.truncated)]))}>"

    def _repr_jpeg_(self) -> bytes | None:
        """What a notebook shows. Without its image, that is the text."""
        try:
            (picture := self.plot()).thumbnail((_NOTEBOOK_SIDE, _NOTEBOOK_SIDE))
        except (OSError, ValueError):
            return None
        return output.encoded(picture, ".jpg", quality=90)

    def to_dict(self) -> dict[str, Any]:
        """The fields as JSON values, with `schema_version`."""
        values = {f.name: _plain(getattr(self, f.name)) for f in fields(self)}
        values = {name: x for name, x in values.items() if x is not None or name not in _SPARSE}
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
            **dict.fromkeys(("class_ids", "track_ids"), lambda ids: torch.tensor(ids, dtype=torch.int64)),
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
            tracker_id=None if self.track_ids is None else self.track_ids.numpy(),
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

    def plot(
        self, image: ImageLike | None = None, *, labels: bool = True, scores: bool = True, masks: bool = True
    ) -> Image.Image:
        """The result drawn on its image. Pass `image` if the file has moved, or after `from_dict`."""
        shown = {"labels": labels, "track_ids": labels, "scores": scores, "masks": masks}
        drawn = {
            name: getattr(self, name) for name in ("boxes", "quads", "text", *shown) if shown.get(name, True)
        }
        return draw(self._picture(image), self.label_numbers(), **drawn)

    def crops(self, image: ImageLike | None = None) -> list[Image.Image]:
        """Each box's part of the image, of at least one pixel."""
        picture, crops = self._picture(image), []
        for box in [] if self.boxes is None else self.boxes.tolist():
            left, top = (min(max(0, floor(x)), side - 1) for x, side in zip(box, picture.size, strict=False))
            right, bottom = (min(ceil(x), side) for x, side in zip(box[2:], picture.size, strict=True))
            crops.append(picture.crop((left, top, max(right, left + 1), max(bottom, top + 1))))
        return crops

    def save(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> Path:
        """By the suffix: the `plot` as a picture, `to_dict` as .json, or the text as .txt or .md."""
        suffix = (path := Path(path).expanduser()).suffix.lower()
        if suffix in output.PICTURES:
            content = output.encoded(self.plot(), suffix, **output.PICTURES[suffix])
        elif suffix == ".json":
            content = json.dumps(self.to_dict()).encode()
        elif suffix in (".md", ".txt") and self.text is not None:
            content = f"{self.text}\n".encode()
        else:
            known = ", ".join([*output.PICTURES, ".json", *[".md", ".txt"] * (self.text is not None)])
            raise ValueError(f"this result is saved as {known}, not as {path.name!r}")
        output.make_folder(path.parent)
        return output.write_file(content, iter([path]), overwrite)

    def _picture(self, image: ImageLike | None) -> Image.Image:
        image = self._image if image is None else image
        if self.error is not None or image is None:
            cause = self.error or "this result has no source, so pass the image"
            raise ValueError(f"nothing to plot: {cause}")
        picture = load_image(image)
        if picture.size != self.size:
            raise ValueError(f"the image's size is {picture.size}, but the result is of one of {self.size}")
        return picture


def class_name(label: str, of_text: bool = False) -> str:
    """The label of a line of text is the text itself, which is no class."""
    return "text" if of_text else label.strip() or "object"


def _index(chosen: Any) -> Any:
    index = np.asarray(chosen)
    if index.ndim > 1 or (index.size and index.dtype.kind not in "biu") or index.ndim < (index.dtype == bool):
        raise TypeError(
            f"a result takes an index, a slice, indices or a mask, not {chosen!r:.60}; fields are attributes"
        )
    return index if index.size else index.astype(int)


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
