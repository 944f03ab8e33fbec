"""Reads the settings that families share from a checkpoint's JSON files."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any, TypeVar

from PIL import Image
from torch import Tensor

from ..data.checkpoint import VERSION_KEY, Checkpoint
from ..data.images import to_tensor
from .frames import Look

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


def refuse_unapplied(
    checkpoint: Checkpoint, file: str, stored: Mapping[str, Any], idle: Mapping[str, Any]
) -> None:
    """`idle` holds settings that transformers has and we lack, at the values where they change nothing."""
    for name, value in idle.items():
        if stored.get(name) not in (None, value):
            raise checkpoint.error(
                f"its {file} sets {name} to {stored[name]!r:.60}, which changes the answer and is not "
                f"supported; to run without it, load a copy in which it is {json.dumps(value)}"
            )


@dataclass(frozen=True)
class Preprocessing:
    """The part of `preprocessor_config.json` that matters."""

    size: Any
    resample: int
    image_mean: list[float] = field(default_factory=lambda: [0.485, 0.456, 0.406])
    image_std: list[float] = field(default_factory=lambda: [0.229, 0.224, 0.225])
    rescale_factor: float = 1 / 255
    do_resize: bool = True
    pad_size: Any = None  # the width and height of a canvas, with the image at its top left

    def __post_init__(self) -> None:
        # Bad settings fail while loading, not at the first image.
        if len(self.image_mean) != 3 or len(self.image_std) != 3 or 0 in self.image_std:
            raise ValueError("image_mean and image_std must each hold three numbers, and no std can be 0")
        self.apply(Image.new("RGB", (1, 1)), (1, 1))

    @property
    def look(self) -> Look:
        white = 255 * self.rescale_factor
        mean, std = (tuple(value / white for value in values) for values in (self.image_mean, self.image_std))
        return Look(Image.Resampling(self.resample), mean, std)

    def apply(self, image: Image.Image, size: tuple[int, int]) -> Tensor:
        """On the host, as training does it."""
        look = self.look
        return to_tensor(image, size, Image.Resampling(self.resample), list(look.mean), list(look.std))


def read_preprocessing(
    checkpoint: Checkpoint, size: Any, resample: Image.Resampling, lacking: Mapping[str, Any] | None = None
) -> Preprocessing:
    """`size` and `resample` are the family's defaults, and `lacking` more settings that it cannot apply."""
    nested = checkpoint.json("processor_config.json").get("image_processor") or {}
    plain = checkpoint.json("preprocessor_config.json")
    # transformers prefers the nested one. We write the other, and may have saved over an older checkpoint.
    stored = (plain or nested) if VERSION_KEY in checkpoint.config else (nested or plain)
    file = "preprocessor_config.json" if stored is plain else "processor_config.json"
    stored = {"size": size, "resample": int(resample)} | stored
    if stored.get("do_pad") is False:
        stored["pad_size"] = None
    # CLIP's processor crops unless it is told not to. A crop to the size that the image has changes nothing.
    crop = stored.get("crop_size")
    stored.setdefault("do_center_crop", crop is not None)
    if stored["size"] == (crop if isinstance(crop, dict) else {"height": crop, "width": crop}):
        stored["do_center_crop"] = stored["do_center_crop"] and stored.get("do_resize") is False
    refuse_unapplied(checkpoint, file, stored, {"do_center_crop": False, **(lacking or {})})
    if stored.get("do_normalize") is False:
        stored |= {"image_mean": [0.0] * 3, "image_std": [1.0] * 3}
    if stored.get("do_rescale") is False:
        stored["rescale_factor"] = 1.0
    if stored.get("max_size") and isinstance(stored["size"], int):
        stored["size"] = {"shortest_edge": stored["size"], "longest_edge": stored["max_size"]}
    return from_keys(Preprocessing, stored)
