"""What transformers and falcon-perception find with a folder that we saved, when they run freely."""

import json
from typing import NamedTuple

import torch
import transformers
from pycocotools import mask as rle
from torch import Tensor

from visionkern.models.florence2.predictor import Florence2Predictor

from . import falcon


class Found(NamedTuple):
    """Of one name."""

    tokens: list[int]
    boxes: Tensor
    masks: list[Tensor]


def peer_of(model, folder):
    """A function of an image and names."""
    return (_florence2 if isinstance(model, Florence2Predictor) else _falcon)(folder)


def _florence2(folder):
    """Only the Auto classes and the folder's own files are used."""
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder)
    processor, task = transformers.AutoProcessor.from_pretrained(folder), "<OPEN_VOCABULARY_DETECTION>"

    def find(image, name):
        inputs = processor(images=image, text=task + name, return_tensors="pt")
        ids = model.generate(**inputs, max_new_tokens=64)[0]
        parsed = processor.post_process_generation(processor.decode(ids), task=task, image_size=image.size)
        return Found(ids.tolist(), torch.tensor(parsed[task]["bboxes"]).view(-1, 4).float(), [])

    return lambda image, names: [find(image, name) for name in names]


def _falcon(folder):
    """Its loader assumes the released sizes, so it is told those of the folder."""
    config = json.loads((folder / "config.json").read_text())
    engine = falcon.engine(*falcon.read(folder, "perception", config))

    def find(image, names):
        prompts, side = [falcon.query(name) for name in names], config["max_image_size"]
        return [
            Found(
                each.output_ids.tolist(),
                falcon.boxes(each, image.size),
                [torch.from_numpy(rle.decode(mask)).bool() for mask in each.output_aux.masks_rle],
            )
            for each in falcon.generate(engine, image, prompts, (min(256, side), side), max_new_tokens=64)
        ]

    return find


def differences(model, peer, image, names):
    """How many answers differ in their tokens, and over the rest, the pixels by which boxes and masks do."""
    task = "detect" if isinstance(model, Florence2Predictor) else "segment"
    ours = model.predict(image, names, task=task, max_new_tokens=64)
    counts = {"answers": 0, "box pixels": 0, "mask pixels": 0}
    for index, (answer, theirs) in enumerate(zip(ours.generations, peer(image, names), strict=True)):
        own = (ours.class_ids == index).nonzero()[:, 0].tolist()
        if list(answer.token_ids) != theirs.tokens or len(own) != len(theirs.boxes):
            counts["answers"] += 1
        elif own:
            inside = theirs.boxes.clamp(min=0).minimum(torch.tensor(image.size * 2))
            counts["box pixels"] = max(counts["box pixels"], float((ours.boxes[own] - inside).abs().max()))
            masks = [ours.masks[i] for i in own if ours.masks[i].any()] if task == "segment" else []
            counts["mask pixels"] += sum(
                int((a != b).sum()) for a, b in zip(masks, theirs.masks, strict=True)
            )
    area = sum(int(mask.sum()) for mask in ours.masks) if task == "segment" else 0
    return counts | {"boxes": len(ours.boxes), "mask area": area}
