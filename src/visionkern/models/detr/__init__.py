"""DETR: a ResNet and a transformer that gives a fixed set of scored boxes."""

from ..record import Family, Option, Release

FAMILY = Family(
    __name__,
    "DETR",
    model_types=("detr",),
    releases={"detr-resnet-50": Release("facebook/detr-resnet-50")},
    loader="predictor:DetrPredictor.from_checkpoint",
    exporter="exporting:network",
    quantizable={"int8": ("backbone.*", "input_projection", "encoder.*", "decoder.*")},
    recipes={"DETR": "recipe:DetrRecipe"},
    train_options=(Option("dropout", "float", "its probability (0.1)"),),
)
