"""One set of labels in every format that `read_dataset` takes."""

import json
import os
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from PIL import Image

import visionkern as vk
from visionkern.data.dataset import Category, Dataset, Instance, Sample
from visionkern.data.splits import SplitError, held_out
from visionkern.jobs.outlines import outline
from visionkern.metrics import read_dataset

NAMES = "no", "red cell", "é"
SIZE = 200, 100
LABELS = {
    "train": {
        "a": [(0, (10, 20, 50, 60)), (1, (0, 0, 200, 100))],
        "b c": [(2, (99, 1, 131, 33))],
        "none": [],
    },
    "val": {"d": [(0, (5, 5, 37, 37)), (1, (100, 50, 199, 99)), (2, (3, 40, 60, 90))], "e": []},
}


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, "utf-8")


def picture(folder, stem):
    folder.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", SIZE).save(folder / f"{stem}.png")


def rows(folder, labels, split):
    for stem, objects in LABELS[split].items():
        picture(folder, stem)
        shares = (
            (i, (a + c) / 400, (b + d) / 200, (c - a) / 200, (d - b) / 100) for i, (a, b, c, d) in objects
        )
        if objects:
            write(
                labels / f"{stem}.txt",
                "".join(f"{i} {x:.6f} {y:.6f} {w:.6f} {h:.6f}\n" for i, x, y, w, h in shares),
            )


def xml(path, objects):
    boxes = "".join(
        f"<object><name>{NAMES[i]}</name><difficult>0</difficult>"
        f"<bndbox><xmin>{a + 1}</xmin><ymin>{b + 1}</ymin>"
        f"<xmax>{c}</xmax><ymax>{d}</ymax></bndbox><part><name>head</name></part></object>"
        for i, (a, b, c, d) in objects
    )
    write(
        path,
        f"<annotation><filename>old.jpg</filename><size><width>200</width><height>100</height></size>{boxes}</annotation>",
    )


def roboflow_coco(root, split):
    images, annotations, folder = [], [], root / split.replace("val", "valid")
    for stem, objects in LABELS[split].items():
        picture(folder, stem)
        images.append({"id": stem, "file_name": f"{stem}.png", "width": 200, "height": 100})
        for i, (a, b, c, d) in objects:
            annotations.append(
                {"id": len(annotations), "image_id": stem, "category_id": i, "bbox": [a, b, c - a, d - b]}
            )
    categories = [{"id": i, "name": name} for i, name in enumerate(NAMES)]
    write(
        folder / "_annotations.coco.json",
        json.dumps({"images": images, "annotations": annotations, "categories": categories}),
    )


def ultralytics(root, split):
    rows(root / "images" / split / "day 1", root / "labels" / split / "day 1", split)
    names = "".join(f"  {i}: {name}\n" for i, name in enumerate(NAMES))
    write(
        root / "cells.yaml",
        f"path: ../datasets/cells\ntrain: images/train\nval: [images/val]\ntest:\nnames:\n{names}",
    )


def listed(root, split):
    rows(root / "images", root / "labels", split)
    write(
        root / f"{split}.txt",
        "\ufeff" + "".join(f"C:\\data\\images\\{stem}.png\r\n" for stem in LABELS[split]),
    )
    write(root / "data.yaml", f"train: train.txt\nval: val.txt\nnames: [{', '.join(NAMES)}]\n")


def roboflow_yolo(root, split):
    rows((folder := root / split.replace("val", "valid")) / "images", folder / "labels", split)
    write(
        root / "data.yaml",
        f"train: ../train/images\nval: ../valid/images\ntest: ../test/images\nnc: 3\nnames: {[*NAMES]}\n",
    )


def cvat(root, split):
    rows(root / "images" / split, root / "labels" / split, split)
    write(root / f"{split}.txt", "".join(f"data/images/{split}/{stem}.png\n" for stem in LABELS[split]))
    write(root / "data.yaml", f"path: .\nTrain: train.txt\nValidation: val.txt\nnames: {[*NAMES]}\n")


def darknet(root, split):
    rows(root / split, root / split, split)
    write(root / split / "_darknet.labels", "\n".join(NAMES) + "\n")


def voc(root, split):
    for stem, objects in LABELS[split].items():
        picture(root / "JPEGImages", stem)
        xml(root / "Annotations" / f"{stem}.xml", objects)
    write(root / "ImageSets/Main" / f"{split}.txt", "\n".join(LABELS[split]))
    write(root / "ImageSets/Main" / f"no_{split}.txt", "a -1")


def roboflow_voc(root, split):
    for stem, objects in LABELS[split].items():
        picture(root / split, stem)
        xml(root / split / f"{stem}.xml", objects)


def florence2(root, split):
    lines = []
    for stem, objects in LABELS[split].items():
        picture(root / split, stem)
        places = (
            (i, (min(999, x * 1000 // side) for x, side in zip(box, SIZE * 2, strict=True)))
            for i, box in objects
        )
        suffix = "".join(NAMES[i] + "".join(f"<loc_{x}>" for x in bins) for i, bins in places)
        lines.append(json.dumps({"image": f"{stem}.png", "prefix": "<OD>", "suffix": suffix}))
    write(root / split / "annotations.jsonl", "\n".join(lines))


def made(writer, root):
    for split in LABELS:
        writer(root, split)
    return root


def score(dataset):
    """Of a model that is a little off, and confuses one box in three."""
    results = []
    for sample in dataset.samples:
        objects = (LABELS["train"] | LABELS["val"])[sample.path.stem]
        boxes = torch.tensor([box for _, box in objects]).view(-1, 4) + 2.5  # no IoU is near a threshold
        labels = [NAMES[i % 2] for i, _ in objects]
        results.append(vk.Result(boxes=boxes, labels=labels, scores=1 / boxes.sum(1)))
    return vk.metrics.score(dataset, results, "box")["mAP"]


@pytest.mark.parametrize(
    "writer", [ultralytics, listed, roboflow_yolo, cvat, darknet, voc, roboflow_voc, florence2]
)
def test_every_format_gives_the_same_labels_and_score(writer, tmp_path):
    root, coco = made(writer, tmp_path / "set"), made(roboflow_coco, tmp_path / "coco")
    for split, wanted in LABELS.items():
        vk.metrics.check_images(dataset := read_dataset(root, split=split))
        assert sorted(x.path.stem for x in dataset.samples) == sorted(wanted)
        for sample in dataset.samples:
            found = [(NAMES.index(dataset.categories[x.class_id].name), x.box) for x in sample.instances]
            near = 0.11 if writer is florence2 else 0  # half of its bins
            assert found == [(i, pytest.approx(box, abs=near)) for i, box in wanted[sample.path.stem]]
        assert 0 < score(dataset) == score(read_dataset(coco, split=split)) < 1
    with pytest.raises(SplitError, match="no split 'dev'"):
        read_dataset(root, split="dev")


def test_polygons_keypoints_and_a_val_that_is_the_train(tmp_path):
    picture(tmp_path / "images", "a")
    write(tmp_path / "labels/a.txt", "\n1\t0.1 0.1  0.5 0.1 0.5 0.9\r\n")
    write(yaml := tmp_path / "data.yaml", "train: images\nval: images\nnames: [a, 1.10]")
    (sample,), names = (dataset := read_dataset(yaml)).samples, [x.name for x in dataset.categories]
    assert sample.instances == (Instance((20, 10, 100, 90), 1, segmentation=[[20, 10, 100, 10, 100, 90]]),)
    with pytest.raises(SplitError):
        read_dataset(yaml, split="val")
    write(yaml, yaml.read_text() + "\nkpt_shape: [1, 2]")
    assert names == ["a", "1.10"] and read_dataset(yaml).samples[0].instances[0].box == (-30, 5, 70, 15)


@pytest.mark.parametrize("inside", ["", "labels"])
def test_labels_may_lie_apart_from_their_images(tmp_path, inside):
    rows(tmp_path / "photos", tmp_path / "set" / inside, "val")
    write(tmp_path / "set/classes.txt", "\n".join(NAMES))
    assert [len(x.instances) for x in read_dataset(tmp_path / "set", tmp_path / "photos").samples] == [3, 0]


def test_labels_are_found_under_a_folder_that_cannot_be_listed(tmp_path, monkeypatch):
    wanted = read_dataset(root := made(ultralytics, tmp_path / "mine"), split="val")
    listdir = os.listdir
    monkeypatch.setattr(os, "access", lambda path, _: path != tmp_path)
    monkeypatch.setattr(os, "listdir", lambda path: pytest.fail() if path == tmp_path else listdir(path))
    assert read_dataset(root, split="val") == wanted


def test_vocs_splits_are_not_mixed(tmp_path):
    with pytest.raises(SplitError, match="has the splits train, val"):
        read_dataset(made(voc, tmp_path))


@pytest.mark.parametrize(("writer", "file"), [(roboflow_voc, "d.xml"), (florence2, "annotations.jsonl")])
def test_spellings_of_a_name_are_one_class(tmp_path, writer, file):
    path = made(writer, tmp_path) / "val" / file
    write(path, path.read_text("utf-8").replace("red cell", "No"))
    dataset = read_dataset(tmp_path, split="val")
    assert [dataset.categories[x.class_id].name for x in dataset.samples[0].instances] == ["No", "No", "é"]


def test_captions_beside_images(tmp_path):
    for stem in "abc":
        picture(tmp_path, stem)
    write(tmp_path / "a.txt", "\ufeffA cat\r\non a mat.\r\n")
    write(tmp_path / "b.png.txt", "7 dogs")
    with pytest.warns(match="1 images have no caption"):
        assert [x.caption for x in read_dataset(tmp_path).samples] == ["A cat on a mat.", "7 dogs"]
    write(tmp_path / "c.txt", "0 0.5 0.5 0.1 0.1")
    with pytest.raises(ValueError, match=r"c\.txt: it holds YOLO's rows"):
        read_dataset(tmp_path)


@pytest.mark.parametrize(
    ("writer", "file", "line", "said"),
    [
        (listed, "labels/d.txt", "3 .5 .5 .1 .1", "labels/d.txt, line 4: its class 3 has no name"),
        (listed, "labels/d.txt", "0 50 50 10 10", "line 4: its coordinates must be fractions"),
        (listed, "labels/d.txt", "0 .5 .5 .1 .1 .97", "line 4: it has 6 values"),
        (listed, "labels/d.txt", "0 0,5 0,5 0,1 0,1", "line 4: each coordinate must be a finite number"),
        (listed, "labels/d.txt", "0 .5 .5 -.1 .1", "line 4: its box has a negative size"),
        (listed, "val.txt", "gone.png", "val.txt, line 3: gone.png is not in"),
        (listed, "data.yaml", "names: [", "not YAML"),
        (voc, "Annotations/d.xml", "<", "d.xml: not XML"),
        (voc, "ImageSets/Main/val.txt", "\nf", "val.txt, line 3: there is no f.xml"),
        (
            florence2,
            "val/annotations.jsonl",
            '\n{"image": "d.png", "prefix": "<OD>"}',
            "line 3: has no 'suffix'",
        ),
        (
            florence2,
            "val/annotations.jsonl",
            '\n{"image": "d.png", "prefix": "<OD>", "suffix": "a<loc_1>"}',
            "line 3: an answer",
        ),
    ],
)
def test_a_bad_line_is_named(tmp_path, writer, file, line, said):
    with (made(writer, tmp_path) / file).open("a") as text:
        text.write(line)
    with pytest.raises(ValueError, match=said):
        read_dataset(tmp_path, split="val")


def test_labels_that_cannot_be_found_or_told_apart_are_no_background(tmp_path):
    shutil.copy(made(listed, tmp_path) / "images/d.png", tmp_path / "images/d.jpg")
    write(tmp_path / "data.yaml", "train: images\nnames: [a, b, c]")
    with pytest.raises(ValueError, match="has the same labels"):
        read_dataset(tmp_path)
    (tmp_path / "labels").rename(tmp_path / "boxes")
    with pytest.raises(ValueError, match="no image has labels"):
        read_dataset(tmp_path)


def test_answers_to_other_prompts_are_no_empty_images(tmp_path):
    with (path := made(florence2, tmp_path) / "val/annotations.jsonl").open("a") as file:
        file.write('\n{"image": "d.png", "prefix": "<DocVQA>Who?", "suffix": "Me"}')
    with pytest.raises(ValueError, match="line 3 answers '<DocVQA>Who"):
        score(read_dataset(path))


@settings(max_examples=30)
@given(st.integers(0, 999), st.integers(5, 60), st.sampled_from([0.1, 0.3]))
def test_a_held_out_part_keeps_files_whole_and_every_class_behind(seed, files, share):
    chance = random.Random(seed)
    names = [
        x
        for i in range(files)
        for x in chance.choice([[f"{i}"], [f"{i}.{n:06d}" for n in range(3)], [f"{i}.rf.a", f"{i}.rf.b"]])
    ]
    samples = (
        Sample(x, Path(f"{x}.jpg"), SIZE, (Instance((0, 0, 9, 9), i == 0),)) for i, x in enumerate(names)
    )
    whole = Dataset("", tuple(samples), (Category(0, "a", "a"), Category(1, "rare", "rare")))
    training, validation = held_out(whole, share, seed)
    assert (training, validation) == held_out(whole, share, seed) and held_out(whole, 0, seed) == (
        whole,
        None,
    )
    kept, taken = ({x.id.partition(".")[0] for x in part.samples} for part in (training, validation))
    assert "0" in kept and not kept & taken and len(training.samples) + len(validation.samples) == len(names)
    assert abs(len(validation.samples) - share * len(names)) <= 3


@settings(max_examples=40)
@given(arrays(bool, (5, 6)))
def test_an_outline_gives_its_mask_back(cells):
    mask = np.kron(cells, np.ones((6, 6), bool))
    if (ring := outline(mask)) is None:
        assert not mask.any()
    else:
        again = vk.Masks.from_polygons([[torch.from_numpy(ring)]], mask.shape[::-1])[0].numpy()
        assert (again != mask).sum() <= 0.06 * mask.sum() and ring.min(0).tolist() == np.argwhere(mask).min(
            0
        )[::-1].tolist()
