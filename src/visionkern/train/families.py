"""Which recipe trains a model, and the models that can start from random weights."""

import pkgutil
from collections.abc import Iterator
from importlib import import_module

from ..data.dataset import Dataset
from ..models.predictor import Predictor
from .recipe import Recipe

# By name, so that only the family in use is imported.
_RECIPES = {
    "DQ-DETR": "dq_detr:DqDetrRecipe",
    "Falcon Perception": "falcon_perception:FalconPerceptionRecipe",
    "Falcon Perception 300M": "falcon_perception:FalconPerceptionRecipe",
    "Falcon OCR": "falcon_ocr:FalconOcrRecipe",
    "Florence-2": "florence2:Florence2Recipe",
    "YOLO-World": "yolo_world:YoloWorldRecipe",
}
_UNTRAINED = {"florence-2": "florence2", "falcon": "falcon", "yolo-world": "yolo_world"}


def recipe_for(model: Predictor, name: str) -> type[Recipe]:
    if model.family not in _RECIPES:
        raise ValueError(
            f"{name} is a {model.family}, and train takes DQ-DETR, Falcon, Florence-2 and YOLO-World"
        )
    return pkgutil.resolve_name(f"{__package__}.{_RECIPES[model.family]}")


def untrained(name: str, dataset: Dataset, text_encoder: str | None) -> Predictor:
    folders = [
        folder for start, folder in _UNTRAINED.items() if name.startswith(start)
    ] or _UNTRAINED.values()
    names: list[str] = []
    for folder in folders:
        family = import_module(f"..models.{folder}.untrained", __package__)
        if name in family.NAMES:
            return family.untrained(name, text_encoder if folder == "yolo_world" else _texts(dataset))
        names += family.NAMES
    raise ValueError(f"--from-scratch needs a --model of {', '.join(names)}; not {name}")


def _texts(dataset: Dataset) -> Iterator[str]:
    yield from (category.phrase for category in dataset.categories)
    for sample in dataset.samples:
        yield from filter(None, (sample.caption, *(instance.text for instance in sample.instances)))
