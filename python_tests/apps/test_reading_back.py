"""`eval` reads all that `run` and `label` write, as labels and as predictions."""

import json
from pathlib import Path
from unittest import mock

import pytest
import torch

from visionkern import Masks, Result
from visionkern.apps.cli import main
from visionkern.data.caption_lists import read_captions
from visionkern.models.detr.predictor import DetrPredictor

BOXES = torch.tensor([[4.0, 4, 24, 20], [30, 10, 60, 40]])
QUADS = BOXES[:, [0, 1, 2, 1, 2, 3, 0, 3]].view(2, 4, 2)
FOUND = {"boxes": BOXES, "scores": torch.tensor([0.9, 0.8]), "labels": ["cat", "dog"]}
MASKS = Masks.from_polygons(QUADS[:, None], (64, 48))


@pytest.fixture
def run(capsys, tmp_path, monkeypatch, photos, detr_peer):
    """Runs a command beside namesakes and a file of two pages. Its model always gives `answer`."""
    monkeypatch.chdir(tmp_path)
    first, second, third = (photo.resize((64, 48)) for photo in photos)
    Path("photos/more").mkdir(parents=True)
    first.save("photos/a.png")
    second.save("photos/more/a.png")
    third.save("photos/more/scan 1.tiff", save_all=True, append_images=[first.copy()])

    def run(*arguments, answer=None):
        model = [] if answer is None else ["--model", detr_peer[0], "--image-size", 32]
        with mock.patch.object(DetrPredictor, "_finish", lambda *_: Result(**answer)):
            status = main([*map(str, (*arguments, *model))])
        out, err = capsys.readouterr()
        assert status == 0 and "not scored" not in err, err
        return out

    return run


@pytest.mark.parametrize(
    ("answer", "metric", "figure", "perfect"),
    [
        (FOUND, "box", "mAP", 1),
        (FOUND | {"labels": ["", ""]}, "f1", "F1", 1),
        (FOUND | {"masks": MASKS}, "mask", "mAP", 1),
        (FOUND | {"quads": QUADS}, "box", "mAP", 1),
        (FOUND | {"quads": QUADS, "texts": ["a", "b"], "text": "a\nb"}, "ocr", "CER", 0),
        ({"text": "a page"}, "ocr", "CER", 0),
    ],
)
def test_what_label_writes_scores_perfectly_on_itself(run, answer, metric, figure, perfect):
    for out in "out.json", "out.jsonl":
        run("label", "photos", "--out", out, answer=answer)
    for file in "out.json", "out.jsonl":
        figures = json.loads(run("eval", "out.json", "--metric", metric, "--predictions", file))
        assert figures[figure] == pytest.approx(perfect)


def test_a_models_captions_can_be_labelled(run):
    for out in "out.json", "out.jsonl":
        run("label", "photos/a.png", "photos/more/a.png", "--out", out, answer={"text": "a cat"})
        found = [(x.path.resolve(), x.caption) for x in read_captions(Path(out), Path("photos"))]
        assert found == [(Path(f"photos/{name}").resolve(), "a cat") for name in ("a.png", "more/a.png")]


def test_every_output_scores_alike_on_labels_with_other_ids(run):
    names = "more/a.png", "a.png"
    content = {
        "images": [{"id": i, "file_name": x, "width": 64, "height": 48} for i, x in enumerate(names, 1)],
        "categories": [{"id": 1, "name": "dog"}, {"id": 2, "name": "cat"}],
        "annotations": [{"id": 1, "image_id": 2, "category_id": 1, "bbox": [30, 10, 30, 30]}],
    }
    Path("photos/val.json").write_text(json.dumps(content))
    wanted, images = run("eval", "photos", "--save", "saved", answer=FOUND), [f"photos/{x}" for x in names]
    assert json.loads(wanted)["mAP"] == pytest.approx(0.5)
    Path("printed").write_text(run("run", *images, answer=FOUND))
    for out in "out.json", "out.jsonl":
        run("label", *reversed(images), "--out", out, answer=FOUND)
    Path("captions.csv").write_text("image,caption\na.png,a dog\na.png,the dog\nmore/a.png,a cat and a dog\n")
    asked = "--captions", "captions.csv", "--clip", "none", "--out", "asked.json"
    run("label", "photos", *asked, answer=FOUND)
    for file in "saved", "printed", "out.json", "out.jsonl", "asked.json":
        assert run("eval", "photos", "--predictions", file) == wanted
    itself = "eval", "asked.json", "--images", "photos", "--predictions", "asked.json", "--metric", "cmap"
    assert json.loads(run(*itself)) == {"CMAP50": 1}
