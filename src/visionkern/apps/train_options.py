"""The flags of `train`. One that is left out takes its family's default."""

import argparse
from pathlib import Path
from typing import Any

from ..train.settings import FLIPS, PRECISIONS, STAGES, Settings
from .options import add_overwrite, add_source, image_size

NEW_MODEL = "dq-detr"

_WHOLE: dict[str, Any] = {"type": int, "metavar": "N"}
_NUMBER: dict[str, Any] = {"type": float, "metavar": "N"}
# By the name of the setting: its flag, how it is read, and its help.
_OF_SOME_FAMILIES: dict[str, tuple[str, dict[str, Any], str]] = {
    "text_encoder": (
        "--text-encoder",
        {"metavar": "M"},
        "DQ-DETR: the RoBERTa of a new model; YOLO-World: the CLIP or sentence encoder that embeds names; "
        "Falcon: the sentence encoder that finds hard negatives, or none",
    ),
    "dropout": ("--dropout", _NUMBER, "DQ-DETR and Florence-2 (0.1)"),
    "queries": ("--queries", _WHOLE, "the most for an image: YOLO-World (80), Florence-2 (1), Falcon (8)"),
    "blur": (
        "--blur",
        _NUMBER,
        "Florence-2 and Falcon: spread a location's target over this share of its bins",
    ),
    "mosaic": ("--mosaic", _NUMBER, "YOLO-World: the share of examples that join four images (1)"),
    "scale": ("--scale", _NUMBER, "YOLO-World: how far an image is shrunk or enlarged (0.5)"),
    "model_box_weight": (
        "--model-box-weight",
        _NUMBER,
        "YOLO-World: of the box losses of model labels (0, or 1 if there are no others)",
    ),
    "tasks": ("--task", {"action": "append"}, "Florence-2: a task, a tag or all; repeat it for several"),
    "stage": ("--stage", {"choices": STAGES}, "Falcon (2)"),
    "teachers": ("--teacher", {"action": "append", "metavar": "M"}, "Falcon: a vision encoder to distil"),
    "gram": ("--gram", _NUMBER, "Falcon: the weight of the loss that holds features near the first ones (0)"),
    "muon": (
        "--muon",
        {"action": "append", "choices": ("backbone", "heads", "none")},
        "Falcon: a part that Muon trains, in place of AdamW (heads; from scratch the backbone too)",
    ),
    "upsample_ratio": ("--upsample-ratio", {"type": int, "choices": (2, 4, 8, 16)}, "Falcon: of masks (4)"),
    "upsampled": ("--upsampled", _NUMBER, "Falcon: the share of images that train the upsampler (1)"),
}
FAMILY_FLAGS = {name: flag for name, (flag, _, _) in _OF_SOME_FAMILIES.items()}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "data",
        type=Path,
        metavar="DATA",
        help="a folder with train.json and val.json, a COCO or MDETR file, or Flickr30k Entities",
    )
    add("--out", type=Path, required=True, metavar="DIR", help="gets the model, the log and the state")
    add_overwrite(parser, "a model or other file that is in the way in --out, but never a run")
    add("--val", type=Path, metavar="DATA", help="what to validate on (default: the folder's val split)")
    add("--images", type=Path, metavar="DIR", help="default: images/ beside the annotations")
    add("--val-images", type=Path, metavar="DIR", help="default: as --images")
    add("--model", default=NEW_MODEL, help="what `run` takes, or dq-detr for a new one (the default)")
    add_source(parser)
    add("--from-scratch", action="store_true", help="give the named model random weights")
    add("--lora", metavar="RANK", type=int, help="train adapters, which are merged into the saved model")
    add("--detr", default="facebook/detr-resnet-50", metavar="M", help="starts a new DQ-DETR (%(default)s)")
    length = parser.add_mutually_exclusive_group()
    length.add_argument("--epochs", **_NUMBER, default=24, help="default: %(default)s")
    length.add_argument("--steps", **_WHOLE)
    add("--batch-size", **_WHOLE, default=Settings.batch_size, help="of all processes together (%(default)s)")
    add("--micro-batch-size", **_WHOLE, help="images of one pass, to save memory")
    add("--learning-rate", **_NUMBER, help="default: the family's")
    add("--freeze", dest="frozen", action="append", metavar="PART", help="such as backbone; may be repeated")
    add("--image-size", type=image_size, metavar="WxH", help="default: the model's")
    add("--flips", choices=FLIPS, help="mirror images at random (YOLO-World: horizontal; the others: none)")
    add("--precision", choices=PRECISIONS, default=Settings.precision, help="weights stay in float32")
    add("--seed", **_WHOLE, default=Settings.seed)
    add("--device", choices=["cpu", "cuda"], help="default: cuda where there is one, else cpu")
    add("--validate-every", type=float, default=1, metavar="EPOCHS", help="default: %(default)s")
    add("--log-every", type=int, default=50, metavar="STEPS", help="default: %(default)s")
    add("--save-every", type=float, default=5, metavar="MINUTES", help="default: %(default)s")
    some = parser.add_argument_group("of some families")
    for name, (flag, reading, meaning) in _OF_SOME_FAMILIES.items():
        some.add_argument(flag, dest=name, help=meaning, **reading)
