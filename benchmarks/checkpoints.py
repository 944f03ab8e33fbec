"""The files that benchmarks read, made once and kept. The peers write checkpoints of random weights."""

import json
import os
import random
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from filelock import FileLock

DETR = "facebook/detr-resnet-50"
NAMES = ["cup", "spoon", "table", "saucer"]


def sized(released, small):
    """A rehearsal of the GPU check runs on the emulator, which takes only tiny models."""
    return small if os.environ.get("VISIONKERN_REHEARSAL") else released


FOLDER = Path(__file__).parents[1] / "build" / sized("benchmarks", "benchmarks-tiny")
# Those of COCO, of web pages and of video.
SIZES = (640, 480), (640, 427), (480, 640), (500, 375), (427, 640), (640, 640), (1024, 768), (1280, 720)
SIZES = sized(SIZES, ((64, 48), (48, 64)))


def kept(name, write):
    """The folder that `write(folder)` fills, once."""
    folder, partial = FOLDER / name, FOLDER / f"{name}.partial"
    FOLDER.mkdir(parents=True, exist_ok=True)
    with FileLock(FOLDER / f"{name}.lock"):
        if not folder.exists():
            shutil.rmtree(partial, ignore_errors=True)
            partial.mkdir()
            write(partial)
            partial.rename(folder)
    return folder


def photo(width=640, height=480):
    def write(folder):
        import skimage.data
        from PIL import Image

        Image.fromarray(skimage.data.coffee()).resize((width, height)).save(folder / "photo.jpg", quality=90)

    return kept(f"photo-{width}x{height}", write) / "photo.jpg"


def photos(count, sizes=SIZES):
    """JPEG files, no two alike: crops of scikit-image's public-domain photos, which take `sizes` in turn."""

    def write(folder):
        import skimage.data
        from PIL import Image

        names = "coffee", "chelsea", "astronaut", "rocket"
        sources = [Image.fromarray(getattr(skimage.data, name)()) for name in names]

        def crop(number):
            chance, size = random.Random(number), sizes[number % len(sizes)]
            source = sources[(number + number // len(sizes) * (len(sizes) > 1)) % len(sources)]
            scale = chance.uniform(0.7, 0.98) * min(source.width / size[0], source.height / size[1])
            width, height = (side * scale for side in size)
            x, y = chance.uniform(0, source.width - width), chance.uniform(0, source.height - height)
            cropped = source.resize(size, box=(x, y, x + width, y + height))
            cropped.save(folder / f"{number}.jpg", quality=chance.randint(85, 95))

        with ThreadPoolExecutor() as pool:
            list(pool.map(crop, range(count)))

    folder = kept(f"photos-{count}-{'-'.join(f'{width}x{height}' for width, height in sizes)}", write)
    return [folder / f"{number}.jpg" for number in range(count)]


def labels():
    """A COCO file of the photo, with a box, a polygon and a text for each of `NAMES`."""

    def write(folder):
        width, height = sized((640, 480), (64, 48))
        shutil.copy(photo(width, height), folder)
        w, h, annotations = width // 3, height // 3, []
        for i, name in enumerate(NAMES):
            x, y = i % 2 * width // 2, i // 2 * height // 2
            shape = {"bbox": [x, y, w, h], "segmentation": [[x, y, x + w, y, x, y + h]], "text": name}
            annotations.append({"id": i, "image_id": 0, "category_id": i} | shape)
        images = [{"id": 0, "file_name": "photo.jpg", "width": width, "height": height}]
        categories = [{"id": i, "name": name} for i, name in enumerate(NAMES)]
        content = {"images": images, "annotations": annotations, "categories": categories}
        (folder / "labels.json").write_text(json.dumps(content))

    return kept("labels", write) / "labels.json"


def florence2(size="base"):
    def write(folder):
        from python_tests.peers import florence2 as peer

        peer.make(folder, sized(getattr(peer, size.upper()), peer.TINY), peer.wide_tokenizer(), padding=38)

    return kept(f"florence2-{size}", write)


def falcon(variant="perception"):
    def write(folder):
        from python_tests.peers import falcon as peer

        peer.make(folder, variant, sized((), peer.TINY), eagerness=1)

    return kept(f"falcon-{variant}", write)


def detr():
    def write(folder):
        from python_tests.peers import detr as peer

        peer.make(folder, tiny=sized(False, True))

    return kept("detr", write)


def dq_detr():
    def write(folder):
        import torch

        from python_tests.peers import roberta
        from visionkern.models.dq_detr.predictor import DqDetrPredictor

        text = kept("roberta", lambda to: roberta.make(to, tiny=sized(False, True)))
        model = DqDetrPredictor.warm_started(str(detr()), str(text))
        torch.manual_seed(0)
        for parameter in model.module.parameters():
            if not parameter.any():  # or no box would leave its anchor
                parameter.data.normal_(0, 0.02)
        model.save(folder)

    return kept("dq-detr", write)


def own_yolo_world():
    """With 80 names, and without ultralytics."""

    def write(folder):
        import numpy as np
        import torch
        from PIL import Image

        from visionkern.models.yolo_world.untrained import untrained

        torch.manual_seed(0)
        model = untrained(sized("yolo-world-s", "yolo-world-n"), None)
        names = [*NAMES, *(f"class {i}" for i in range(len(NAMES), 80))]
        model.set_vocabulary(names, text_embeddings=torch.randn(len(names), 512))
        # Unless the norms fit a photo, the signal fades and every anchor gets the same score.
        for norm in (each for each in model.module.modules() if isinstance(each, torch.nn.BatchNorm2d)):
            norm.momentum = 1
            norm.bias.data += 1  # around zero, SiLU would compound rounding errors from layer to layer
        pixels = torch.from_numpy(np.array(Image.open(photo(*sized((640, 480), (64, 64))))))
        model.module.train()(pixels.movedim(2, 0)[None] / 255, model.embed(names))
        model.save(folder)

    return kept("yolo-own", write)


def yolo_world(classes=80):
    """In another process, since ultralytics changes torch's threads."""
    size = sized("s", "n")
    code = "import sys; from python_tests.peers.yolo_world import make"
    code += f"; make(sys.argv[1], {size!r}, 2, {classes})"
    folder = kept(f"yolo-{classes}", lambda to: subprocess.run([sys.executable, "-c", code, to], check=True))
    return folder / f"yolov8{size}-worldv2.pt"
