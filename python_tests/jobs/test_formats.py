"""What `visionkern label` writes, and who can open it."""

import errno
import json
import os
from contextlib import closing
from pathlib import Path
from unittest import mock

import pytest
import supervision
import torch
from PIL import Image
from pycocotools.coco import COCO

import visionkern as vk
from visionkern.apps.cli import main
from visionkern.data.annotations import read_dataset
from visionkern.data.coco import mask_of
from visionkern.data.inputs import File, Item
from visionkern.data.reader import Reader

from .files import lines, write_video


def test_lines_are_the_models_results(label, yolo, yolo_files):
    counts, model = label("photos", "--out", "out.jsonl", *yolo), vk.load(yolo_files[2])
    assert counts == {"images": 3, "boxes": 15, "failed": 0}
    for line in lines("out.jsonl"):
        alone = model.predict(line["source"], image_size=96, threshold=0.02, max_detections=5)
        assert vk.Result.from_dict(line) == alone


def test_coco_with_masks_opens_in_pycocotools_and_here(label, falcon_peers):
    falcon = "--model", falcon_peers["perception"][0], "--image-size", 96, "--max-new-tokens", 24
    for out in "out.json", "out.jsonl":
        label("photos", "--out", out, *falcon, "--task", "segment", "--prompt", "dog", "--prompt", "cat")
    coco, results = COCO("out.json"), [vk.Result.from_dict(line) for line in lines("out.jsonl")]
    assert [x["name"] for x in coco.cats.values()] == ["dog", "cat"] and coco.anns
    for entry in coco.anns.values():
        result, mask = results[entry["image_id"] - 1], torch.from_numpy(coco.annToMask(entry)).bool()
        place = result.scores.tolist().index(entry["score"])
        assert torch.equal(mask, result.masks[place]) and entry["area"] == mask.sum()
        assert coco.cats[entry["category_id"]]["name"] == result.labels[place]
        detections = result.to_supervision()
        assert torch.equal(torch.from_numpy(detections.mask[place]), mask)
    samples = read_dataset("out.json", "photos").samples
    assert len(samples) == 3 and all(x.model_labelled and x.path.is_file() for x in samples)


def test_captions_are_coco_captions_and_no_yolo_files(label, florence_peer):
    florence = "--model", florence_peer[0], "--image-size", 64, "--max-new-tokens", 4, "--task", "caption"
    label("photos", "--out", "out.json", *florence)
    assert [isinstance(x["caption"], str) for x in COCO("out.json").anns.values()] == [True] * 3
    assert "no boxes" in label("photos", "--out", "yolo", *florence, status=1)


def test_yolo_files_open_in_ultralytics_and_supervision(label, yolo, ultralytics, folder):
    write_video("clip.mp4", 6)
    Image.open("photos/a.png").save("photos/b.gif")
    for out in "set", "out.json":
        label("photos", "clip.mp4", "--every", 5, "--out", out, *yolo)
    coco = COCO("out.json")
    names, loaded = ultralytics.dataset(folder / "set/data.yaml")
    assert names == [x["name"] for x in coco.cats.values()] and len(loaded) == len(coco.imgs) == 6
    expected = sorted([x["category_id"] - 1, *x["bbox"]] for x in coco.anns.values())
    torch.testing.assert_close(
        torch.tensor(expected).sort(0).values, torch.cat(loaded).sort(0).values, atol=0.02, rtol=0
    )
    assert all(Image.open(x["file_name"]).size == (x["width"], x["height"]) for x in coco.imgs.values())
    theirs = supervision.DetectionDataset.from_yolo("set/images", "set/labels", "set/data.yaml")
    assert theirs.classes == names and sum(len(found) for *_, found in theirs) > 0
    splits = [vk.metrics.read_dataset("set", split=split).samples for split in ("train", "val")]
    assert sorted(sum("clip" in x.id for x in samples) for samples in splits) == [0, 2] and all(splits)
    assert sum(len(x.instances) for samples in splits for x in samples) == len(expected)


def test_yolo_files_have_polygons_where_there_are_masks_and_one_video_is_split_by_time(label, falcon_peers):
    write_video("clip.mp4", 3)
    falcon = "--model", falcon_peers["perception"][0], "--image-size", 64, "--max-new-tokens", 7
    falcon += "--mask-threshold", 0.01
    for out in "set", "out.json":
        label("clip.mp4", "--task", "segment", "--prompt", "cat", "--out", out, *falcon)
    training, validation = (vk.metrics.read_dataset("set", split=split).samples for split in ("train", "val"))
    assert [x.path.name for x in validation] == ["clip.000002.jpg"] and "flatters" in Path(
        "set/data.yaml"
    ).read_text()
    ours, wanted = (
        [(x, each.size) for each in samples for x in each.instances]
        for samples in (training + validation, vk.metrics.read_dataset("out.json").samples)
    )
    pairs = [
        [mask_of(x.segmentation, size) for x, size in pair]
        for pair in zip(ours, wanted, strict=True)
        if pair[1][0].area
    ]
    assert pairs and all(vk.metrics.mask_iou([a], [b]) > 0.9 for a, b in pairs)


def test_ocr_reads_each_page(label, falcon_peers, photos):
    for name in "scan.pdf", "scan.tiff":
        photos[0].copy().save(name, save_all=True, append_images=[photos[1].copy()])
    ocr = "--model", falcon_peers["ocr"][0], "--image-size", 96, "--max-new-tokens", 4
    label("scan.pdf", "scan.tiff", "--out", "out.jsonl", "--dpi", 144, *ocr)
    found = lines("out.jsonl")
    assert [(x["source"][5:], x["page"]) for x in found] == [("pdf", 1), ("pdf", 2), ("tiff", 1), ("tiff", 2)]
    assert found[1]["size"] == [2 * side for side in photos[1].size]
    alone = vk.load(falcon_peers["ocr"][0]).predict(photos[1], image_size=96, max_new_tokens=4)
    assert found[3]["text"] == alone.text


def test_frames_have_times_and_previews(label, yolo):
    write_video("clip.mp4", 7)
    label("clip.mp4", "--every", 3, "--out", "out.jsonl", "--previews", "seen", *yolo)
    assert [(x["frame"], x["time"]) for x in lines("out.jsonl")] == [(0, 0), (3, 0.3), (6, 0.6)]
    assert [Image.open(x).size for x in Path("seen").iterdir()] == [(64, 48)] * 3


def test_answers_that_were_cut_off_are_marked_in_every_format(label, florence_peer):
    florence = "--model", florence_peer[0], "--image-size", 64, "--max-new-tokens", 2
    assert [label("photos", "--out", x, *florence)["truncated"] for x in ("a.jsonl", "a.json", "a")] == [
        3
    ] * 3
    assert [x["truncated"] for x in (*lines("a.jsonl"), *COCO("a.json").imgs.values())] == [True] * 6
    assert [Path("a", x).is_file() for x in Path("a/truncated.txt").read_text().splitlines()] == [True] * 3
    assert "truncated.txt" in Path("a/data.yaml").read_text()


@pytest.mark.parametrize("family", ["yolo", "detr"])
def test_a_class_has_one_id_whatever_is_found(label, yolo, detr_peer, family):
    model = yolo if family == "yolo" else ("--model", detr_peer[0], "--image-size", 64)
    label("photos", "--out", "all.json", *model, "--threshold", 0)
    label("photos/a.png", "--out", "none.json", *model, "--threshold", 1)
    assert COCO("all.json").cats == COCO("none.json").cats and not COCO("none.json").anns


def test_spellings_of_a_name_are_one_class(label, yolo, clip_folder):
    label(
        "photos",
        "--out",
        "out.json",
        *yolo,
        "--text-encoder",
        clip_folder,
        "--prompt",
        "Cat",
        "--prompt",
        "cat ",
    )
    assert [x.name for x in read_dataset("out.json", "photos").categories] == ["Cat"]


def test_what_is_skipped_is_counted_and_named(label, yolo, capsys):
    Image.open("photos/a.png").save("photos/b.tga")
    os.mkfifo("photos/pipe.jpg")
    for name in "c.cr2", ".d.jpg", "e.preview.jpg", ".DS_Store":
        Path("photos", name).write_text("x")
    assert main([*map(str, ("label", "photos", "--out", "photos/out.jsonl", *yolo))]) == 0
    said = capsys.readouterr()
    assert json.loads(said.out) == {"images": 4, "boxes": 20, "failed": 0, "skipped": 4}
    assert all(f"photos/{name}" in said.err for name in ("pipe.jpg", "c.cr2", ".d.jpg", "e.preview.jpg"))
    assert "pipe.jpg: not a regular" in label("photos/pipe.jpg", "--out", "out.jsonl", *yolo, status=1)


def test_large_pages_are_not_read_far_ahead(folder):
    pages = mock.Mock(
        time=None,
        read=mock.Mock(side_effect=lambda part: Image.new("1", (9, 9) if part < 2 else (4000, 4000))),
    )
    items = (Item(File("a.pdf", "a.pdf", unit="page"), part) for part in range(20))
    with mock.patch("visionkern.data.reader.open_pages", return_value=pages), closing(Reader(200)) as reader:
        for taken, _ in enumerate(reader.pictures(items), 1):
            reader._decoder.submit(int).result()
            assert pages.read.call_count <= max(taken + 1, 4)
    assert taken == 20


def test_lack_of_memory_is_no_pictures_fault(label, yolo):
    write_video("clip.mp4", 2)
    with mock.patch("visionkern.data.reader.open_pages", side_effect=OSError(errno.ENOMEM, "no memory")):
        assert "error: out of memory" in label("clip.mp4", "--out", "out.jsonl", *yolo, status=1)
    assert not list(Path().glob("out*"))


def test_bad_files_are_recorded_and_skipped(label, yolo):
    for name in "0.jpg", "a.pdf":
        Path("photos", name).write_text("no image")
    said = label("photos", "--out", "out.jsonl", *yolo, status=1)
    assert "photos/0.jpg: not an image" in said and "photos/a.pdf: " in said
    assert [bool(x["error"]) for x in lines("out.jsonl")] == [True, False, True, False, False]
    label("photos", "--out", "out.json", *yolo, status=1)
    assert len(json.loads(Path("out.json").read_text())["images"]) == 3
    assert [x["source"] for x in lines("out.json.errors.jsonl")] == ["photos/0.jpg", "photos/a.pdf"]


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ((), "give a folder"),
        (("nowhere",), "no such file"),
        (("photos", "--out", "out.csv"), "--format"),
        (("photos", "--every", 0), "--every"),
        (("photos", "--task", "ocr"), "no task 'ocr'"),
        (("photos", "--previews", "photos"), "of its own"),
        (("photos", "--workers", 2), "needs --ray"),
        (("photos", "--agree", 1), "needs --captions"),
        (("photos", "--captions", "x.csv"), "does not go with"),
        (("photos", "--out", "photos"), "exists"),
    ],
)
def test_mistakes_are_named_and_leave_nothing(label, yolo, folder, arguments, said):
    assert said in label("--out", "out.jsonl", *yolo, *arguments, status=1)
    assert [x.name for x in folder.iterdir()] == ["photos"]
