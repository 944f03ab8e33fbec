"""Make training data from captioned images. Repeating the command resumes the job."""

import argparse
import hashlib
import json
import time
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

from ..data.annotations import image_roots
from ..data.caption_lists import read_captions
from ..engine.settings import expect_number
from ..labelling.captions import as_coco, label
from ..labelling.journal import journal
from ..labelling.proposals import phrases_of
from ..labelling.rescoring import DEFAULT_SOURCE, Clip
from ..labelling.selection import Rules
from ..models.load import DEFAULT_MODEL, DTYPES, load, read_device
from ..models.predictor import Predictor
from ..models.yolo_world.predictor import YoloWorldPredictor
from .options import MODEL_HELP, image_size
from .report import report

_REPORT_SECONDS = 10
_RULES = {
    "threshold": "the lowest score kept, after rescoring",
    "iou_threshold": "of the suppression within a phrase",
    "image_threshold": "what an image's own score must pass",
    "agreement_iou": "what the overlap of agreeing boxes must pass",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("images", nargs="?", type=Path, metavar="DIR", help="default: images/ beside the captions")
    add(
        "--captions",
        type=Path,
        required=True,
        metavar="FILE",
        help="COCO or MDETR JSON, CSV, TSV or JSON Lines",
    )
    add("--out", type=Path, required=True, metavar="FILE", help="the COCO file to write")
    add("--model", action="append", help=f"{MODEL_HELP}; repeat it for agreement (default: {DEFAULT_MODEL})")
    add(
        "--clip",
        default=DEFAULT_SOURCE,
        metavar="M",
        help="rescores the boxes, unless it is none (%(default)s)",
    )
    add("--relabel", action="store_true", help="give each box the phrase that CLIP finds likest")
    for name, meaning in _RULES.items():
        default = getattr(Rules, name)
        add(
            f"--{name.replace('_', '-')}",
            type=float,
            default=default,
            metavar="N",
            help=f"{meaning} ({default})",
        )
    add("--agree", type=int, metavar="N", help="how many models must find a box (default: all)")
    add("--image-size", type=image_size, metavar="WxH", help="what the models see")
    add("--text-encoder", metavar="M", help="what YOLO-World embeds phrases with")
    add("--device", help="default: cuda where there is one, else cpu")
    add("--dtype", choices=DTYPES, help="default: float32 on a CPU")


def main(args: argparse.Namespace) -> int:
    names, out, source = args.model or [DEFAULT_MODEL], args.out.expanduser(), args.captions.expanduser()
    args.agree = len(names) if args.agree is None else args.agree
    expect_number("--agree", args.agree, 1, len(names), whole=True)
    rules = Rules(**{field.name: getattr(args, field.name) for field in fields(Rules)})
    if rules.relabel and args.clip == "none":
        raise ValueError("--relabel needs a --clip")
    review = out.with_suffix(".review.json")
    for path in out, review:
        if path.exists():
            raise ValueError(f"{path} exists, and may hold corrections; delete it, or choose another --out")
    samples = read_captions(source, args.images)
    if not any(sample.path.is_file() for sample in samples):
        raise ValueError(f"{samples[0].path} is missing, as are the others; give the folder of the images")
    phrase = next((text for sample in samples for text in phrases_of(sample.caption or "")), None)
    if phrase is None:
        raise ValueError(f"no caption of {source} has an English noun phrase")
    models = [_detector(name, args, phrase) for name in names]
    clip = None if args.clip == "none" else Clip(args.clip, read_device(args.device))
    options = {"image_size": args.image_size}
    listed = json.dumps([(sample.path.name, sample.caption) for sample in samples]).encode()
    settings = (
        asdict(rules) | options | {name: getattr(args, name) for name in ("clip", "text_encoder", "dtype")}
    )
    settings |= {"models": names, "captions": hashlib.sha256(listed).hexdigest()[:12]}
    out.parent.mkdir(parents=True, exist_ok=True)
    with journal(out.with_suffix(".progress.jsonl"), settings) as done:
        left, reported = samples[len(done.records) :], time.monotonic()
        for sample, record in zip(left, label(left, models, clip, rules, options), strict=True):
            done.add(record)
            if "error" in record:
                report(f"error: {sample.path}: {record['error'].removeprefix(f'{sample.path}: ')}")
            if time.monotonic() - reported > _REPORT_SECONDS:
                reported = time.monotonic()
                report(f"[{len(done.records)}/{len(samples)}]")
        root = image_roots(source if source.is_dir() else source.parent, args.images)[0]
        # A folder's name alone, since the file may be shared.
        makers = [Path(name).resolve().name if Path(name).exists() else name for name in names]
        accepted, doubted = (as_coco(samples, done.records, x, root, makers) for x in ("accepted", "review"))
        files = {path: content for path, content in ((review, doubted), (out, accepted)) if content["images"]}
        _write(files)
    if not files:
        raise ValueError(
            "no box was found that passes --threshold and --image-threshold; nothing was written"
        )
    failed = sum("error" in record for record in done.records)
    counts = {
        "captions": len(samples),
        "labelled": len(accepted["images"]),
        "boxes": len(accepted["annotations"]),
    }
    report(f"wrote {' and '.join(map(str, files))}, for --images {root}")
    print(json.dumps(counts | {"review": len(doubted["annotations"]), "failed": failed}))
    return int(bool(failed))


def _detector(name: str, args: argparse.Namespace, phrase: str) -> Predictor:
    model = load(name, device=args.device, dtype=args.dtype)
    if isinstance(model, YoloWorldPredictor):
        if args.text_encoder:
            model = load(name, device=args.device, dtype=args.dtype, text_encoder=args.text_encoder)
        model.predict_many([], phrase)  # a missing encoder would otherwise fail every image in turn
    if "detect" not in model.tasks or "threshold" not in model.options:
        raise ValueError(f"{name} is a {model.family}, which detects nothing")
    return model


def _write(files: dict[Path, dict[str, Any]]) -> None:
    """No file appears until all are whole."""
    partial = {path: path.with_name(f".{path.name}.partial") for path in files}
    for path, content in files.items():
        partial[path].write_text(json.dumps(content), "utf-8")
    for path in files:
        partial[path].replace(path)
