"""Draws coloured shapes, with their boxes and polygons, as a data set for `train` and `label`."""

import argparse
import csv
import json
import math
import random
from pathlib import Path

from PIL import Image, ImageDraw

SIDE = 96
COLOURS = {"red": (220, 40, 40), "green": (40, 180, 60), "blue": (50, 80, 230)}
# Each one's corners, in a box from -1 to 1.
SHAPES = {
    "square": [(-1, -1), (1, -1), (1, 1), (-1, 1)],
    "triangle": [(0, -1), (1, 1), (-1, 1)],
    "circle": [(math.cos(i * math.pi / 8), math.sin(i * math.pi / 8)) for i in range(16)],
}
NAMES = [f"{colour} {shape}" for colour in COLOURS for shape in SHAPES]


def picture(chance: random.Random) -> tuple[Image.Image, list[dict]]:
    """One to three shapes that do not touch, on a light ground."""
    image = Image.new("RGB", (SIDE, SIDE), tuple(chance.randint(200, 255) for _ in range(3)))
    count, found = chance.randint(1, 3), []
    while len(found) < count:
        side = chance.randint(22, 40)
        x, y = (chance.randint(0, SIDE - side) for _ in range(2))
        boxes = (each["bbox"] for each in found)
        if any(x <= u + w and u <= x + side and y <= v + h and v <= y + side for u, v, w, h in boxes):
            count -= chance.random() < 0.02  # there may be no room
            continue
        colour, shape = (name := chance.choice(NAMES)).split()
        ring = [(x + side * (1 + u) / 2, y + side * (1 + v) / 2) for u, v in SHAPES[shape]]
        fill = tuple(level + chance.randint(-25, 25) for level in COLOURS[colour])
        ImageDraw.Draw(image).polygon([(u - 0.5, v - 0.5) for u, v in ring], fill)
        outline = [round(value, 1) for point in ring for value in point]
        found.append(
            {"category_id": NAMES.index(name), "bbox": [x, y, side, side], "segmentation": [outline]}
        )
    return image, found


def write(folder: Path, split: str, count: int) -> None:
    chance, images, annotations = random.Random(split), [], []
    (folder / "images").mkdir(parents=True, exist_ok=True)
    for index in range(count):
        image, found = picture(chance)
        image.save(folder / "images" / (name := f"{split}-{index}.png"))
        images.append({"id": index, "file_name": name, "width": SIDE, "height": SIDE})
        annotations += [
            each | {"id": len(annotations) + i, "image_id": index} for i, each in enumerate(found)
        ]
    categories = [{"id": i, "name": name} for i, name in enumerate(NAMES)]
    content = {"images": images, "annotations": annotations, "categories": categories}
    (folder / f"{split}.json").write_text(json.dumps(content))


def write_captions(folder: Path, count: int) -> None:
    """More pictures, which have a caption and no boxes."""
    chance, rows = random.Random("captions"), [("file_name", "caption")]
    for index in range(count):
        image, found = picture(chance)
        image.save(folder / "images" / (name := f"captioned-{index}.png"))
        rows.append((name, " and ".join(f"a {NAMES[each['category_id']]}" for each in found)))
    with (folder / "captions.csv").open("w", newline="") as file:
        csv.writer(file).writerows(rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--images", type=int, default=20_000, help="to train on (%(default)s)")
    args = parser.parse_args()
    for split, count in (
        ("train", args.images),
        ("val", min(args.images, 100)),
        ("test", min(args.images, 300)),
    ):
        write(args.folder, split, count)
    write_captions(args.folder, min(args.images, 1000))
