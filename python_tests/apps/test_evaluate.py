import json
from pathlib import Path

import pytest

import visionkern as vk

SMALL = ["--image-size", "64"]


def write(boxes=([10, 10, 30, 30],), name="cat", image=(), annotation=()):
    shared = {"image_id": 1, "category_id": 1, "segmentation": [[10, 10, 40, 10, 40, 40]], **dict(annotation)}
    content = {
        "images": [{"id": 1, "file_name": "cat.png", "width": 90, "height": 60, **dict(image)}],
        "categories": [{"id": 1, "name": name}],
        "annotations": [{"id": i, "bbox": box, **shared} for i, box in enumerate(boxes)],
    }
    Path("val.json").write_text(json.dumps(content))


@pytest.fixture
def run(run, photos):
    """With a smaller cat.png, and val.json."""
    photos[1].resize((90, 60)).save("cat.png")
    write()
    return run


def test_a_model_its_saved_file_and_runs_lines_score_alike(run, detr_peer):
    best = vk.load(detr_peer[0]).predict("cat.png", threshold=0, image_size=64)
    (x1, y1, x2, y2), name = best.boxes[0].tolist(), best.labels[0]
    write([[x1, y1, x2 - x1, y2 - y1]], name)
    status, out, err = run("eval", ".", "--model", detr_peer[0], "--save", "new/saved.jsonl", *SMALL)
    assert (status, json.loads(out)[f"AP/{name}"], err[0][:5]) == (0, pytest.approx(1), "[1/1,")
    printed = run("run", "cat.png", "--model", detr_peer[0], "--prompt", name, "--threshold", 0, *SMALL)[1]
    Path("run.jsonl").write_text(printed)
    for file in "new/saved.jsonl", "run.jsonl":
        assert run("eval", "val.json", "--predictions", file) == (0, out, [])


@pytest.mark.parametrize("family", ["florence", "falcon"])
@pytest.mark.parametrize("metric", vk.metrics.METRICS)
def test_each_metric_runs_a_generating_model_and_rereads_its_file(
    run, florence_peer, falcon_peers, family, metric
):
    if metric in ("referring", "pbench", "saco"):
        write(image={"caption": "the cat"})
    else:
        write(image={"neg_category_ids": []}, annotation={"text": "cat"})
    variant = "ocr" if metric == "ocr" else "perception"
    model = florence_peer[0] if family == "florence" else falcon_peers[variant][0]
    command = "eval", "val.json", "--metric", metric
    status, out, err = run(*command, "--model", model, "--max-new-tokens", 8, "--save", "saved", *SMALL)
    assert status == 0, err
    assert json.loads(out).keys() & {"mAP", "CMAP50", "R@1/any", "accuracy", "F1", "macro_F1", "CER"}
    assert run(*command, "--predictions", "saved")[:2] == (0, out)


def test_keep_going_counts_what_failed(run, detr_peer):
    write(name=vk.load(detr_peer[0]).module.config.labels[1], image={"file_name": "gone.png"})
    assert "gone.png is missing" in run("eval", ".", "--model", detr_peer[0])[2][0]
    status, out, err = run("eval", ".", "--model", detr_peer[0], "--keep-going", "--save", "saved")
    assert (status, json.loads(out)["failed"], err[0][:24]) == (0, 1, "error: image 1: gone.png")
    assert "--keep-going" in run("eval", ".", "--predictions", "saved")[2][0]
    assert run("eval", ".", "--predictions", "saved", "--keep-going")[:2] == (0, out)


def test_each_bad_annotation_gets_a_line_before_a_model_is_loaded(run):
    write([[0, 0, -1, 1], [500, 0, 1, 1]])
    status, out, err = run("eval", "val.json", "--model", "./absent")
    assert (status, out, err[0]) == (1, "", "error: val.json has 2 problems:")
    assert [line[:15] for line in err[1:]] == ["  annotation 0:", "  annotation 1:"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("val.json --model DETR --save saved", "this DETR has no class 'unicorn'"),
        ("val.json --model DETR --metric cmap", "DETR has no task 'ground'"),
        ("val.json --model DETR --save val.json", "val.json exists"),
        ("val.json --model DETR --limit 0", "--limit must be 1 or more"),
        ("val.json --predictions saved --threshold 0", "--threshold needs --model"),
        ("val.json --predictions saved --quantize int8", "--quantize needs --model"),
        ("test.json --model DETR", "test.json: No such file"),
    ],
)
def test_a_mistake_gets_one_line(run, detr_peer, arguments, message):
    write(name="unicorn")
    status, out, (line,) = run("eval", *(detr_peer[0] if a == "DETR" else a for a in arguments.split()))
    assert (status, out, message in line, Path("saved").exists()) == (1, "", True, False)
