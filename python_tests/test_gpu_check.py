import ast
import json
import os
import re
import sys
import time
import zipfile
from dataclasses import replace
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest

from benchmarks import checkpoints, targets
from benchmarks.families import FAMILIES
from python_tests.gpu_check import ROOT, build, stages, wheels
from python_tests.gpu_check.runner import Job, Runner
from python_tests.gpu_check.table import table

PLAIN_IMAGE = "torch torchvision transformers tokenizers timm accelerate safetensors numpy pillow"
ITS_DEPENDENCIES = "filelock huggingface-hub packaging tqdm"
UNUSED_BY_THE_CHECK = r"apps/server/|decoding/(pdf|fonts)|video|export/"  # only an extra's feature needs them
GPU_FIXTURES = {"kernels", "backend", "cuda_kernels", "gpu", "real_gpu"}
PASSED = {"outcome": "passed", "seconds": 1, "note": ""}
CARRIED = re.findall(r"^\w.*", (ROOT / "python_tests/gpu_check/wheels.txt").read_text(), re.M)


def runner_in(folder, seconds=60, **environment):
    return Runner("stage", folder, seconds, environment, {"rehearsal": True})


def shell(name, script, **options):
    return Job(name, ["sh", "-c", script], **options)


def ends(runner):
    return {each["job"]: (each["outcome"], each["note"]) for each in runner.records if "outcome" in each}


def test_a_stage_goes_on_past_every_kind_of_failure(tmp_path):
    runner = runner_in(tmp_path)
    jobs = [
        shell("raises", "echo 'torch.AcceleratorError: illegal'; echo advice; exit 1"),
        shell("crashes", "kill -KILL $$"),
        Job("absent", ["no-such-program"]),
        shell("hangs", f"(sleep 1; touch {tmp_path}/orphan) & echo '{{\"ms\": 2}}'; sleep 99", share=0.005),
        shell("lacks", "exit 1", skipped="needs cv2"),
        shell("works", f"sleep 1; grep -c '\"ms\": 2' {runner.journal}"),
    ]
    assert not runner.run(jobs) and runner.run(jobs[-2:-1])
    found = ends(runner)
    assert found.pop("absent")[0] == found.pop("crashes")[0] == "FAILED"
    assert found == {
        "raises": ("FAILED", "torch.AcceleratorError: illegal"),
        "hangs": ("LATE", ""),
        "lacks": ("skipped", "needs cv2"),
        "works": ("passed", "1"),  # the record was in the file while the stage still ran
    }
    assert [json.loads(line) for line in runner.journal.read_text().splitlines()] == runner.records
    assert all(each["rehearsal"] for each in runner.records) and "[raises] advice" in runner.log.read_text()
    assert {path.name for path in tmp_path.iterdir()} == {"stage.jsonl", "stage.log"}


def test_a_stage_ends_at_its_deadline(tmp_path):
    runner, began = runner_in(tmp_path, 0.2), time.monotonic()
    assert not runner.run([shell("slow", "sleep 99", share=1), shell("next", "true")])
    assert ends(runner) == {"slow": ("LATE", ""), "next": ("LATE", "not started")}
    assert time.monotonic() - began < 20


def test_a_long_table_keeps_its_failures_in_under_100_lines(tmp_path):
    runner = runner_in(tmp_path)
    many = shell("many", 'for i in $(seq 300); do echo "{\\"ms\\": $i}"; done')
    runner.run([many, shell("wrong", f"echo {'x' * 500}; exit 1")])
    text = table(runner.records)
    lines = text.splitlines()
    assert len(lines) < 100 and len(text) < 12_000 and all(line.startswith("rehearsal") for line in lines)
    assert lines[0].endswith("ms=1") and lines[-2].split()[1:3] == ["wrong", "FAILED"]
    assert lines[-1].endswith("1 passed, 1 FAILED; 206 rows not shown")


def test_the_files_with_gpu_tests_are_found_and_each_has_its_own_process(tmp_path):
    files = {
        "crash": "@gpu\ndef test(): os._exit(3)",
        "good": "@gpu\ndef test(): pass\ndef test_cpu(): 1 / 0",
        "hub": "@gpu\n@pytest.mark.hub\ndef test(): pass",
        "no_peer": "@gpu\ndef test(): pytest.skip('needs cv2')",
        "cpu": "def test(): pass",
        "server": "import no_such_package\nport = 1",
        "server_too": "from test_server import port",
    }
    for name, code in files.items():
        (tmp_path / f"test_{name}.py").write_text(f"import os, pytest\ngpu = pytest.mark.gpu\n{code}")
    runner = runner_in(tmp_path, PYTHONPATH=os.pathsep.join(sys.path))
    there = [
        "sh",
        "-c",
        'cd "$0" && exec "$@"',
        str(tmp_path),
        *stages.python("python_tests.gpu_check.marked"),
    ]
    runner.run(stages.job_for_each_file(runner, [*there, "--import-mode=importlib"]), together=True)
    outcomes = {name: outcome for name, (outcome, _) in ends(runner).items()}
    assert outcomes == {"collect": "passed", "crash": "FAILED", "good": "passed", "no_peer": "skipped"}
    assert "need no_such_package" in table(runner.records) and "needs cv2" in table(runner.records)


def imported_by(path, seen):
    """The packages that loading a file imports, through the other files of the tests."""
    if path in seen or not path.exists():
        return set()
    seen.add(path)
    found = set()
    for node in ast.parse(path.read_text()).body:
        if isinstance(node, ast.Import):
            found |= {each.name.partition(".")[0] for each in node.names}
        elif isinstance(node, ast.ImportFrom):
            parts = (node.module or "").split(".")
            if not node.level and parts[0] != "python_tests":
                found.add(parts[0])
                continue
            base = (path.parents[node.level - 1] if node.level else ROOT).joinpath(*parts)
            for file in base, *(base / each.name for each in node.names):
                found |= imported_by(file.with_suffix(".py"), seen)
    return found


def test_the_check_imports_only_what_a_plain_image_and_the_wheels_have():
    def takes_a_gpu(path):
        signatures = re.findall(r"^def test\w*\(([^)]*)\)", path.read_text(), re.M)
        return GPU_FIXTURES & set(re.findall(r"\w+", " ".join(signatures)))

    files, seen = list(filter(takes_a_gpu, ROOT.glob("python_tests/**/test_*.py"))), set()
    needed = set().union(*(imported_by(path, seen) for path in [*files, ROOT / "python_tests/conftest.py"]))
    package = [
        x for x in ROOT.glob("src/**/*.py") if not re.search(UNUSED_BY_THE_CHECK, str(x.relative_to(ROOT)))
    ]
    timed = [
        ROOT / f"benchmarks/{x}.py" for x in ("checkpoints", "device", "falcon", "models", "nms", "targets")
    ]
    needed |= set().union(*(imported_by(path, set(package) - {path}) for path in [*package, *timed]))
    assert len(files) > 30 and {"falcon_perception", "skimage", "scipy"} <= needed
    there = {*f"{PLAIN_IMAGE} {ITS_DEPENDENCIES}".split(), *(re.split("[>=]", line)[0] for line in CARRIED)}
    owners = packages_distributions()
    lacking = {
        module
        for module in needed - sys.stdlib_module_names - {"visionkern", "benchmarks"}
        if not there & {name.lower().replace("_", "-") for name in owners[module]}
    }
    assert not lacking


def test_the_wheels_have_the_projects_versions():
    project, bounded = (ROOT / "pyproject.toml").read_text(), [line for line in CARRIED if "=" in line]
    assert bounded and [line for line in bounded if f'"{line}"' not in project] == []


def test_every_family_is_checked():
    assert list(stages.FAMILIES) == list(FAMILIES)
    assert {*stages.TARGETS, "photos"} == targets.PARTS.keys()
    assert set(stages.COMPILED) == {each.family for each in targets.MODEL_TARGETS if each.compiled_peer}


@pytest.mark.parametrize("absent", [False, True])
def test_a_target_is_met_or_missed_and_a_peer_that_cannot_run_is_skipped(
    monkeypatch, detr_peer, tmp_path, absent
):
    monkeypatch.setattr(checkpoints, "FOLDER", tmp_path)
    monkeypatch.setattr("benchmarks.timing._REST", 0)
    monkeypatch.setattr("visionkern.ops.backend.strict", False)  # so that it is restored after the load
    photos_seen = []

    def theirs(*_):
        __import__("no_such_peer" if absent else "os")
        return lambda photos: photos_seen.extend(map(Path.read_bytes, photos)) or [7] * len(photos)

    tiny = replace(
        FAMILIES["detr"], checkpoint=lambda: detr_peer[0], dtype="float32", options={"image_size": 32}
    )
    monkeypatch.setitem(FAMILIES, "detr", tiny)
    sizes = (40, 32), (32, 40)
    works = [
        targets.Work("alone", "ms", 2, 1e9, sizes=sizes),
        targets.Work("many", "images/s", 4, 1e9, 1e9, sizes),
    ]
    rows = list(targets.Targets("detr", "boxes", works, lambda _: {}, "it", theirs=theirs).rows("cpu", False))
    assert [row.get("verdict") for row in rows] == ["met", "missed", None, None if absent else "missed"]
    records = [{"job": "a", "rehearsal": False} | x for x in (*({"figures": x} for x in rows), PASSED)]
    assert table(records).endswith(f"targets: 1 met, {2 - absent} missed")
    if absent:
        assert "skipped many by it: needs no_such_peer" in table(records)
    else:
        assert len(set(photos_seen[:8])) == 8 and len(set(photos_seen[8:])) == 16 and rows[2]["boxes"] == 7


def test_only_the_wheels_that_python_lacks_are_unpacked(tmp_path):
    for name in "numpy", "not_installed":
        with zipfile.ZipFile(tmp_path / f"{name}-1.0-py3-none-any.whl", "w") as wheel:
            wheel.writestr(f"{name}.py", "")
    assert wheels.unpack_missing(tmp_path, tmp_path / "site") == ["not_installed"]
    assert [path.name for path in (tmp_path / "site").iterdir()] == ["not_installed.py"]


def test_a_build_is_stale_after_an_edit_or_with_other_options_and_not_after_a_copy(tmp_path):
    (source := tmp_path / "csrc/ops/cuda.cu").parent.mkdir(parents=True)
    digests = []
    for text, options in ("a", {}), ("a", {}), ("b", {}), ("b", {"VISIONKERN_EMULATOR": "ON"}):
        source.write_text(text)
        digests.append(build.digest(tmp_path, options))
    assert digests[0] == digests[1] and len(set(digests)) == 3
