import json
import shlex
import subprocess
import sys
import warnings
from pathlib import Path
from unittest import mock

import pytest
import torch
from PIL import Image

import visionkern as vk
from visionkern.apps import cli
from visionkern.apps.cli import main
from visionkern.models.load import build
from visionkern.ops.registry import names_on


def test_run_prints_what_predict_gives(run, florence, florence_peer):
    options = "--task segment --prompt 猫 --prompt dog --max-new-tokens 20 --num-beams 2 --image-size 96x64"
    status, out, _ = run("run", "cat.png", "--model", florence_peer[0], *options.split(), "--out", "a/b")
    wanted = florence.predict(
        "cat.png", ["猫", "dog"], task="segment", max_new_tokens=20, num_beams=2, image_size=(96, 64)
    )
    assert (status, vk.Result.from_dict(json.loads(out))) == (0, wanted)
    assert Image.open("a/b/cat.png").tobytes() == wanted.plot().tobytes()


@pytest.mark.parametrize(
    ("variant", "flags", "options"),
    [
        (
            "perception",
            "--task segment --prompt cat --mask-threshold 0.6 --canvas fitted --pool-image --memory 1e6",
            {
                "task": "segment",
                "prompt": "cat",
                "mask_threshold": 0.6,
                "canvas": "fitted",
                "pool_image": True,
            },
        ),
        ("ocr", "--kind table --min-image-size 60", {"kind": "table", "min_image_size": 60}),
    ],
)
def test_run_takes_falcons_options(run, falcon_peers, variant, flags, options):
    folder, small = falcon_peers[variant][0], "--image-size 64 --max-new-tokens 8 --out out"
    status, out, _ = run("run", "cat.png", "--model", folder, *f"{flags} {small}".split())
    wanted = vk.load(folder).predict("cat.png", image_size=64, max_new_tokens=8, **options)
    assert (status, vk.Result.from_dict(json.loads(out))) == (0, wanted) and Path("out/cat.png").exists()


@pytest.mark.parametrize("official", [False, True])
def test_run_takes_both_of_yolo_worlds_formats(run, ultralytics, yolo_files, clip_folder, official):
    path = ultralytics.to_official(yolo_files[2], "official.pth", clip_folder) if official else yolo_files[2]
    flags = "--prompt dog --prompt 猫 --threshold 0.01 --max-detections 9 --background --embeddings --out out"
    status, out, _ = run("run", "cat.png", "--model", path, "--text-encoder", clip_folder, *flags.split())
    options = {"threshold": 0.01, "max_detections": 9, "background": True, "embeddings": True}
    wanted = vk.load(yolo_files[2], text_encoder=clip_folder).predict("cat.png", ["dog", "猫"], **options)
    assert (status, vk.Result.from_dict(json.loads(out))) == (0, wanted)
    assert len(wanted.boxes) == 9 and Path("out/cat.png").exists()


def test_bad_images_get_a_line_each_and_the_rest_are_done(run, detr_peer):
    Path("empty.jpg").touch()
    Path("cut.png").write_bytes(Path("cat.png").read_bytes()[:5000])
    names = ["empty.jpg", "cut.png", "new\nline.jpg", "cat.png"]
    status, out, err = run("run", *names, "--model", detr_peer[0], "--out", "out")
    lines = [json.loads(line) for line in out.splitlines()]
    assert status == 1 and [line["source"] for line in lines] == names
    assert [line["boxes"] is None for line in lines] == [True, True, True, False]
    assert len(err) == 4 and err[0] == "error: empty.jpg: the file is empty" and "truncated" in err[1]
    assert [path.name for path in Path("out").iterdir()] == ["cat.png"]


def test_pictures_overwrite_neither_inputs_nor_each_other(run, detr_peer, photos):
    photos[2].save("cat.jpg")
    before = Path("cat.png").read_bytes()
    assert run("run", "cat.jpg", "cat.png", "--model", detr_peer[0], "--out", ".")[0] == 0
    assert Path("cat.png").read_bytes() == before
    assert [Image.open(f"cat-{n}.png").size for n in (2, 3)] == [photos[2].size, photos[1].size]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--model ./nowhere", "no such folder"),
        ("--model detr-resnet50", "did you mean 'detr-resnet-50'"),
        ("--task detcet", "did you mean 'detect'"),
        ("--prompt cat,dog", "each name apart"),
        ("--out seen.mp4", "cat.png is no video"),
        ("--out found.json", "the JSON is on stdout"),
        ("--tile 8", "tile must be"),
        ("--every 0", "every must be"),
        ("--task caption", "DETR has no task"),
        ("--num-beams 2", "no option 'num_beams'"),
        ("--out cat.png/", "cannot be made a folder"),
    ],
)
def test_a_mistake_gets_one_line(run, detr_peer, arguments, message):
    status, out, err = run("run", "cat.png", "--model", detr_peer[0], *arguments.split())
    assert (status, out, len(err)) == (1, "", 1) and message in err[0]


@pytest.mark.parametrize(
    "command", ["run cat.png", "eval val.json", "label cat.png --out x.jsonl", "serve --port 0"]
)
def test_quantize_reaches_load(run, yolo_files, command):
    image = {"id": 1, "file_name": "cat.png", "width": 451, "height": 300}
    box = {"id": 1, "image_id": 1, "category_id": 1, "bbox": [1, 1, 9, 9]}
    content = {"images": [image], "annotations": [box], "categories": [{"id": 1, "name": "cat"}]}
    Path("val.json").write_text(json.dumps(content))
    status, out, err = run(*command.split(), "--model", yolo_files[2], "--quantize", "float16")
    assert (status, out, len(err)) == (1, "", 1) and "is for Florence-2" in err[0]


@pytest.mark.parametrize(
    ("arguments", "meant"),
    [
        ("rnu", "run"),
        ("run x --promt a", "--prompt"),
        ("run x --conf=1", "--threshold"),
        ("run x --dtype flaot32", "float32"),
    ],
)
def test_a_mistyped_word_suggests_the_nearest(arguments, meant, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(arguments.split())
    assert f"did you mean {meant!r}" in (said := capsys.readouterr().err) and said.count("\n") == 1


@pytest.mark.parametrize("command", cli._COMMANDS)
def test_help_ends_with_examples_that_parse(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([command, "--help"])
    examples = capsys.readouterr().out.split("examples:\n")[1].splitlines()
    with mock.patch.object(cli._COMMANDS[command], "main", return_value=7):
        assert {main(shlex.split(line)[1:]) for line in examples} == {7}


def test_a_warning_gets_one_line(run, detr_peer):
    def warning_load(*args, **options):
        warnings.warn("two\nlines", stacklevel=1)
        return build(*args, **options)

    with mock.patch("visionkern.apps.options.build", warning_load):
        err = run("run", "cat.png", "--model", detr_peer[0])[2]
    assert len(err) == 2 and err[0] == r"warning: two\nlines"


def test_running_out_of_memory_gets_one_line(run, monkeypatch):
    monkeypatch.setattr("visionkern.apps.options.identify", lambda *_, **__: torch.empty(1 << 58))
    status, _, err = run("run", "cat.png")
    assert (status, len(err)) == (1, 1) and "out of memory" in err[0]


def test_the_program_starts_without_the_peers_or_the_compiler(run, florence_peer):
    command = [sys.executable, "-X", "importtime", "-m", "visionkern", "run", "cat.png", "gone.png"]
    done = subprocess.run(
        [*command, "--model", florence_peer[0], "--device", "cpu", "--max-new-tokens", "3"],
        capture_output=True,
        text=True,
    )
    assert done.returncode == 1 and len(done.stdout.splitlines()) == 2
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "torch" in imported and not imported & {"transformers", "torchvision", "torch._dynamo"}


def test_bench(run):
    status, out, _ = run("bench", "add_norm", "--seconds", "0.01", "--json")
    timings = json.loads(out)["timings"]
    assert status == 0 and [timing["dtype"] for timing in timings] == ["float32", "bfloat16"]
    assert timings[0]["ratio"] == pytest.approx(timings[0]["peer_ms"] / timings[0]["ours_ms"])


def test_bench_names_a_device_that_it_cannot_use(run):
    status, out, err = run("bench", "--device", "cuda:99")
    assert (status, out, len(err)) == (1, "", 1) and "'cuda:99' cannot be used" in err[0]


def test_doctor_checks_every_kernel(run):
    status, out, _ = run("doctor", "--device", "cpu")
    assert [line.split()[0] for line in out.splitlines() if line.endswith(" ok")] == names_on("cpu")
    assert status == 0 and out.endswith("all is well\n")
