"""The flags of `train`. One that is left out takes its family's default."""

import argparse
from pathlib import Path
from typing import Any

from ..models.families import families
from ..models.training.settings import FLIPS, PRECISIONS, Settings
from .options import add_family_options, add_overwrite, add_source, image_size

_DEFAULT_MODEL, HOLD_OUT = "dq-detr", 0.1

_WHOLE: dict[str, Any] = {"type": int, "metavar": "N"}
_NUMBER: dict[str, Any] = {"type": float, "metavar": "N"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "data",
        type=Path,
        metavar="DATA",
        help="a folder, a data.yaml or an annotation file",
    )
    add("--out", type=Path, required=True, metavar="DIR", help="gets the model, the log and the state")
    add_overwrite(parser, "a model or other file that is in the way in --out, but never a run")
    add("--val", type=Path, metavar="DATA", help="what to validate on (default: the data's val split)")
    add(
        "--hold-out",
        type=float,
        metavar="SHARE",
        help=f"of the data, to validate on if there is none ({HOLD_OUT})",
    )
    add("--images", type=Path, metavar="DIR", help="default: images/ beside the annotations")
    add("--val-images", type=Path, metavar="DIR", help="default: as --images")
    new = ", ".join(name for family in families() for name in family.warm_starts)
    add("--model", default=_DEFAULT_MODEL, help=f"what `run` takes, or {new} for a new one (%(default)s)")
    add_source(parser)
    sizes = ", ".join(name for family in families() for name in family.untrained)
    add("--from-scratch", action="store_true", help=f"give random weights to a --model of {sizes}")
    add("--lora", metavar="RANK", type=int, help="train adapters, which are saved alone and merged")
    length = parser.add_mutually_exclusive_group()
    length.add_argument("--epochs", **_NUMBER, default=24, help="default: %(default)s")
    length.add_argument("--steps", **_WHOLE)
    add("--batch-size", **_WHOLE, default=Settings.batch_size, help="of all processes together (%(default)s)")
    add("--micro-batch-size", **_WHOLE, help="images of one pass, to save memory")
    add("--learning-rate", **_NUMBER, help="default: the family's")
    add("--freeze", dest="frozen", action="append", metavar="PART", help="such as backbone; may be repeated")
    add("--image-size", type=image_size, metavar="WxH", help="default: the model's")
    add("--flips", choices=FLIPS, help="mirror images at random (YOLO-World: horizontal; the others: none)")
    add(
        "--precision",
        choices=PRECISIONS,
        help="weights stay in float32 (default: bfloat16 on a GPU that has it, and float32 on a CPU)",
    )
    add("--seed", **_WHOLE, default=Settings.seed)
    add("--device", choices=["cpu", "cuda"], help="default: cuda where there is one, else cpu")
    add("--validate-every", type=float, default=1, metavar="EPOCHS", help="default: %(default)s")
    add("--patience", **_WHOLE, help="stop after so many validations without a better model")
    add("--log-with", action="append", default=[], metavar="TRACKER", help="such as tensorboard or wandb")
    add("--log-every", type=int, default=50, metavar="STEPS", help="default: %(default)s")
    add("--save-every", type=float, default=5, metavar="MINUTES", help="default: %(default)s")
    add_family_options(parser, "train_options")
