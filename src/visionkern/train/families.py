"""Which recipe trains a model, and the models that can start from random weights."""

from ..data.dataset import Dataset
from ..models.dq_detr.predictor import DqDetrPredictor
from ..models.predictor import Predictor
from ..models.yolo_world import untrained as yolo_world
from ..models.yolo_world.predictor import YoloWorldPredictor
from .dq_detr import DqDetrRecipe
from .recipe import Recipe
from .yolo_world import YoloWorldRecipe

_RECIPES: dict[type[Predictor], type[Recipe]] = {
    DqDetrPredictor: DqDetrRecipe,
    YoloWorldPredictor: YoloWorldRecipe,
}


def recipe_for(model: Predictor, name: str) -> type[Recipe]:
    if type(model) not in _RECIPES:
        raise ValueError(
            f"{name} is a {model.family}; train takes DQ-DETR, Falcon, Florence-2 and YOLO-World"
        )
    return _RECIPES[type(model)]


def untrained(name: str, dataset: Dataset, text_encoder: str | None) -> Predictor:
    if name in yolo_world.NAMES:
        return yolo_world.untrained(name, text_encoder)
    raise ValueError(f"--from-scratch needs a --model of {', '.join(yolo_world.NAMES)}, not {name}")
