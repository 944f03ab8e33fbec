"""Everything that needs a real GPU. `make gpu-check` builds the package and runs this."""

import argparse
import os
import shlex
import signal
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import torch

ROOT = Path(__file__).parents[1]
PYTHON = shlex.quote(sys.executable)
PYTEST = f"{PYTHON} -m pytest -q -m gpu -p no:cacheprovider --tb=short"
DOCTOR = f"{PYTHON} -m visionkern doctor --device cuda"
BAD_INDICES = f"{PYTEST} python_tests/ops/test_cuda.py -k test_bad_"
ON_GPU = "--device cuda --dtype bfloat16 --json"
MODELS = f"{PYTHON} -m benchmarks.models --device cuda"
FALCON = "prefill queries upsampler --device cuda --dtype bfloat16 --image-size 1024"
# torch's cache would make the tensors one allocation, inside which no access looks stray.
SANITIZE = "PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --error-exitcode 1 --report-api-errors no"
# A process for each: after one illegal access, CUDA fails every later call.
TESTS = [
    "ops/test_window_attention",
    "ops/test_channel_attention",
    "ops/test_hybrid_attention",
    "ops/test_paged_attention",
    "ops/test_attention_backward",
    "ops/test_cache",
    "ops/test_coords",
    "ops/test_fused",
    "ops/test_int8",
    "ops/test_beams",
    "ops/test_falcon_glue",
    "ops/test_fourier",
    "ops/test_instance_masks",
    "ops/test_mask_nms",
    "ops/test_upsampler",
    "ops/test_box_nms",
    "ops/test_detection_nms",
    "ops/test_detection",
    "ops/test_cuda",
    "ops/test_selfcheck",
    "models/test_int8",
    "engine/test_loop",
    "engine/test_replay",
    "nn/test_layers",
    "nn/test_fourier_encoder",
    "nn/test_mask_head",
    "nn/test_upsampler",
    "nn/test_text_guided",
    "models/test_falcon",
    "models/test_cuda",
    "models/test_florence2",
    "models/test_detr",
    "models/test_dq_detr",
    "models/test_yolo_world",
    "acceleration/test_cuda",
]


@dataclass(frozen=True)
class Stage:
    share: int  # of the time; what a stage leaves over goes to those after it
    commands: dict[str, str]  # by the file that takes their output
    together: bool = True


STAGES = {
    "wrappers": Stage(1, {"wrappers.log": f"{PYTEST} python_tests/emulator/test_wrappers.py"}),
    "tests": Stage(
        3, {f"{name.replace('/test', '')}.log": f"{PYTEST} python_tests/{name}.py" for name in TESTS}
    ),
    "sanitizer": Stage(
        2,
        {
            "memcheck.log": f"{SANITIZE} --tool memcheck {DOCTOR}",
            "racecheck.log": f"{SANITIZE} --tool racecheck {DOCTOR}",
            "bad_indices.log": f"{SANITIZE} --tool memcheck {BAD_INDICES}",
        },
    ),
    "benchmarks": Stage(
        3,
        {
            "ops.json": f"{PYTHON} -m visionkern bench {ON_GPU} --seconds 0.05",
            "florence2.json": f"{MODELS} florence2-base --dtype bfloat16",
            "falcon.json": f"{PYTHON} -m benchmarks.falcon {FALCON}",
            "nms.json": f"{PYTHON} -m benchmarks.nms --device cuda --seconds 0.1",
            "yolo_world.json": f"{MODELS} yolo-80 yolo-1203 --dtype float16",
            "compiled.json": f"{PYTHON} -m visionkern bench {ON_GPU} --quick --compiled",
        },
        together=False,
    ),
}


def start(command, output, threads):
    """Errors go to a .log beside the output."""
    output.unlink(missing_ok=True)
    with output.with_suffix(".log").open("w") as log, output.open("a") as out:
        return subprocess.Popen(
            command,
            shell=True,
            cwd=ROOT,
            env=os.environ | {"OMP_NUM_THREADS": str(threads), "PYTHONUNBUFFERED": "1"},
            stdout=log if output.suffix == ".log" else out,
            stderr=log,
            start_new_session=True,
        )


def run(stage, folder, deadline):
    """Each command's outcome and seconds, by its file."""
    cores = len(os.sched_getaffinity(0))
    workers = min(cores, len(stage.commands)) if stage.together else 1
    waiting, running, outcomes = list(stage.commands), {}, {}
    try:
        while (waiting or running) and time.monotonic() < deadline:
            while waiting and len(running) < workers:
                file = waiting.pop(0)
                running[file] = start(stage.commands[file], folder / file, cores // workers), time.monotonic()
            time.sleep(0.05)
            for file, (process, began) in list(running.items()):
                if process.poll() is not None:
                    outcomes[file] = "FAILED" if process.returncode else "passed", time.monotonic() - began
                    del running[file]
    finally:
        for file, (process, began) in running.items():
            os.killpg(process.pid, signal.SIGKILL)  # with its children, which would keep the GPU
            process.wait()
            outcomes[file] = "OUT OF TIME", time.monotonic() - began
    for file in waiting:
        (folder / file).unlink(missing_ok=True)  # an earlier run's
        (folder / file).with_suffix(".log").write_text("not started")
    return {file: outcomes.get(file, ("OUT OF TIME", 0)) for file in stage.commands}


def check(stages, folder, seconds):
    """Runs the stages whatever fails, prints a table, and returns whether all passed."""
    folder.mkdir(parents=True, exist_ok=True)
    end, shares, rows = time.monotonic() + seconds, sum(stage.share for stage in stages.values()), []
    for name, stage in stages.items():
        print(f"{name}...", flush=True)
        now = time.monotonic()
        outcomes = run(stage, folder, now + (end - now) * stage.share / shares)
        rows += [(name, file, *outcome) for file, outcome in outcomes.items()]
        shares -= stage.share
    print(f"\nThe files are in {folder}")
    for name, file, outcome, spent in rows:
        last = (folder / file).with_suffix(".log").read_text(errors="replace").strip().rpartition("\n")[2]
        print(f"{name:<11} {file:<26} {outcome:<11} {spent:4.0f} s  {last.strip('= ')[:70]}")
    return all(outcome == "passed" for _, _, outcome, _ in rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stages", nargs="*", metavar="STAGE", help=f"of {', '.join(STAGES)} (default: all)")
    parser.add_argument("--out", type=Path, default=ROOT / "out/gpu-check", help="the folder for the results")
    parser.add_argument("--seconds", type=float, default=470, help="for all the stages together")
    args = parser.parse_args()
    if unknown := set(args.stages) - set(STAGES):
        parser.error(f"there is no stage {unknown.pop()!r}; there are {', '.join(STAGES)}")
    if not torch.cuda.is_available():
        parser.error(f"torch {torch.__version__} finds no GPU; `make test` runs the kernels in the emulator")
    stages = {name: stage for name, stage in STAGES.items() if name in args.stages or not args.stages}
    return 0 if check(stages, args.out, args.seconds) else 1


if __name__ == "__main__":
    sys.exit(main())
