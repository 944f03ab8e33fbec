"""The flags that choose a model and set its options, for every command that predicts."""

import argparse
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ..models.falcon.config import KINDS
from ..models.families import SHORT_NAMES
from ..models.load import DTYPES, QUANTIZE, load
from ..models.predictor import Predictor

MODEL_HELP = f"a folder, a file, a hub id, or one of {', '.join(SHORT_NAMES)}"

_NUMBER_OPTIONS = {
    "threshold": (float, "the lowest score kept"),
    "max_new_tokens": (int, "the most tokens generated"),
    "min_new_tokens": (int, "the fewest tokens generated"),
    "num_beams": (int, "beams of the search; 1 is greedy"),
    "no_repeat_ngram_size": (int, "no run of so many tokens comes twice; 0 allows repeats"),
    "iou_threshold": (float, "drop a box (YOLO-World) or mask (Falcon) that overlaps a surer one by more"),
    "batch_size": (int, "images or queries decoded together"),
}
_FALCON_OPTIONS: dict[str, dict[str, Any]] = {
    "mask_threshold": {
        "type": float,
        "metavar": "N",
        "help": "the probability above which a pixel is inside",
    },
    "duplicate_distance": {"type": float, "metavar": "N", "help": "keep centres this share of a side apart"},
    "min_image_size": {"type": int, "metavar": "N", "help": "enlarge an image whose short side is less"},
    "max_pixels": {"type": int, "metavar": "N", "help": "the most pixels that the model sees"},
    "upsample_ratio": {"type": int, "metavar": "N", "help": "pixels of a mask to a patch: 1, 2, 4, 8 or 16"},
    "pool_image": {"action": "store_const", "const": True, "help": "shrink the image before upsampling"},
    "kind": {"choices": KINDS, "metavar": "KIND", "help": f"what OCR reads the image as: {', '.join(KINDS)}"},
    "layout": {"action": "store_const", "const": True, "help": "read a page region by region, as Markdown"},
}
_YOLO_SWITCHES = {
    "background": "add a blank class, and drop what it wins",
    "multi_label": "keep every class of a box that passes the threshold",
    "class_agnostic": "let boxes of different classes suppress each other",
    "embeddings": "give each object's embedding",
}


def add_request(parser: argparse._ActionsContainer) -> list[argparse.Action]:
    add = parser.add_argument
    return [
        add("--task", help="detect (the default), ground, segment, caption, ocr, or a Florence-2 tag"),
        add("--prompt", action="append", help="a name or a sentence; repeat it for several"),
    ]


def add_source(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--revision", metavar="REF", help="the branch, tag or commit of a --model on the hub")
    add("--subfolder", metavar="DIR", help="the folder inside --model that holds the model")
    add("--base", metavar="M", help="what an adapter goes onto (default: the model that it names)")


def add_overwrite(parser: argparse.ArgumentParser, what: str) -> None:
    parser.add_argument("--overwrite", action="store_true", help=f"replace {what}")


def add_options(parser: argparse.ArgumentParser) -> None:
    add_source(parser)
    add = parser.add_argument
    add("--image-size", type=image_size, metavar="WxH", help="what the model sees, as 768 or 768x384")
    for name, (kind, meaning) in _NUMBER_OPTIONS.items():
        add(flag_of(name), type=kind, metavar="N", help=meaning)
    add("--canvas", choices=["full", "fitted"], help="what an image is padded to")
    add("--device", help="default: cuda where there is one, else cpu")
    add("--dtype", choices=DTYPES, help="default: float32 on a CPU")
    add("--quantize", choices=QUANTIZE, help="faster and smaller, and a little less exact")
    add("--memory", type=float, metavar="BYTES", help="for keys, values and features, as 2e9")
    add = parser.add_argument_group("Falcon").add_argument
    for name, settings in _FALCON_OPTIONS.items():
        add(flag_of(name), **settings)
    add("--layout-model", dest="layout", metavar="M", help="--layout, with this PP-DocLayoutV3")
    add = parser.add_argument_group("YOLO-World").add_argument
    add("--text-encoder", metavar="M", help="the folder or hub id of the CLIP that embeds names")
    add("--max-detections", type=int, metavar="N", help="the most boxes of an image")
    for name, meaning in _YOLO_SWITCHES.items():
        add(flag_of(name), action="store_const", const=True, help=meaning)


def flag_of(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def refuse(names: Iterable[str], reason: str) -> None:
    """Names the first of the options that should not have been given."""
    for name in names:
        raise ValueError(f"{flag_of(name)} {reason}")


def source_options(args: argparse.Namespace) -> dict[str, Any]:
    """Those given, of the keywords of `identify`."""
    return given(args, "revision", "subfolder", "base")


def build_options(args: argparse.Namespace) -> dict[str, Any]:
    """Those given, of the keywords of `build`."""
    return given(args, "device", "dtype", "memory", "text_encoder", "quantize")


def load_options(args: argparse.Namespace) -> dict[str, Any]:
    return source_options(args) | build_options(args)


def load_model(args: argparse.Namespace) -> Predictor:
    model = load(args.model, **load_options(args))
    model._frozen = True
    return model


def predict_options(args: argparse.Namespace) -> dict[str, Any]:
    """Those given, of the keywords of `predict`."""
    names = "image_size", "canvas", "max_detections", *_NUMBER_OPTIONS, *_FALCON_OPTIONS, *_YOLO_SWITCHES
    return given(args, *names)


def public_name(model: str) -> str:
    """Of a folder or a file, its name alone, since what holds it may be shared."""
    return Path(model).resolve().name if Path(model).exists() else model


def image_size(text: str) -> tuple[int, int]:
    sides = text.lower().split("x")
    if len(sides) > 2 or not all(side.isdecimal() for side in sides):
        raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 768 or 768x384")
    return int(sides[0]), int(sides[-1])


def given(args: argparse.Namespace, *names: str) -> dict[str, Any]:
    return {name: value for name in names if (value := getattr(args, name)) is not None}
