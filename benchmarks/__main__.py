"""Measures the published figures again, and rewrites the tables and the chart that show them.

    python -m benchmarks --labels instances_val.json
    python -m benchmarks models decode

Each command runs in a process of its own. A table is stored as soon as it is whole, in docs/figures.json,
with its machine and versions. A peer that is not installed is left out.
"""

import datetime
import json
import os
import platform
import shlex
import subprocess
import sys
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

import torch

from benchmarks import publish
from benchmarks.hosts import HOSTS
from benchmarks.timing import parser_for
from visionkern.bench.machine import measure_machine

PACKAGES = (
    "visionkern",
    "torch",
    "transformers",
    "ultralytics",
    "falcon-perception",
    "openvino",
    "onnxruntime",
    "nncf",
    "ctranslate2",
)
BF16, INT8 = "--dtype bfloat16", "--dtype bfloat16 --quantize int8"
STORED = "", "--quantize float16", "--quantize int8"
NETWORKS = "tower --rounds 5", "yolo --classes 80", "yolo --classes 1203"
COMPILED = "swin", "dinov2", "vit", "resnet", "detr", "rt-detr"  # the others take minutes each
TABLES = {
    "models": [
        "models florence2-base detr yolo-80 yolo-1203",
        f"models florence2-base {BF16}",
        "models florence2-large --rounds 1",
    ],
    "networks": [f"networks {network} {dtype}" for network in NETWORKS for dtype in ("", BF16)],
    "cold": ["cold torch yolo-80 detr florence2-base falcon --rounds 1"],
    "decode": [f"decode {family} {weights}" for family in ("florence2", "falcon") for weights in STORED],
    "page": ["falcon page", "falcon page --quantize int8"],
    "quantized": ["quantized yolo", "quantized bart --rounds 2"],
    "threads": ["scaling yolo-80 detr florence2-base --rounds 1"],
    "prefill": ["falcon prefill", f"falcon prefill {BF16}"],
    "falcon": ["falcon queries upsampler ocr crowd --rounds 1"],
    "speed": ["precision speed"],
    "quality": ["precision detr {labels}", "precision bart", "precision smollm"],
    "floors": [
        *(f"floors florence2-base {weights}" for weights in ("", BF16, INT8)),
        *(f"floors falcon yolo-1203 {dtype}" for dtype in ("", BF16)),
        "floors detr",
    ],
    "growth": ["growth"],
    "avx2-models": ["models florence2-base detr yolo-80 --rounds 1"],
    "avx2-networks": [f"networks {network} --peers OpenVINO --rounds 3" for network in ("tower", "yolo")],
    "nms": ["nms"],
    "accelerate": [f"accelerate {host}{' --compile' * (host in COMPILED)}" for host in HOSTS],
    "training": [f"training {family}" for family in ("detr", "yolo", "florence2")],
    "tiles": ["everyday tiles {labels}"],
    "video": ["everyday video"],
    "accelerate-training": ["accelerate swin timm-swin davit --train"],
    "accelerate-bfloat16": ["accelerate swin dinov2 vit resnet convnext detr --dtype bfloat16"],
    "jobs": ["jobs"],
    "feed": ["feed"],
    "kernels": ["kernels"],
    "memory": ["kernels --memory"],
}
# Holds us, torch, MKL and oneDNN (which is under OpenVINO too) to AVX2 with VNNI.
AVX2 = {"VISIONKERN_CPU": "avx2", "ATEN_CPU_CAPABILITY": "avx2"}
AVX2 |= {"MKL_ENABLE_INSTRUCTIONS": "AVX2", "ONEDNN_MAX_CPU_ISA": "AVX2_VNNI"}
EAGER_FREE = {"MALLOC_MMAP_THRESHOLD_": "65536"}


def described():
    machine, versions = measure_machine(torch.device("cpu"), ["float32", "bfloat16"]), {}
    for package in PACKAGES:
        with suppress(PackageNotFoundError):
            versions[package] = version(package)
    return {
        "date": str(datetime.date.today()),
        "machine": f"{machine.processor}, {machine.threads} threads, {machine.backend}",
        "versions": versions | {"Python": platform.python_version()},
        "peaks": {
            name: round(rate) for name, rate in (machine.gflops | {"memory": machine.gb_per_s}).items()
        },
    }


def rows_of(table, command):
    settings = AVX2 if table.startswith("avx2") else EAGER_FREE if table in ("growth", "memory") else {}
    module, *flags = shlex.split(command)
    print(f"{table}: python -m benchmarks.{command}", file=sys.stderr, flush=True)
    arguments = [sys.executable, "-m", f"benchmarks.{module}", *flags]
    done = subprocess.run(arguments, env=os.environ | settings, check=True, stdout=subprocess.PIPE, text=True)
    return [json.loads(line) for line in done.stdout.splitlines() if line.startswith('{"')]


def main():
    parser = parser_for(__doc__)
    parser.add_argument(
        "tables", nargs="*", metavar="TABLE", help=f"default: all, which are {', '.join(TABLES)}"
    )
    parser.add_argument("--labels", type=Path, help="the COCO file that DETR's quality is measured on")
    parser.add_argument("--redraw", action="store_true", help="measure nothing, and show the stored figures")
    args = parser.parse_args()
    tables = [] if args.redraw else args.tables or list(TABLES)
    if unknown := set(tables) - set(TABLES):
        parser.error(f"there is no table {min(unknown)!r}")
    if {"quality", "tiles"} & {*tables} and not (args.labels and args.labels.exists()):
        parser.error("'quality' and 'tiles' need --labels, a COCO file; or name the other tables")
    for table in tables:
        commands = (command.format(labels=shlex.quote(str(args.labels))) for command in TABLES[table])
        publish.store(
            table, described() | {"rows": [row for each in commands for row in rows_of(table, each)]}
        )
    publish.rewrite()


if __name__ == "__main__":
    main()
