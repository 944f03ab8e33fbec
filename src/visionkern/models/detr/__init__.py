"""DETR: a ResNet and a transformer that gives a fixed set of scored boxes."""

from ..record import Family, Release

FAMILY = Family(
    __name__,
    "DETR",
    model_types=("detr",),
    releases={"detr-resnet-50": Release("facebook/detr-resnet-50")},
    loader="predictor:DetrPredictor.from_checkpoint",
    quantizable={"int8": ("backbone.*", "input_projection", "encoder.*", "decoder.*")},
)
