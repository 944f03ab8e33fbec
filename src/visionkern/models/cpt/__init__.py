"""Colorful Prompt Tuning: tint regions, then ask a vision-language model for an object's colour."""

from ..record import Family

MODEL_TYPE = "cpt"

FAMILY = Family(
    __name__, "CPT", model_types=(MODEL_TYPE,), loader="predictor:CPT.from_checkpoint", adaptable=False
)
