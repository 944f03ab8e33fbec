"""The flags of `label`, and the job and inputs that they describe."""

import argparse
import os
from dataclasses import fields, replace
from itertools import product
from pathlib import Path

from ..checks import expect_number
from ..data.caption_lists import read_captions
from ..data.folders import image_roots
from ..data.inputs import DPI, Inputs, captioned_inputs, find_inputs
from ..data.output import expect_apart
from ..jobs.formats import FORMATS
from ..jobs.job import Job
from ..jobs.output import Output
from ..labelling.proposals import phrases_of
from ..labelling.rescoring import DEFAULT_SOURCE
from ..labelling.selection import Rules
from ..models.families import option_names
from ..models.load import DEFAULT_MODEL
from ..models.record import flag_of
from ..models.source import folder_or_id
from . import options
from .options import given, refuse

_WITH_CAPTIONS = "threshold", "iou_threshold", "image_size", "max_new_tokens", "device", "dtype"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "inputs",
        nargs="*",
        metavar="INPUT",
        help="a folder, a quoted glob, a .txt list, an image, a PDF or a video",
    )
    add(
        "--out", type=Path, required=True, help="a .jsonl file, a COCO .json file, or a folder for YOLO files"
    )
    options.add_overwrite(parser, "an output that exists, but never an input or an unfinished job")
    add("--model", action="append", help=f"{options.model_help()} (default: {DEFAULT_MODEL})")
    add("--ray", action="store_true", help="share the job among Ray's workers")
    add("--workers", type=int, metavar="N", help="of --ray (default: one a GPU, or one to four cores)")
    options.add_options(parser, several_devices=True)

    add = (group := parser.add_argument_group("without --captions")).add_argument
    for_files = [
        *options.add_request(group),
        add("--format", choices=list(FORMATS.values()), help="default: by the suffix of --out"),
        add("--previews", type=Path, metavar="DIR", help="write an annotated picture of each image here"),
        *options.add_reading(group),
    ]
    about = "INPUT is the images' folder, and --out a COCO file. Repeat --model for agreement."
    add = parser.add_argument_group("from captions", about).add_argument

    def rule(name: str, meaning: str) -> argparse.Action:
        return add(flag_of(name), type=float, metavar="N", help=f"{meaning} ({getattr(Rules, name)})")

    for_captions = [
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
    parser.set_defaults(for_files=[x.dest for x in for_files], for_captions=[x.dest for x in for_captions])


def read_output(args: argparse.Namespace) -> Output:
    kind = "coco" if args.captions else args.format or FORMATS.get(args.out.suffix.lower())
    if kind is None:
        raise ValueError(
            "--out must end in .jsonl, in .json for COCO, or be a folder for YOLO; or give --format"
        )
    return Output(_resolved(args.out), kind, args.captions is not None, args.overwrite)


def read_job(args: argparse.Namespace, out: Output) -> Job:
    models = [folder_or_id(model) for model in args.model or [DEFAULT_MODEL]]
    finding, loading, asked = (
        options.source_options(args),
        options.build_options(args),
        options.predict_options(args),
    )
    aids = "base", *option_names("load_options", "predict_options", kind="model")
    for keywords, name in product((finding, loading, asked), aids):
        if isinstance(keywords.get(name), str):
            keywords[name] = folder_or_id(keywords[name])
    rules = clip = None
    if args.captions:
        others = (loading | asked).keys() - {*_WITH_CAPTIONS, *option_names("load_options")}
        refuse([*given(args, *args.for_files), *sorted(others)], "does not go with --captions")
        refuse(finding if len(models) > 1 else (), "is for one --model; with several, give each as a folder")
        rules = replace(Rules(agree=len(models)), **given(args, *(x.name for x in fields(Rules))))
        expect_number("--agree", rules.agree, 1, len(models), whole=True)
        asked = given(args, "image_size", "max_new_tokens")
        clip = None if args.clip == "none" else folder_or_id(args.clip or DEFAULT_SOURCE)
        if rules.relabel and not clip:
            raise ValueError("--relabel needs a --clip")
    else:
        refuse(given(args, *args.for_captions), "needs --captions")
        if len(models) > 1:
            raise ValueError("give one --model; several vote only on --captions")
    refuse(() if args.ray else given(args, "workers"), "needs --ray")
    for name, value in given(args, "every", "workers").items():
        expect_number(flag_of(name), value, 1, whole=True)
    expect_number("--dpi", dpi := DPI if args.dpi is None else args.dpi, 1, 2400)
    previews = args.previews and _resolved(args.previews)
    if previews and previews.is_relative_to(out.path):
        raise ValueError("--previews cannot be inside --out, which appears only when the job is done")
    if previews and any(previews == _resolved(x) for x in args.inputs):
        raise ValueError("--previews needs a folder of its own")
    return Job(
        models, finding, loading, asked, args.task, args.prompt, dpi, rules, clip, previews, args.overwrite
    )


def read_inputs(args: argparse.Namespace, job: Job, out: Output) -> tuple[Job, Inputs]:
    """The job gains what depends on its inputs."""
    if args.captions is None:
        if not args.inputs:
            raise ValueError("give a folder, a list, or image, PDF or video files; or give --captions")
        own = filter(None, (*out.paths, out.journal, job.previews and job.previews / "*.preview.jpg"))
        inputs = find_inputs(args.inputs, own, args.every or 1, job.dpi)
        if job.previews and job.overwrite:
            expect_apart([job.previews], (x.path for x in inputs.files if x.path.endswith(".preview.jpg")))
        stills = out.kind != "jsonl" and any(file.unit for file in inputs.files)
        return replace(job, stills=out.stills if stills else None), inputs
    if len(args.inputs) > 1:
        raise ValueError(
            "with --captions, give one folder of images, or none for images/ beside the captions"
        )
    source, images = args.captions.expanduser(), Path(args.inputs[0]) if args.inputs else None
    root = image_roots(source if source.is_dir() else source.parent, images)[0].absolute()
    inputs = captioned_inputs(read_captions(source, images), root)
    if all(file.error for file in inputs.files):
        raise ValueError(
            f"{inputs.files[0].source} is missing, as are the others; give the folder of the images"
        )
    phrase = next((text for file in inputs.files for text in phrases_of(file.caption or "")), None)
    if phrase is None:
        raise ValueError(f"no caption of {source} has an English noun phrase")
    return replace(job, captions=str(_resolved(source)), phrase=phrase), inputs


def _resolved(path: str | Path) -> Path:
    return Path(os.path.realpath(os.path.expanduser(path)))
