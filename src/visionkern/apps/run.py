"""Run a model on images, and print one line of JSON for each."""

import argparse
import json
import os
import time
from pathlib import Path
from typing import Any

from ..data.result import Result
from ..models.falcon.layout import KINDS
from ..models.load import DEFAULT_MODEL, DTYPES, SHORT_NAMES, load
from .report import report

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


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("images", nargs="+", metavar="IMAGE")
    parser.add_argument(
        "--model",
        default=DEFAULT_MODEL,
        help=f"a folder, a file, a hub id, or one of {', '.join(SHORT_NAMES)} (default: %(default)s)",
    )
    parser.add_argument(
        "--task", help="detect (the default), ground, segment, caption, ocr, or a Florence-2 tag"
    )
    parser.add_argument("--prompt", action="append", help="a name or a sentence; repeat it for several")
    parser.add_argument(
        "--out", type=Path, metavar="DIR", help="write an annotated picture of each image here"
    )
    parser.add_argument("--region", type=float, nargs=4, metavar=("X1", "Y1", "X2", "Y2"), help="a pixel box")
    parser.add_argument(
        "--image-size", type=_size, metavar="WxH", help="what the model sees, as 768 or 768x384"
    )
    for name, (kind, meaning) in _NUMBER_OPTIONS.items():
        parser.add_argument(f"--{name.replace('_', '-')}", type=kind, metavar="N", help=meaning)
    parser.add_argument("--canvas", choices=["full", "fitted"], help="what an image is padded to")
    parser.add_argument("--device", help="default: cuda where there is one, else cpu")
    parser.add_argument("--dtype", choices=DTYPES, help="default: float32 on a CPU")
    parser.add_argument("--memory", type=float, metavar="BYTES", help="for keys, values and features, as 2e9")
    falcon = parser.add_argument_group("Falcon")
    for name, settings in _FALCON_OPTIONS.items():
        falcon.add_argument(f"--{name.replace('_', '-')}", **settings)
    falcon.add_argument(
        "--layout-model", dest="layout", metavar="M", help="--layout, with this PP-DocLayoutV3"
    )
    yolo = parser.add_argument_group("YOLO-World")
    yolo.add_argument(
        "--text-encoder", metavar="M", help="the folder or hub id of the CLIP that embeds names"
    )
    yolo.add_argument("--max-detections", type=int, metavar="N", help="the most boxes of an image")
    for name, meaning in _YOLO_SWITCHES.items():
        yolo.add_argument(f"--{name.replace('_', '-')}", action="store_const", const=True, help=meaning)


def main(args: argparse.Namespace) -> int:
    names = (
        "region",
        "image_size",
        "canvas",
        "max_detections",
        *_NUMBER_OPTIONS,
        *_FALCON_OPTIONS,
        *_YOLO_SWITCHES,
    )
    options = {name: value for name in names if (value := getattr(args, name)) is not None}
    model = load(
        args.model, device=args.device, dtype=args.dtype, memory=args.memory, text_encoder=args.text_encoder
    )
    results = model.predict_many(args.images, args.prompt, task=args.task, on_error="record", **options)
    pictures = _Pictures(args.out, args.images) if args.out else None
    failed, start = False, time.perf_counter()
    for done, result in enumerate(results, 1):
        print(json.dumps(result.to_dict()), flush=True)
        error, outcome = result.error, _summary(result)
        if pictures and not error:
            try:
                outcome += f" -> {pictures.write(result)}"
            except (OSError, ValueError) as failure:
                error = f"its picture was not written: {failure}"
        if error:
            failed = True
            report(f"error: {result.source}: {error.removeprefix(f'{result.source}: ')}")
        else:
            report(
                f"[{done}/{len(args.images)}, {time.perf_counter() - start:.1f} s] {result.source}: {outcome}"
            )
    return int(failed)


class _Pictures:
    """Names each picture after its image, and never overwrites an input or a picture of this run."""

    def __init__(self, folder: Path, inputs: list[str]) -> None:
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise OSError(f"--out {folder} cannot be made a folder: {error.strerror}") from None
        self.folder, self.taken = folder, {self._key(path) for path in inputs}

    def write(self, result: Result) -> Path:
        stem, number = Path(result.source or "image").stem, 1
        path = self.folder / f"{stem}.png"
        while self._key(path) in self.taken:
            number += 1
            path = self.folder / f"{stem}-{number}.png"
        self.taken.add(self._key(path))
        result.plot().save(path, compress_level=1)
        return path

    @staticmethod
    def _key(path: str | Path) -> str:
        return os.path.realpath(path).casefold()  # some file systems ignore case


def _summary(result: Result) -> str:
    found = f"{len(result.text or '')} characters" if result.boxes is None else f"{len(result.boxes)} found"
    return f"{found}, cut off at --max-new-tokens" if result.truncated else found


def _size(text: str) -> tuple[int, int]:
    sides = text.lower().split("x")
    if len(sides) > 2 or not all(side.isdecimal() for side in sides):
        raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 768 or 768x384")
    return int(sides[0]), int(sides[-1])
