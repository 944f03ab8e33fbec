"""The files that benchmarks read, made once and kept. The peers write checkpoints of random weights."""

import shutil
import subprocess
import sys
from pathlib import Path

DETR = "facebook/detr-resnet-50"
FOLDER = Path(__file__).parents[1] / "build/benchmarks"


def kept(name, write):
    """The folder that `write(folder)` fills, once."""
    folder, partial = FOLDER / name, FOLDER / f"{name}.partial"
    if not folder.exists():
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir(parents=True)
        write(partial)
        partial.rename(folder)
    return folder


def photo(width=640, height=480):
    def write(folder):
        import skimage.data
        from PIL import Image

        Image.fromarray(skimage.data.coffee()).resize((width, height)).save(folder / "photo.jpg", quality=90)

    return kept(f"photo-{width}x{height}", write) / "photo.jpg"


def florence2(size="base"):
    def write(folder):
        from python_tests.peers import florence2 as peer

        peer.make(folder, getattr(peer, size.upper()), peer.wide_tokenizer(), padding=38)

    return kept(f"florence2-{size}", write)


def falcon(variant="perception"):
    def write(folder):
        from python_tests.peers import falcon as peer

        peer.make(folder, variant, eagerness=1)

    return kept(f"falcon-{variant}", write)


def yolo_world(classes=80):
    """In another process, since ultralytics changes torch's threads."""
    code = f"import sys; from python_tests.peers.yolo_world import make; make(sys.argv[1], 's', 2, {classes})"
    folder = kept(f"yolo-{classes}", lambda to: subprocess.run([sys.executable, "-c", code, to], check=True))
    return folder / "yolov8s-worldv2.pt"
