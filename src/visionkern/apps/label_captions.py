"""`visionkern label --captions`: training data from captioned images."""

import argparse
import json
import time
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

from ..data.annotations import image_roots
from ..data.caption_lists import read_captions
from ..engine.settings import expect_number
from ..jobs.journal import commits_field, commits_in, digest, journal
from ..labelling.captions import as_coco, label
from ..labelling.proposals import phrases_of
from ..labelling.rescoring import DEFAULT_SOURCE, Clip
from ..labelling.selection import Rules
from ..models.families import YOLO_WORLD
from ..models.load import DEFAULT_MODEL, read_device
from ..models.predictor import Predictor
from ..models.source import Source, identify
from .options import build_any_family, flag_of, public_name, refuse, source_options
from .report import report

_REPORT_SECONDS = 10
SHARED_OPTIONS = {"threshold", "iou_threshold", "image_size", "text_encoder", "device", "dtype"}
SHARED_OPTIONS |= {"revision", "subfolder", "base"}


def add_arguments(parser: argparse._ArgumentGroup) -> list[argparse.Action]:
    add = parser.add_argument

    def rule(name: str, meaning: str) -> argparse.Action:
        return add(flag_of(name), type=float, metavar="N", help=f"{meaning} ({getattr(Rules, name)})")

    return [
        add("--captions", type=Path, metavar="FILE", help="COCO or MDETR JSON, CSV, TSV or JSON Lines"),
        add("--clip", metavar="M", help=f"rescores the boxes, unless it is none ({DEFAULT_SOURCE})"),
        add(
            "--relabel",
            action="store_const",
            const=True,
            help="give each box the phrase that CLIP likes best",
        ),
        rule("image_threshold", "what an image's own score must pass"),
        rule("agreement_iou", "what the overlap of agreeing boxes must pass"),
        add("--agree", type=int, metavar="N", help="how many models must find a box (default: all)"),
    ]


def main(args: argparse.Namespace) -> int:
    names, out, source = args.model or [DEFAULT_MODEL], args.out.expanduser(), args.captions.expanduser()
    finding, progress = source_options(args), out.with_suffix(".progress.jsonl")
    refuse(finding if len(names) > 1 else (), "is for one --model; with several, give each as a folder")
    args.agree = len(names) if args.agree is None else args.agree
    expect_number("--agree", args.agree, 1, len(names), whole=True)
    rules = Rules(**{x.name: given for x in fields(Rules) if (given := getattr(args, x.name)) is not None})
    if len(args.inputs) > 1:
        raise ValueError(
            "with --captions, give one folder of images, or none for images/ beside the captions"
        )
    args.images = Path(args.inputs[0]) if args.inputs else None
    args.clip = DEFAULT_SOURCE if args.clip is None else args.clip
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
    begun = commits_in(progress)
    sources = [identify(name, **finding, commits=begun) for name in names]
    commits = {name: x for each in sources for name, x in each.commits.items()}
    models = [_detector(each, args, phrase) for each in sources]
    for model in models if begun is None else ():
        model._continue_first_release()
    clip = None if args.clip == "none" else Clip(args.clip, read_device(args.device))
    options = {"image_size": args.image_size}
    listed = [(sample.path.name, sample.caption) for sample in samples]
    settings = asdict(rules) | options | {x: getattr(args, x) for x in ("clip", "text_encoder", "dtype")}
    settings |= {"models": names, "captions": digest([listed]), "commits": commits} | finding
    out.parent.mkdir(parents=True, exist_ok=True)
    with journal(progress, settings) as done:
        left, reported = samples[len(done) :], time.monotonic()
        for sample, record in zip(left, label(left, models, clip, rules, options), strict=True):
            done.add(record)
            if "error" in record:
                report(f"error: {sample.path}: {record['error'].removeprefix(f'{sample.path}: ')}")
            if time.monotonic() - reported > _REPORT_SECONDS:
                reported = time.monotonic()
                report(f"[{len(done)}/{len(samples)}]")
        root = image_roots(source if source.is_dir() else source.parent, args.images)[0]
        makers, records = [public_name(name) for name in names], list(done)
        accepted, doubted = (as_coco(samples, records, x, root, makers) for x in ("accepted", "review"))
        for content in accepted, doubted:
            content["info"] |= commits_field(commits)
        files = {path: content for path, content in ((review, doubted), (out, accepted)) if content["images"]}
        _write(files)
    if not files:
        raise ValueError(
            "no box was found that passes --threshold and --image-threshold; nothing was written"
        )
    failed = sum("error" in record for record in records)
    counts = {"captions": len(samples), "labelled": len(accepted["images"])}
    counts |= {"boxes": len(accepted["annotations"]), "review": len(doubted["annotations"]), "failed": failed}
    report(f"wrote {' and '.join(map(str, files))}, for --images {root}")
    print(json.dumps(counts | commits_field(commits)))
    return int(bool(failed))


def _detector(source: Source, args: argparse.Namespace, phrase: str) -> Predictor:
    model = build_any_family(source, args.text_encoder, device=args.device, dtype=args.dtype)
    if source.kind == YOLO_WORLD:
        model.predict_many([], phrase)  # a missing encoder would otherwise fail every image in turn
    if "detect" not in model.tasks or "threshold" not in model.options:
        raise ValueError(f"{source.name} is a {model.family}, which detects nothing")
    return model


def _write(files: dict[Path, dict[str, Any]]) -> None:
    """No file appears until all are whole."""
    partial = {path: path.with_name(f".{path.name}.partial") for path in files}
    for path, content in files.items():
        partial[path].write_text(json.dumps(content), "utf-8")
    for path in files:
        partial[path].replace(path)
