"""The flags that choose a model and set its options, for every command that predicts."""

import argparse
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ..data.inputs import DPI
from ..models.families import Purpose, in_words, option_names, own_options, short_names
from ..models.load import DTYPES, build, read_devices
from ..models.predictor import Predictor
from ..models.record import Option, flag_of
from ..models.source import identify
from ..nn.quantized import QUANTIZE
from .report import report

_NUMBER_OPTIONS = {
    "threshold": (float, "the lowest score kept"),
    "max_new_tokens": (int, "the most tokens generated"),
    "min_new_tokens": (int, "the fewest tokens generated"),
    "num_beams": (int, "beams of the search; 1 is greedy"),
    "no_repeat_ngram_size": (int, "no run of so many tokens comes twice; 0 allows repeats"),
    "iou_threshold": (float, "NMS drops a box or mask whose IoU with one of a higher score is above this"),
    "tile": (int, "also find objects in square tiles of so many pixels, for a large image"),
    "tile_overlap": (float, "the least share of a tile that its neighbour sees too (0.1)"),
    "batch_size": (int, "images or queries that run together"),
}
_READING: dict[str, dict[str, Any]] = {  # by `Option.kind`
    "switch": {"action": "store_const", "const": True},
    "int": {"type": int, "metavar": "N"},
    "float": {"type": float, "metavar": "N"},
    "text": {},
    "model": {"metavar": "M"},
}


def model_help() -> str:
    return f"a folder, a file, a hub id, or one of {', '.join(short_names())}"


def add_request(parser: argparse._ActionsContainer) -> list[argparse.Action]:
    add = parser.add_argument
    return [
        add("--task", help="detect (the default), ground, segment, caption, ocr, or a Florence-2 tag"),
        add(
            "--prompt",
            action="append",
            help="a name or a sentence; repeat it for several. A comma is part of it",
        ),
    ]


def warn_of_commas(args: argparse.Namespace) -> None:
    """Other tools take a list of names in one string."""
    if (
        getattr(args, "task", None) in (None, "detect", "segment")
        and len(args.prompt or ()) == 1
        and "," in args.prompt[0]
    ):
        report(f"warning: {args.prompt[0]!r:.60} is one name, with its commas; repeat --prompt for several")


def add_reading(parser: argparse._ActionsContainer) -> list[argparse.Action]:
    add = parser.add_argument
    return [
        add("--every", type=int, metavar="N", help="take every Nth frame of a video (1)"),
        add("--dpi", type=float, metavar="N", help=f"at which a PDF is drawn ({DPI})"),
    ]


def add_source(parser: argparse._ActionsContainer) -> None:
    add = parser.add_argument
    add("--revision", metavar="REF", help="the branch, tag or commit of a --model on the hub")
    add("--subfolder", metavar="DIR", help="the folder inside --model that holds the model")
    add("--base", metavar="M", help="what an adapter goes onto (default: the model that it names)")


def add_overwrite(parser: argparse.ArgumentParser, what: str) -> None:
    parser.add_argument("--overwrite", action="store_true", help=f"replace {what}")


def add_options(parser: argparse.ArgumentParser, several_devices: bool = False) -> None:
    add_source(parser)
    add = parser.add_argument
    add("--image-size", type=image_size, metavar="WxH", help="what the model sees, as 768 or 768x384")
    for name, (kind, meaning) in _NUMBER_OPTIONS.items():
        add(flag_of(name), type=kind, metavar="N", help=meaning)
    add("--canvas", choices=["full", "fitted"], help="what an image is padded to")
    if several_devices:
        add("--device", help="one, or a list such as cuda:0,cuda:2 (default: every GPU, or else cpu)")
    else:
        add("--device", help="default: cuda where there is one, else cpu")
    add("--dtype", choices=DTYPES, help="default: float32 on a CPU")
    add("--quantize", choices=QUANTIZE, help="of the weights: faster and smaller, and less exact")
    add("--memory", type=float, metavar="BYTES", help="for the KV cache and image features, as 2e9")
    add_family_options(parser, "load_options", "predict_options")


def add_family_options(parser: argparse.ArgumentParser, *purposes: Purpose) -> None:
    """Families may share a flag, each with its own help."""
    flags: dict[str, tuple[Option, dict[str, list[str]]]] = {}
    for family, option in own_options(*purposes):
        flags.setdefault(option.flag, (option, {}))[1].setdefault(option.help, []).append(family.name)
    group = parser.add_argument_group("of some families")
    for flag, (option, helps) in flags.items():
        reading: dict[str, Any] = _READING[option.kind] | ({"action": "append"} if option.repeated else {})
        reading |= {"choices": option.choices, "metavar": None} if option.choices else {}
        meaning = "; ".join(f"{in_words(names)}: {text}" for text, names in helps.items())
        group.add_argument(flag, dest=option.name, help=meaning, **reading)


def refuse(names: Iterable[str], reason: str) -> None:
    """Names the first of the options that should not have been given."""
    for name in names:
        raise ValueError(f"{flag_of(name)} {reason}")


def source_options(args: argparse.Namespace) -> dict[str, Any]:
    """Those given, of the keywords of `identify`."""
    return given(args, "revision", "subfolder", "base")


def build_options(args: argparse.Namespace) -> dict[str, Any]:
    """Those given, of the keywords of `build`."""
    return given(args, "device", "dtype", "memory", *option_names("load_options"), "quantize")


def load_options(args: argparse.Namespace) -> dict[str, Any]:
    return source_options(args) | build_options(args)


def load_model(args: argparse.Namespace) -> Predictor:
    return build(identify(args.model, **source_options(args)), **build_options(args), frozen=True)


def load_replicas(args: argparse.Namespace) -> list[Predictor]:
    """The same files on each device."""
    devices, source = read_devices(args.device), identify(args.model, **source_options(args))
    options = {name: value for name, value in build_options(args).items() if name != "device"}
    return [build(source, device=device, **options, frozen=True) for device in devices]


def predict_options(args: argparse.Namespace) -> dict[str, Any]:
    """Those given, of the keywords of `predict`."""
    return given(args, "image_size", "canvas", *_NUMBER_OPTIONS, *option_names("predict_options"))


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
