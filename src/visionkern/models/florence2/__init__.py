"""Florence-2: a DaViT tower and BART, which answers every task in tokens."""

from ..record import Family, Option, Release

FAMILY = Family(
    __name__,
    "Florence-2",
    model_types=("florence2",),
    releases={
        f"florence-2-{size}": Release(f"microsoft/Florence-2-{size}")
        for size in ("base", "base-ft", "large", "large-ft")
    },
    loader="predictor:Florence2Predictor.from_checkpoint",
    stack="transformers",
    quantizable={
        "int8": ("vision_tower.blocks.*", "multi_modal_projector.*", "language_model.*"),
        "float16": ("language_model.*",),
    },
    recipes={"Florence-2": "recipe:Florence2Recipe"},
    train_options=(
        Option(
            "tasks", "text", "a task, a tag or all; repeat it for several", repeated=True, spelling="--task"
        ),
        Option("queries", "int", "the most for an image (1)"),
        Option("dropout", "float", "its probability (0.1)"),
        Option("blur", "float", "spread a location's target over this share of its bins"),
    ),
    untrained=dict.fromkeys(("florence-2-tiny", "florence-2-base"), "untrained:untrained"),
)
