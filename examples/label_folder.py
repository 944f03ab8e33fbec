"""Labels a folder of photos with DETR for pycocotools. Flags such as --ray are passed on."""

import subprocess
import sys
from pathlib import Path

import skimage.data
from PIL import Image
from pycocotools.coco import COCO

Path("out/photos").mkdir(parents=True, exist_ok=True)
for name in "astronaut", "chelsea", "coffee":  # all in the public domain
    Image.fromarray(getattr(skimage.data, name)()).save(f"out/photos/{name}.jpg")

command = (
    "label out/photos --out out/labels.json --previews out/previews --model detr-resnet-50 --threshold 0.9"
)
subprocess.run(
    [sys.executable, "-m", "visionkern", *command.split(), "--overwrite", *sys.argv[1:]], check=True
)

coco = COCO("out/labels.json")
for id_, image in coco.imgs.items():
    print(image["file_name"], [coco.cats[box["category_id"]]["name"] for box in coco.imgToAnns[id_]])
