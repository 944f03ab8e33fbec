"""Generated pictures of coloured squares, and a run's gradients. As a script, it is one process of a run."""

import json
import random
import sys
from pathlib import Path

import torch
from PIL import Image, ImageDraw
from safetensors.torch import load_file

import visionkern as vk
from visionkern.data.annotations import read_dataset
from visionkern.models.dq_detr.recipe import DqDetrRecipe
from visionkern.models.training.settings import Settings
from visionkern.train.batches import batches
from visionkern.train.run import Routine, Trainer, accelerator_for
from visionkern.train.state import LOG_FILE

TORCHRUN = sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--standalone"
TORCHRUN += ("--local-addr=127.0.0.1",)
COLOURS = "red", "green", "blue"
PHRASES = "red square", "green", "blue"  # a tiny random RoBERTa is slow to tell two uses of a word apart


def write_dataset(folder, count=6, texts=False):
    """Picture i has i % 3 squares, so that shares of a batch differ in their boxes.

    With `texts`, each square reads as the name of its colour.
    """
    chance, images, annotations = random.Random(0), [], []
    (folder / "images").mkdir(parents=True)
    for index in range(count):
        picture = Image.new("RGB", (96, 64), "white")
        for left, colour in zip((2, 50), chance.sample(range(3), index % 3), strict=False):
            x, y = left + chance.randrange(10), chance.randrange(30)
            ImageDraw.Draw(picture).rectangle([x, y, x + 31, y + 31], COLOURS[colour])
            annotations.append(
                {"id": len(annotations), "image_id": index, "category_id": colour, "bbox": [x, y, 32, 32]}
                | {"segmentation": [[x, y, x + 32, y, x + 32, y + 32, x, y + 32]]}
                | ({"text": COLOURS[colour]} if texts else {})
            )
        picture.save(folder / "images" / f"{index}.png")
        images.append({"id": index, "file_name": f"{index}.png", "width": 96, "height": 64})
    categories = [{"id": i, "name": phrase} for i, phrase in enumerate(PHRASES)]
    content = json.dumps({"images": images, "annotations": annotations, "categories": categories})
    for split in "train", "val":
        (folder / f"{split}.json").write_text(content)
    return folder


def log_of(folder):
    records = [json.loads(line) for line in (folder / LOG_FILE).read_text().splitlines()]
    return [record | {"seconds": None} for record in records]


def weights_of(folder):
    return load_file(folder / "model.safetensors")


def gradients(model, data, out, micro_batch_size=None):
    """Of the first step, with its losses."""
    settings, accelerator = (
        Settings(1, 5, image_size=(96, 64), flips="both", dropout=0),
        accelerator_for("float32", True),
    )
    recipe = DqDetrRecipe(vk.load(model, device="cpu"), read_dataset(data, split="train"), settings)
    trainer = Trainer(recipe.train(), accelerator, Path(out), Routine(micro_batch_size), "")
    losses = trainer.gradients(
        next(batches(recipe, 0, accelerator.process_index, accelerator.num_processes, 1))
    )
    return losses, {name: x.grad for name, x in recipe.named_parameters() if x.requires_grad}


if __name__ == "__main__":
    found = gradients(*sys.argv[1:], micro_batch_size=2)
    torch.save(found, Path(sys.argv[3], f"{torch.distributed.get_rank()}.pt"))
    torch.distributed.destroy_process_group()
