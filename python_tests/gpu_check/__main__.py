"""Checks and times the kernels on this machine's GPU, with no network. Each stage builds what it needs."""

import argparse
import os
import re
import shutil
import signal
import sys
import time
from pathlib import Path

from . import EXTRAS, ROOT, SITE
from .runner import Runner
from .stages import STAGES, STAND_IN, Check
from .table import BAD, table

WHOLE_RUN = 3.5  # times a stage's seconds: by default, 27 minutes


def parse():
    parser = argparse.ArgumentParser(
        prog="make gpu-check CHECK=",
        description=__doc__,
        epilog="stages:\n" + "\n".join(f"  {name:<11} {stage.__doc__}" for name, stage in STAGES.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("stages", nargs="*", metavar="STAGE", help="default: all")
    add("--out", type=Path, default=ROOT / "out/gpu-check", help="for the results (out/gpu-check)")
    add("--wheels", type=Path, default=ROOT / "build/wheels", help="from `make gpu-wheels` (build/wheels)")
    add("--seconds", type=float, default=470, help="for each stage, with its build (%(default)s)")
    add("--only", type=re.compile, default="", metavar="REGEX", help="the rows to run, beside the build")
    add("--rehearse", action="store_true", help="put the emulator and tiny models in the GPU's place")
    args = parser.parse_args()
    if unknown := set(args.stages) - set(STAGES):
        parser.error(f"there is no stage {min(unknown)!r}; there are {', '.join(STAGES)}")
    if not (args.rehearse or shutil.which("nvidia-smi")):
        parser.error("there is no nvidia-smi, and so no GPU; --rehearse runs the stages on the emulator")
    return args


def main():
    args, failed = parse(), False
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    EXTRAS.mkdir(parents=True, exist_ok=True)
    sys.path.append(str(EXTRAS))  # to tell which peers the children will find
    environment = {
        "PYTHONPATH": os.pathsep.join(filter(None, [str(SITE), os.environ.get("PYTHONPATH"), str(EXTRAS)])),
        "HF_HUB_OFFLINE": "1",
        "HF_HUB_DISABLE_PROGRESS_BARS": "1",
        "VISIONKERN_BACKEND": "strict",
        "VISIONKERN_REHEARSAL": STAND_IN if args.rehearse else "",
    }
    end = time.monotonic() + WHOLE_RUN * args.seconds
    for name in dict.fromkeys(args.stages or STAGES):
        seconds = min(args.seconds, end - (began := time.monotonic()))
        runner = Runner(name, args.out, seconds, environment, {"rehearsal": args.rehearse})
        STAGES[name](Check(runner, args.wheels.resolve(), args.rehearse, args.only))
        print(f"\n{name}: {time.monotonic() - began:.0f} s; see {runner.journal} and {runner.log.name}")
        print(table(runner.records), flush=True)
        failed |= any(each.get("outcome") in BAD for each in runner.records)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
