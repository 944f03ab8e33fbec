"""What the manual's code names: a hub of tiny checkpoints, and a folder of files."""

import json
import shutil

import pytest
from PIL import Image
from safetensors.torch import load_file, save_file

from python_tests.jobs.files import write_video
from python_tests.peers import florence2, layout, lora, vilt
from python_tests.peers.hub import serving
from python_tests.train.shapes import write_dataset

SIDE = 64
CLASSES = "N/A", "cat", "cup", "oven", "person"
PINS = {"tiiuae/Falcon-OCR": "fe757d59ecd79d4d68760162306a70a015761ad9"}
YOLO_FILES = (
    "yolo_world_v2_s_obj365v1_goldg_pretrain-55b943ea.pth",
    "yolo_world_v2_l_obj365v1_goldg_pretrain-a82b1fe3.pth",
)
FLICKR = {
    "val.txt": "1",
    "Sentences/1.txt": "[/EN#1/animals A cat] sleeps",
    "Annotations/1.xml": "<annotation><size><width>96</width><height>64</height></size><object><name>1</name>"
    "<bndbox><xmin>1</xmin><ymin>2</ymin><xmax>50</xmax><ymax>60</ymax></bndbox></object></annotation>",
}
VOC = {f"ImageSets/Main/{split}.txt": name for split, name in (("train", "a"), ("val", "b"), ("test", "b"))}
VOC |= {
    f"Annotations/{name}.xml": FLICKR["Annotations/1.xml"].replace(">1</name", ">RBC</name") for name in "ab"
}


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def update(path, **fields):
    write(path, json.dumps((json.loads(path.read_text()) if path.exists() else {}) | fields))


@pytest.fixture(scope="session")
def repositories(
    tmp_path_factory,
    florence_peer,
    falcon_peers,
    detr_peer,
    roberta_peer,
    clip_folder,
    ultralytics,
    yolo_files,
):
    """Folders by hub id. Their settings keep images small and answers short."""
    root = tmp_path_factory.mktemp("repositories")
    florence = shutil.copytree(florence_peer[0], root / "florence")
    update(florence / "generation_config.json", max_new_tokens=12)
    shutil.copytree(florence, root / "omniparser/icon_caption")
    falcon, ocr = (shutil.copytree(falcon_peers[name][0], root / name) for name in ("perception", "ocr"))
    for folder in falcon, ocr:
        update(folder / "config.json", max_image_size=SIDE, max_new_tokens=12)
    detr = shutil.copytree(detr_peer[0], root / "detr")
    ids = {name: index for index, name in enumerate(CLASSES)}
    update(detr / "config.json", id2label=dict(enumerate(CLASSES)), label2id=ids)
    update(detr / "preprocessor_config.json", size={"shortest_edge": SIDE, "longest_edge": 2 * SIDE})
    weights = {name: x.clone() for name, x in load_file(detr / "model.safetensors").items()}
    weights["class_labels_classifier.bias"][ids["cat"]] += 10  # or it would find nothing
    save_file(weights, detr / "model.safetensors")
    sentences = shutil.copytree(roberta_peer[0], root / "sentences")
    write(sentences / "modules.json", "[]")
    update(sentences / "1_Pooling/config.json", pooling_mode_mean_tokens=True)
    update(sentences / "sentence_bert_config.json", max_seq_length=32)
    (yolo := root / "yolo").mkdir()
    small, large = (yolo / name for name in YOLO_FILES)
    shutil.copy(ultralytics.to_official(yolo_files[2], small, clip_folder), large)
    layout.make(root / "layout")
    vilt.make(root / "vilt")
    return {
        "microsoft/Florence-2-base": florence,
        "microsoft/Florence-2-base-ft": florence,
        "microsoft/OmniParser-v2.0": root / "omniparser",
        "tiiuae/Falcon-Perception": falcon,
        "tiiuae/Falcon-OCR": ocr,
        "PaddlePaddle/PP-DocLayoutV3_safetensors": root / "layout",
        "facebook/detr-resnet-50": detr,
        "FacebookAI/roberta-base": roberta_peer[0],
        "sentence-transformers/all-MiniLM-L6-v2": sentences,
        "wondervictor/YOLO-World": yolo,
        "openai/clip-vit-base-patch32": clip_folder,
        "dandelin/vilt-b32-mlm": root / "vilt",
    }


@pytest.fixture(scope="module")
def hub(repositories, tmp_path_factory):
    with serving(tmp_path_factory.mktemp("cache")) as hub:
        for name, folder in repositories.items():
            hub.push(name, folder, commit=PINS.get(name))
        hub.push(name := "microsoft/Florence-2-base-ft", repositories[name], "refs/pr/6")
        yield hub


@pytest.fixture(scope="session")
def files(tmp_path_factory, photos, florence_peer, yolo_files):
    root, small = tmp_path_factory.mktemp("files"), photos[2].resize((96, 64))
    (root / "photos").mkdir()
    for name in "street", "site", "kitchen", "smear", "photos/a", "photos/b":
        small.save(root / f"{name}.jpg")
    for name in "park.jpg", "sign.jpg", "page.png":  # the manual gives boxes in these
        photos[2].resize((640, 480)).save(root / name)
    for name in "report.pdf", "scans.tiff":
        Image.new("RGB", (72, 72), "red").save(root / name)
    write_video(root / "street.mp4", 11)
    write(root / "captions.csv", "file_name,caption\na.jpg,a cup on a table\n")
    for name in "my-data", "bccd":
        write_dataset(root / name, count=3)
    for name, text in VOC.items():
        write(root / "BCCD_Dataset/BCCD" / name, text)
    shutil.copytree(root / "photos", root / "BCCD_Dataset/BCCD/JPEGImages")
    coco = write_dataset(root / "coco", count=3)
    categories = [{"id": index, "name": name} for index, name in enumerate(CLASSES[-3:])]
    update(coco / "val.json", categories=categories)
    (coco / "val.json").rename(coco / "instances_val.json")
    for name, text in FLICKR.items():
        write(root / "flickr30k" / name, text)
    (root / "flickr30k/images").mkdir()
    small.save(root / "flickr30k/images/1.jpg")
    shutil.copy(yolo_files[2], root / "yolov8s-worldv2.pt")
    lora.make(florence2.read(florence_peer[0]), root / "my-lora", **lora.AS_RELEASED)
    return root
