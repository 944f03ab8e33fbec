"""A new process's seconds to its first answer, and its peak memory, with the files in the page cache (Linux).

    python -m benchmarks.cold yolo-80

OpenVINO and ONNX Runtime open a network that was exported before, and stop at its raw outputs.
torch.compile finds its cache filled. `import torch` is the least that any stack built on torch can take.
"""

import statistics
import subprocess
import sys
import time

from benchmarks import checkpoints, networks, runtimes
from benchmarks.models import MODELS
from benchmarks.timing import emit, parser_for

# getrusage would count the parent's memory at the fork. The teardown of a process is no part of the wait.
REPORT = """
import os, re, time
print(time.time(), re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1], flush=True)
os._exit(0)
"""
PREDICT = "from benchmarks.models import MODELS; MODELS[{key!r}].{side}(device='cpu', dtype='float32')()"
FALCON = "from benchmarks.falcon import Bench; Bench().first_answer({theirs})"
COMPILED = "from benchmarks import networks; networks.first_compiled(networks.Yolo({classes}))"
RUNTIME = """
import os, pathlib, numpy, PIL.Image
from benchmarks.runtimes import opened
pixels = numpy.array(PIL.Image.open({photo!r})).transpose(2, 0, 1)[None] / numpy.float32(255)
opened({runtime!r}, pathlib.Path({folder!r}), "float32", len(os.sched_getaffinity(0)))(pixels.copy())
"""


def programs(key):
    """A model's name, and each side's program."""
    if key == "torch":
        return "none", {"import torch": "import torch"}
    if key == "falcon":
        sides = {"ours": FALCON.format(theirs=False), "falcon-perception": FALCON.format(theirs=True)}
        return "Falcon Perception", sides
    model = MODELS[key]
    sides = {
        "ours": PREDICT.format(key=key, side="ours"),
        model.stack: PREDICT.format(key=key, side="theirs"),
    }
    if key.startswith("yolo"):
        sides["torch.compile"], photo = COMPILED.format(classes=model.classes), checkpoints.photo(640, 640)
        for runtime in runtimes.installed():
            folder = networks.exported(networks.Yolo(model.classes), runtime)
            sides[runtime] = RUNTIME.format(photo=str(photo), runtime=runtime, folder=str(folder))
    return model.name, sides


def first_answer(program):
    start = time.time()
    printed = subprocess.check_output([sys.executable, "-c", program + REPORT])
    end, kibibytes = map(float, printed.split()[-2:])
    return end - start, kibibytes / 1024


def main():
    parser = parser_for(__doc__)
    parser.add_argument("models", nargs="+", choices=[*MODELS, "falcon", "torch"])
    parser.add_argument("--rounds", type=int, default=2, help="after one that fills the caches")
    args = parser.parse_args()
    for name, sides in map(programs, args.models):
        rounds = [[first_answer(program) for program in sides.values()] for _ in range(1 + args.rounds)]
        for side, runs in zip(sides, zip(*rounds[1:], strict=True), strict=True):
            seconds, peak = map(statistics.median, zip(*runs, strict=True))
            emit({"model": name, "runtime": side, "seconds": seconds, "peak MiB": peak})


if __name__ == "__main__":
    main()
