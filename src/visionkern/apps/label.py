"""Label a folder, a list, PDFs, videos or captioned images. Repeating the command resumes the job."""

import argparse
import json
import os
import sys
from collections import Counter
from contextlib import closing, redirect_stdout
from dataclasses import replace
from itertools import chain
from typing import Any

from tqdm import tqdm

from ..data import output
from ..data.inputs import Inputs, examine
from ..jobs import migration
from ..jobs.cluster import Cluster
from ..jobs.formats import Labels
from ..jobs.job import Job
from ..jobs.journal import Journal
from ..jobs.on_ray import RayActors
from ..jobs.output import Output
from ..jobs.processes import Processes
from ..jobs.worker import Worker, failure
from ..models.load import read_devices
from .label_options import add_arguments, read_inputs, read_job, read_output
from .options import public_name, warn_of_commas
from .report import report

__all__ = ["add_arguments", "main"]


def main(args: argparse.Namespace) -> int:
    job = read_job(args, out := read_output(args))
    warn_of_commas(args)
    with output.staging(out.path.parent, out.path.name):
        try:
            job, inputs, journal = _open(args, job, out)
            classes = _complete(args, job, inputs, journal, out)
            if any(examine(file.source).stamp != file.stamp for file in inputs.files):
                report("some files changed during the job, so the inputs are read once more")
                job, inputs = read_inputs(args, job, out)
                _complete(args, job, inputs, journal, out)
            labels = Labels(job, inputs, journal, classes, [*map(public_name, job.models)])
            counts, written = _counts(labels), out.finish(labels)
            if others := journal.others(inputs):
                report(
                    f"{out.journal} is kept: it has {len(others)} pictures of other inputs, as {others[0]}"
                )
            else:
                out.journal.unlink()
        finally:
            if not out.journal.exists():
                output.remove(out.stills)
    if not written:
        raise ValueError(
            "no box was found that passes --threshold and --image-threshold; nothing was written"
        )
    if counts.get("truncated"):
        advice = "raise --max-new-tokens" + " or --loop-tokens" * bool(getattr(args, "loop_tokens", None))
        report(f"warning: {counts['truncated']} answers were cut off, and are marked; {advice}")
    root = f", for --images {out.image_root(inputs)}" if out.kind == "coco" else ""
    report(f"wrote {', '.join(map(str, reversed(written)))}{root}")
    print(json.dumps(counts | labels.commits))
    return int(bool(counts["failed"]))


def _open(args: argparse.Namespace, job: Job, out: Output) -> tuple[Job, Inputs, Journal]:
    """A job that resumes takes the commits and the defaults that it began with."""
    migration.claim_journal(out)
    journal = Journal(out.journal)
    is_old = migration.has_first_format(journal)
    if not (journal or is_old):
        out.expect_free()
    job, inputs = read_inputs(args, job, out)
    named = (os.path.expanduser(x) for x in (*args.inputs, args.captions, *job.models) if x)
    output.expect_apart(out.paths, chain(named, (file.path for file in inputs.files)))
    for note in inputs.notes():
        report(note)
    begun: dict[str, Any] = journal.header if journal else {"commits": {}, "of_first_release": is_old}
    sources = replace(job, commits=begun["commits"]).sources()
    commits = {name: commit for source in sources for name, commit in source.commits.items()}
    job = replace(job, commits=commits, of_first_release=begun["of_first_release"])
    settings = job.settings(sources) | {"format": out.kind, "every": inputs.every}
    if is_old:
        journal = migration.migrated(journal, job, inputs, settings, out)
    if not journal:
        output.remove(out.stills)
    journal.begin(settings, commits, job.of_first_release)
    if not all(map(journal.has_tried, inputs)):  # or else the output may be its own, from just before a kill
        out.expect_free()
    return job, inputs, journal


def _complete(args: argparse.Namespace, job: Job, inputs: Inputs, journal: Journal, out: Output) -> list[str]:
    """Labels what the journal lacks, and gives the classes that were known beforehand."""
    left = sum(item not in journal for item in inputs)
    interval = 0.1 if sys.stderr.isatty() else 10  # a log needs fewer
    with (
        redirect_stdout(sys.stderr),  # where Ray would print that a worker died
        closing(_workers(args, job, left)) as workers,
        tqdm(total=len(inputs), initial=len(inputs) - left, unit="image", mininterval=interval) as bar,
    ):
        for folder in filter(None, (job.previews, job.stills)):
            output.make_folder(folder)
        unread = ((item, failure(item, item.file.error)) for item in inputs if item.file.error)
        found = workers.records(item for item in inputs if not item.file.error and item not in journal)
        for item, record in chain(found, unread):
            if out.kind == "yolo" and not record["error"] and record["boxes"] is None:
                raise ValueError("this task gives no boxes for YOLO files to hold; write .jsonl or .json")
            journal.add(item, record)
            bar.update()
            if record.get("error") or record["truncated"]:
                with bar.external_write_mode(sys.stderr):
                    report(f"error: {item}: {record['error']}" if record.get("error") else f"cut off: {item}")
        return workers.classes


def _workers(args: argparse.Namespace, job: Job, pictures: int) -> Cluster | Worker:
    if args.ray:
        return Cluster(job, RayActors(args.workers), pictures)
    devices = read_devices(args.device)[: max(1, pictures)]
    return Cluster(job, Processes(devices), pictures) if len(devices) > 1 else Worker(job.on(devices[0]))


def _counts(labels: Labels) -> dict[str, int]:
    """`truncated` and `skipped` are there when they are not 0."""
    counts: Counter[str] = Counter()
    for _, record in labels:
        if labels.job.rules:
            accepted = len(record.get("accepted", ()))
            counts.update(
                captions=1, labelled=int(accepted > 0), boxes=accepted, review=len(record.get("review", ()))
            )
        else:
            counts.update(images=1, boxes=len(record["boxes"] or ()))
        counts.update(failed=int(bool(record.get("error"))), truncated=int(bool(record.get("truncated"))))
    counts["skipped"] = sum(map(len, labels.inputs.skipped.values()))
    return {name: count for name, count in counts.items() if count or name not in ("truncated", "skipped")}
