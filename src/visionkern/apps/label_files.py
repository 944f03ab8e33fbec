"""`visionkern label` without captions: one request, put to every picture."""

import argparse
import json
import sys
from collections.abc import Iterator
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from tqdm import tqdm

from ..engine.settings import expect_number
from ..jobs import cluster, formats
from ..jobs.inputs import Inputs
from ..jobs.journal import Journal, commits_field, commits_in, digest, journal
from ..jobs.output import Output
from ..jobs.worker import Job, Record, Worker
from ..models.load import DEFAULT_MODEL
from ..models.source import folder_or_id, identify
from .options import add_request, build_options, predict_options, public_name, source_options
from .report import report

_DPI = 200
_CHANGEABLE = "batch_size", "device", "memory"  # they change the speed, and answers only by rounding


def add_arguments(parser: argparse._ArgumentGroup) -> list[argparse.Action]:
    add = parser.add_argument
    return [
        *add_request(parser),
        add("--format", choices=list(formats.FORMATS.values()), help="default: by the suffix of --out"),
        add("--previews", type=Path, metavar="DIR", help="write an annotated picture of each image here"),
        add("--every", type=int, metavar="N", help="take every Nth frame of a video (1)"),
        add("--dpi", type=float, metavar="N", help=f"at which a PDF is drawn ({_DPI})"),
        add("--ray", action="store_const", const=True, help="share the job among the workers of Ray Data"),
        add("--workers", type=int, metavar="N", help="of --ray (default: one a GPU, or one to four cores)"),
    ]


def main(args: argparse.Namespace) -> int:
    out = args.out.expanduser().resolve()
    kind = args.format or formats.FORMATS.get(args.out.suffix.lower())
    if kind is None:
        raise ValueError(
            "--out must end in .jsonl, in .json for COCO, or be a folder for YOLO; or give --format"
        )
    output = Output(out, kind)
    if not output.journal.exists():
        output.expect_new()
    job = _job(args, output)
    out.parent.mkdir(parents=True, exist_ok=True)
    with journal(output.journal, _settings(job, kind)) as done:
        if len(done) < len(job.inputs):
            _complete(job, done, output, args)
        output.finish(job, done, public_name(job.model))
        counts = {"images": len(done), "boxes": 0, "failed": 0}
        for record in done:
            counts["boxes"] += len(record["boxes"] or ())
            counts["failed"] += bool(record["error"])
    report(f"wrote {out}" + (f", for --images {formats.image_root(job)}" if kind == "coco" else ""))
    print(json.dumps(counts | commits_field(job.finding["commits"])))
    return int(bool(counts["failed"]))


def _job(args: argparse.Namespace, output: Output) -> Job:
    out, stills = output.path, output.stills
    if not args.inputs:
        raise ValueError("give a folder, a list, or image, PDF or video files; or give --captions")
    if len(args.model or ()) > 1:
        raise ValueError("give one --model; several vote only on --captions")
    if args.workers is not None and not args.ray:
        raise ValueError("--workers needs --ray")
    every, dpi = 1 if args.every is None else args.every, _DPI if args.dpi is None else args.dpi
    expect_number("--every", every, 1, whole=True)
    expect_number("--dpi", dpi, 1, 2400)
    expect_number("--workers", 1 if args.workers is None else args.workers, 1, whole=True)
    previews = args.previews and args.previews.expanduser().resolve()
    if previews and previews.is_relative_to(out):
        raise ValueError("--previews cannot be inside --out, which appears only when the job is done")
    if previews and any(previews == Path(x).expanduser().resolve() for x in args.inputs):
        raise ValueError("--previews needs a folder of its own")
    inputs = Inputs(args.inputs, [x for x in (previews, stills, out) if x], every, dpi)
    stills = stills if any(file.unit for file in inputs.files) else None
    finding, loading, options = source_options(args), build_options(args), predict_options(args)
    # A worker may have another working folder.
    for given, name in (finding, "base"), (loading, "text_encoder"), (options, "layout"):
        if isinstance(given.get(name), str):
            given[name] = folder_or_id(given[name])
    model = folder_or_id(args.model[0] if args.model else DEFAULT_MODEL)
    commits = commits_in(output.journal)
    finding["commits"] = identify(model, **finding, commits=commits).commits
    return Job(
        inputs, model, finding, loading, args.task, args.prompt, options, previews, stills, commits is None
    )


def _settings(job: Job, kind: str) -> dict[str, Any]:
    """All that decides the output."""
    places = [Path(job.model, job.finding.get("subfolder", ""))]
    places += [Path(job.finding["base"])] if "base" in job.finding else []
    weights = sorted(x for at in places for x in (at.iterdir() if at.is_dir() else [at]) if x.is_file())
    options = job.finding | job.loading | job.options
    weights = [x for x in weights if x.suffix in (".safetensors", ".bin", ".pt", ".pth")]
    return {
        "model": job.model,
        "weights": digest((x.name, x.stat().st_size, x.stat().st_mtime_ns) for x in weights),
        "task": job.task,
        "prompt": job.prompt,
        "format": kind,
        "previews": job.previews and str(job.previews),
        "every": job.inputs.every,
        "dpi": job.inputs.dpi,
        "list of files": digest((str(job.inputs.path(x)), x.parts) for x in job.inputs.files),
    } | {name: value for name, value in options.items() if name not in _CHANGEABLE}


def _complete(job: Job, done: Journal, output: Output, args: argparse.Namespace) -> None:
    output.expect_free()
    if not len(done):
        output.clear()
    try:
        start = len(done)
        records = cluster.records(job, start, args.workers) if args.ray else Worker(job).records(start)
        output.begin(job)
        _predict(job, done, records, output.kind)
    finally:
        if not len(done):
            output.clear()


def _predict(job: Job, done: Journal, records: Iterator[Record], kind: str) -> None:
    interval = 0.1 if sys.stderr.isatty() else 10  # a log needs fewer
    bar = tqdm(total=len(job.inputs), initial=len(done), unit="image", mininterval=interval)
    with bar, redirect_stdout(sys.stderr):  # where Ray would print that a worker died
        for record in records:
            if kind == "yolo" and not record["error"] and record["boxes"] is None:
                raise ValueError("this task gives no boxes for YOLO files to hold; write .jsonl or .json")
            done.add(record)
            bar.update()
            if record["error"]:
                where = "".join(f", {unit} {record[unit]}" for unit in ("page", "frame") if unit in record)
                with bar.external_write_mode(sys.stderr):
                    report(f"error: {record['source']}{where}: {record['error']}")
