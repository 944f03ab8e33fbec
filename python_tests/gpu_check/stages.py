"""What each stage runs, the most wanted first."""

import re
import sys
from dataclasses import dataclass, replace
from pathlib import Path

from .runner import Job, Runner
from .wheels import FALCON, absence

# By their names in benchmarks/families.py, with the peers that write their checkpoints.
FAMILIES = {
    "florence-2": (),
    "falcon-perception": FALCON,
    "falcon-ocr": FALCON,
    "yolo-world": (),
    "detr": (),
    "dq-detr": (),
    "cpt": (),
}
# By their names in benchmarks/targets.py, the quickest first.
TARGETS = "yolo-world", "falcon-perception", "falcon-ocr", "florence-2", "detr", "attention"
COMPILED = "falcon-perception", "falcon-ocr", "florence-2"  # those with a peer that compiles for minutes
UNTRAINABLE = "detr", "cpt"
STAND_IN = "emulated_sm86"


def python(module, arguments=""):
    return [sys.executable, "-m", module, *arguments.split()]


@dataclass(frozen=True)
class Check:
    runner: Runner
    wheels: Path
    rehearsal: bool
    only: str  # a pattern for the jobs' names

    @property
    def device(self):
        return f"--device {'cpu' if self.rehearsal else 'cuda'}"

    def run(self, jobs, together=False):
        self.runner.run([job for job in jobs if re.search(self.only, job.name)], together)

    def built(self, emulator=False):
        flags = [str(self.wheels), *["--emulator"] * (emulator or self.rehearsal)]
        build = Job("build", python("python_tests.gpu_check.build") + flags, share=1)
        return self.runner.run([build, Job("machine", python("python_tests.gpu_check.machine"))], True)

    def job(self, name, module, arguments, needs=()):
        """A command that takes `--device`."""
        backend = {"VISIONKERN_BACKEND": STAND_IN} if self.rehearsal else {}
        return Job(name, python(module, f"{arguments} {self.device}"), backend, skipped=absence(*needs))

    def each_family(self, name, parts="", but=()):
        return [
            self.job(f"{name} {family}", "benchmarks.device", f"{family} {parts or name}", needs)
            for family, needs in FAMILIES.items()
            if family not in but
        ]

    def kernels(self, name, flags):
        # The emulator would take minutes over most cases.
        cases = "append_kv add_norm --seconds 0.001" if self.rehearsal else f"{flags} --seconds 0.05"
        return self.job(name, "visionkern", f"bench {cases} --dtype bfloat16 --jsonl")

    def against_targets(self, names, flags=""):
        """The files are written side by side. The last job may take all the time that is left."""
        files = self.each_family("checkpoint", but=FAMILIES.keys() - names)
        self.run([*files, self.job("photos", "benchmarks.targets", "photos")], together=True)
        *first, last = (
            self.job(f"target {name}", "benchmarks.targets", f"{name} {flags}", FAMILIES.get(name, ()))
            for name in names
        )
        self.run([*first, replace(last, share=1)])

    def sanitized(self, name, tool, command):
        flags = f"--tool {tool} --error-exitcode 1 --report-api-errors no --launch-timeout 0"
        # torch's cache would make the tensors one allocation, inside which no access looks stray.
        uncached = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
        reason = "compute-sanitizer needs a real GPU" if self.rehearsal else None
        return Job(name, ["compute-sanitizer", *flags.split(), *command], uncached, 1, reason)


def targets(check):
    """each target for an H100, met or missed, beside the peers that need no compiling"""
    if check.built():
        check.against_targets(TARGETS)


def compiled(check):
    """those of Falcon and Florence-2 again, beside Falcon's own engine and compiled transformers"""
    if check.built():
        check.against_targets(COMPILED, "--compiled")


def smoke(check):
    """doctor, a prediction of each family against the CPU's, and the timings that have no target"""
    if not check.built():
        return
    check.run([check.job("doctor", "visionkern", "doctor"), *check.each_family("agreement")], together=True)
    timed = "florence-2", "falcon-perception", "detr"
    check.run([check.kernels("attention", "--quick"), *check.each_family("latency", but=timed)])


def tests(check):
    """the tests that are marked gpu, and compute-sanitizer"""
    if not check.built(emulator=True):  # they compare the GPU with it
        return
    doctor, pytest = python("visionkern", f"doctor {check.device}"), python("python_tests.gpu_check.marked")
    sanitizers = [
        check.sanitized("racecheck", "racecheck", doctor),
        check.sanitized("memcheck", "memcheck", doctor),
        check.sanitized(
            "bad indices", "memcheck", [*pytest, "python_tests/ops/test_cuda.py", "-k", "test_bad_"]
        ),
    ]
    check.run([*sanitizers, *job_for_each_file(check.runner, pytest)], together=True)


def job_for_each_file(runner, pytest):
    """A process for each file that has GPU tests: after one illegal access, CUDA fails every later call."""
    runner.run([Job("collect", [*pytest, "--collect-only", "-qq", "--continue-on-collection-errors"])])
    found = (each.get("figures", {}) for each in runner.records if each["job"] == "collect")
    files = next((each["files"] for each in found if "files" in each), {})
    return [
        Job(re.sub(r"^python_tests/|test_|\.py$", "", file), [*pytest, file, "--maxfail=10"], share=1)
        for file in sorted(files, key=files.get, reverse=True)
    ]


def throughput(check):
    """each family's throughput, profile by kernel and training step, and every kernel's time"""
    if not check.built():
        return
    check.run(check.each_family("checkpoint"), together=True)
    # On larger scenes torchvision loops over the classes, for seconds a batch.
    scenes = "--scene 300 3 --batch 2" if check.rehearsal else "--scene 10000 1 --scene 10000 80"
    check.run(
        [
            *check.each_family("throughput", "throughput profile"),
            *check.each_family("training", but=UNTRAINABLE),
            check.kernels("kernels", ""),
            check.job("nms", "benchmarks.nms", f"{scenes} --seconds 0.1"),
        ]
    )


STAGES = {stage.__name__: stage for stage in (targets, smoke, compiled, tests, throughput)}
