import json
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest
import torch
from PIL import Image

from python_tests.bench.samples import row
from visionkern.apps import bench, bench_rows
from visionkern.bench.choose import cases_by_op
from visionkern.bench.saved import Run, read_run
from visionkern.ops.cases import Timed

STEADY = [1] * 10


@pytest.fixture
def save(machine, run):
    def save(name, rows, **changes):
        Path(name).write_text(Run(replace(machine, **changes), rows).to_json())

    save("old.json", [row(1, STEADY, STEADY), row(2, STEADY, STEADY)])
    return save


def test_own_shapes_are_timed_saved_and_drawn(run, machine):
    line = (
        "window --shape 9x9x2x8,window=4 --shape 2x4x4x1x8 --dtype float32 --out a/run.json --roofline a.png"
    )
    status, out, _ = run(f"{line} --json")
    saved = read_run(Path("a/run.json"))
    assert status == 0 and json.loads(out) == json.loads(saved.to_json()) and saved.machine == machine
    assert [x.shape for x in saved.timings] == ["9x9x2x8,window=4", "2x4x4x1x8"]
    assert saved.timings[0].flops == 4 * (4 * 16**2 + 4 * 4**2 + 1) * 2 * 8  # whole, edge and corner windows
    colours = {colour for _, colour in Image.open("a.png").convert("RGB").getcolors(1 << 20)}
    assert (0x25, 0x63, 0xEB) in colours and (0xD9, 0x77, 0x06) not in colours  # float32's, and no other
    before = Path("a/run.json").read_bytes()
    status, out, err = run(line)
    assert (status, out, Path("a/run.json").read_bytes()) == (1, "", before) and "--overwrite" in err
    assert run("add_norm --shape 3x8 --out a/run.json --roofline a.svg --overwrite")[0] == 0
    assert [x.dtype for x in read_run(Path("a/run.json")).timings] == ["float32", "bfloat16"]
    assert "add_norm 3x8" in Path("a.svg").read_text()


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("windw_attention", "did you mean window_attention?"),
        ("qqq", "there are window_attention"),
        ("max_pool", "has no timed case"),
        ("gemm --quick", "gemm has no quick case"),
        ("--shape 4x4", "--shape needs an op"),
        ("attention --shape 4x4", "could be window_attention, channel_attention"),
        ("gemm --shape 4x4", "it has 2 sizes. Its shape is rows x inputs x outputs, activation=none"),
        ("gemm --shape 4x0x4", "inputs must be a whole number from 1"),
        ("gemm --shape 4x4x4,bias=1", "no axis or option 'bias'"),
        ("window --shape 4x4x1x512", "1 to 256, not 512. Its shape is"),
        ("gemm --shape 9000000x9000000x8", "needs at least 324,000"),
        ("--prompt cat", "--prompt needs --model"),
        ("--tolerance 0.2", "--tolerance needs --compare"),
        ("--compare old.json --tolerance 10", "such as 0.1 for 10%"),
        ("--compare absent.json", "absent.json: No such file"),
        ("add_norm --compare old.json", "no row of this run is in old.json"),
        ("--compare old.json --out old.json --overwrite", "would replace the input"),
        ("--out old.json/a.json", "cannot be made a folder"),
        ("--out a.png", "must end in .json"),
        ("--roofline a.jpg", "must end in .png, .svg, .pdf"),
        ("--load old.json --dtype float32", "--dtype does not go with --load"),
    ],
)
def test_a_mistake_is_named_before_anything_is_timed(run, save, line, said):
    status, out, err = run(line)
    assert (status, out, err.count("\n")) == (1, "", 1) and said in err


def test_the_list_has_each_ops_axes(run):
    assert run("--list gemm")[1].split()[:6] == ["gemm", "rows", "x", "inputs", "x", "outputs,"]
    assert run("--list")[1].splitlines()[::2] == [f"{op:<27} {x.axes}" for op, x in cases_by_op().items()]


def test_a_row_names_its_peer_and_quick_takes_one_case(run):
    *_, heading, line = run("paged --shape 1x20x1x8 --dtype float16")[1].splitlines()
    assert heading.split()[3:6] == ["ours", "ms", "spread"] and line.endswith(", unpaged")
    with mock.patch.object(bench, "time_case", return_value=row(1, STEADY, STEADY)) as timed:
        assert run("window --quick")[0] == 0
    assert [(x.args[0].name, x.args[1]) for x in timed.mock_calls] == [
        ("window_attention 48x48x16x32", "float32")
    ]


def test_a_case_that_fails_hides_no_other(run, monkeypatch):
    def build(dtype, rows, columns):
        raise torch.OutOfMemoryError("no room\nadvice")

    cases = [Timed(build, "9x9", op="large"), cases_by_op()["add_norm"].at("4x8")]
    monkeypatch.setattr(bench_rows, "timed_cases", lambda device: cases)
    status, out, err = run("--dtype float32 --jsonl")
    described, timing = map(json.loads, out.splitlines())
    assert (status, described["gb_per_s"], timing["op"]) == (1, 3, "add_norm")
    assert err == "large 9x9 FAILED in float32: no room\n"


def test_a_models_shapes_come_with_their_calls_and_shares(run, detr_peer):
    status, out, _ = run(f"hybrid --model {detr_peer[0]} --image-size 64 --json")
    found, config = json.loads(out), detr_peer[1].config
    calls = sum(x["calls"] for x in found["timings"])
    assert status == 0 and calls == config.encoder_layers + 2 * config.decoder_layers
    assert 0 < sum(x["share"] for x in found["timings"]) < 1
    assert "visionkern::max_pool" in {x["op"] for x in found["untimed"]}
    assert "there is nothing to time" in run(f"window --model {detr_peer[0]} --image-size 64")[2]


def test_two_files_are_compared(run, save):
    save("new.json", [row(2, [2] * 10, STEADY), row(3, STEADY, STEADY)], threads=4, processor="Another")
    status, out, err = run("--compare old.json --load new.json")
    assert status == 1 and out.splitlines()[-3:] == [
        "only in old.json: gemm 1x8x8 float32",
        "only in new.json: gemm 3x8x8 float32",
        "1 slower, 0 faster, 0 same",
    ]
    assert "processor: Some CPU, now Another; threads: 2, now 4" in err
    status, out, err = run("--compare new.json --load old.json --json")
    assert (status, len(json.loads(out)["timings"])) == (0, 2) and err.endswith(
        "0 slower, 1 faster, 0 same\n"
    )
    assert run("--compare old.json --load old.json")[::2] == (0, "")
    save("noisy.json", [row(1, range(1, 11), STEADY)])
    assert "noise would hide a large slowdown in 1 of" in run("--compare old.json --load noisy.json")[2]


@pytest.mark.parametrize(("again", "status"), [([1], 0), ([2, 1], 0), ([2, 2], 1)])
def test_a_files_rows_are_timed_and_a_slower_one_must_stay_so(run, save, again, status):
    timings = [row(1, STEADY, STEADY), *(row(2, [ms] * 10, STEADY) for ms in (2, *again))]
    with mock.patch.object(bench, "time_case", side_effect=timings) as timed:
        assert run("--compare old.json")[0] == status
    assert [x.args[0].shape for x in timed.mock_calls] == [x.shape for x in timings]


def test_the_first_releases_output_and_what_a_shell_saves_are_read(run):
    machine = {
        "architecture": "x86_64",
        "backend": "avx2",
        "threads": 2,
        "torch": "2.9",
        "visionkern": "0.1.0",
    }
    machine |= {"gflops": {"float32": 90}, "gb_per_s": 9, "device": "cpu"}
    timing = {"op": "add_norm", "shape": "590x768", "dtype": "float32", "peer": "add + layer_norm"}
    timing |= {"ours_ms": 1, "peer_ms": 2, "ratio": 2, "floor_ms": 0.5, "ceiling_share": 0.5}
    Path("a.json").write_text(json.dumps({"machine": machine, "timings": [timing]}))
    Path("b.jsonl").write_text(
        f"{json.dumps(machine)}\r\n{json.dumps(timing | {'ours_ms': 2})}\r\n", "utf-16"
    )
    assert [run(f"--compare a.json --load {name}")[0] for name in ("a.json", "b.jsonl")] == [0, 1]
    assert "no timing has the FLOPs" in run("--load a.json --roofline a.png")[2]


@pytest.mark.parametrize(
    ("change", "said"),
    [
        (lambda text: text[:200], "not JSON"),
        (lambda text: "", "not JSON"),
        (lambda text: "[1, 2]", "must be an object with 'machine'"),
        (lambda text: text.replace('"ours_ms": 1.0', '"ours_ms": NaN'), "timing 1: ours_ms must be a finite"),
        (lambda text: text.replace("        1.0,", "0,"), "timing 1: each of turns_ms must be above 0"),
        (lambda text: text.replace('"dtype": "float32"', '"dtype": "int8"'), "dtype must be one of"),
    ],
)
def test_a_damaged_file_is_named(run, save, change, said):
    Path("bad.json").write_text(change(Path("old.json").read_text()))
    status, _, err = run("--compare bad.json")
    assert status == 1 and err.startswith("error: bad.json: ") and said in err
