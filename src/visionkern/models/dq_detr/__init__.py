"""DQ-DETR: from an image and a caption to scored pairs of a box and a phrase."""

from ..record import Family, Option

MODEL_TYPE = "dq_detr"
DETR, ROBERTA = "facebook/detr-resnet-50", "FacebookAI/roberta-base"  # what a new one starts from

FAMILY = Family(
    __name__,
    "DQ-DETR",
    model_types=(MODEL_TYPE,),
    loader="predictor:DqDetrPredictor.from_checkpoint",
    exporter="exporting:network",
    recipes={"DQ-DETR": "recipe:DqDetrRecipe"},
    train_options=(
        Option("dropout", "float", "its probability (0.1)"),
        Option("text_encoder", "model", f"the RoBERTa of a new model ({ROBERTA})"),
        Option("detr", "model", f"the DETR of a new model ({DETR})"),
        Option(
            "decoder",
            "text",
            "of a new model: DETR's, extended (detr), or the paper's",
            choices=("detr", "paper"),
        ),
    ),
    warm_starts={"dq-detr": "recipe:warm_start"},
)
