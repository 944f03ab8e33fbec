"""Which recipe trains a model, and the models that can start from random weights."""

from collections.abc import Iterator

from ..data.dataset import Dataset
from ..models.dq_detr.predictor import DqDetrPredictor
from ..models.falcon import untrained as falcon
from ..models.falcon.ocr import OcrPredictor
from ..models.falcon.perception import DetectionPredictor
from ..models.florence2 import untrained as florence2
from ..models.florence2.predictor import Florence2Predictor
from ..models.predictor import Predictor
from ..models.yolo_world import untrained as yolo_world
from ..models.yolo_world.predictor import YoloWorldPredictor
from .dq_detr import DqDetrRecipe
from .falcon_ocr import FalconOcrRecipe
from .falcon_perception import FalconPerceptionRecipe
from .florence2 import Florence2Recipe
from .recipe import Recipe
from .yolo_world import YoloWorldRecipe

_RECIPES: dict[type[Predictor], type[Recipe]] = {
    DqDetrPredictor: DqDetrRecipe,
    DetectionPredictor: FalconPerceptionRecipe,
    OcrPredictor: FalconOcrRecipe,
    Florence2Predictor: Florence2Recipe,
    YoloWorldPredictor: YoloWorldRecipe,
}


def recipe_for(model: Predictor, name: str) -> type[Recipe]:
    for kind, recipe in _RECIPES.items():
        if isinstance(model, kind):
            return recipe
    raise ValueError(
        f"{name} is a {model.family}, and train takes DQ-DETR, Falcon, Florence-2 and YOLO-World"
    )


def untrained(name: str, dataset: Dataset, text_encoder: str | None) -> Predictor:
    if name in yolo_world.NAMES:
        return yolo_world.untrained(name, text_encoder)
    for family in florence2, falcon:
        if name in family.NAMES:
            return family.untrained(name, _texts(dataset))
    names = ", ".join((*florence2.NAMES, *falcon.NAMES, *yolo_world.NAMES))
    raise ValueError(f"--from-scratch needs a --model of {names}; not {name}")


def _texts(dataset: Dataset) -> Iterator[str]:
    yield from (category.phrase for category in dataset.categories)
    for sample in dataset.samples:
        yield from filter(None, (sample.caption, *(instance.text for instance in sample.instances)))
