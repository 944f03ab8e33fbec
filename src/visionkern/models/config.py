"""Reads the settings that families share from a checkpoint's JSON files."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any, TypeVar

from PIL import Image
from torch import Tensor

from ..data.checkpoint import VERSION_KEY, Checkpoint
from ..data.images import to_tensor

T = TypeVar("T")


def from_keys(kind: type[T], values: Mapping[str, Any]) -> T:
    """A dataclass from the keys that name its fields. Absent and null ones keep their defaults."""
    given = {}
    for each in fields(kind):  # type: ignore[arg-type]
        if (value := values.get(each.name)) is not None:
            allowed = {int: (int,), float: (int, float), bool: (bool,), str: (str,)}.get(each.type)  # type: ignore[arg-type]
            if allowed and (type(value) not in allowed or (each.type is int and value < 0)):
                raise ValueError(f"{each.name} is {value!r}, but must be a plain {allowed[-1].__name__}")
            given[each.name] = value
    return kind(**given)


def warn_unapplied(checkpoint: Checkpoint, stored: Mapping[str, Any], idle: Mapping[str, Any]) -> None:
    """`idle` holds settings that transformers has and we lack, at the values where they change nothing."""
    for name, value in idle.items():
        if stored.get(name) not in (None, value):
            warnings.warn(f"{checkpoint.source}: its setting {name} is not applied", stacklevel=5)


@dataclass(frozen=True)
class Preprocessing:
    """The part of `preprocessor_config.json` that matters."""

    size: Any
    resample: int
    image_mean: list[float] = field(default_factory=lambda: [0.485, 0.456, 0.406])
    image_std: list[float] = field(default_factory=lambda: [0.229, 0.224, 0.225])
    rescale_factor: float = 1 / 255

    def __post_init__(self) -> None:
        # Bad settings fail while loading, not at the first image.
        if len(self.image_mean) != 3 or len(self.image_std) != 3 or 0 in self.image_std:
            raise ValueError("image_mean and image_std must each hold three numbers, and no std can be 0")
        self.apply(Image.new("RGB", (1, 1)), (1, 1))

    def resize(self, image: Image.Image, size: tuple[int, int]) -> Image.Image:
        return image.resize(size, Image.Resampling(self.resample))

    def apply(self, image: Image.Image, size: tuple[int, int]) -> Tensor:
        white = 255 * self.rescale_factor
        mean, std = ([value / white for value in values] for values in (self.image_mean, self.image_std))
        return to_tensor(image, size, Image.Resampling(self.resample), mean, std)


def read_preprocessing(checkpoint: Checkpoint, size: int, resample: Image.Resampling) -> Preprocessing:
    """`size` and `resample` are the family's, for a checkpoint that does not say."""
    nested = checkpoint.json("processor_config.json").get("image_processor") or {}
    plain = checkpoint.json("preprocessor_config.json")
    # transformers prefers the nested one. We write the other, and may have saved over an older checkpoint.
    stored = (plain or nested) if VERSION_KEY in checkpoint.config else (nested or plain)
    stored = {"size": size, "resample": int(resample)} | stored
    warn_unapplied(checkpoint, stored, {"do_resize": True, "do_center_crop": False, "pad_size": None})
    if stored.get("do_normalize") is False:
        stored |= {"image_mean": [0.0] * 3, "image_std": [1.0] * 3}
    if stored.get("do_rescale") is False:
        stored["rescale_factor"] = 1.0
    if stored.get("max_size") and isinstance(stored["size"], int):
        stored["size"] = {"shortest_edge": stored["size"], "longest_edge": stored["max_size"]}
    return from_keys(Preprocessing, stored)
