"""How well CLIP finds that an image fits its caption, and each crop its phrase."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from ..data.checkpoint import Checkpoint
from ..models.borrowed import borrowing
from .proposals import Proposal

DEFAULT_SOURCE = "openai/clip-vit-base-patch32"

_STRETCH = 2.5  # CLIP's cosines seldom pass 0.4; this is CLIPScore's factor
_BATCH = 32
_LONGEST_ASPECT = 8  # the processor would enlarge a sliver hugely before it crops the middle


class Clip:
    def __init__(self, source: str, device: torch.device) -> None:
        checkpoint = Checkpoint(source)
        if (kind := checkpoint.config.get("model_type")) != "clip":
            raise checkpoint.error(f"its model_type is {kind!r}, not 'clip'")
        with borrowing(checkpoint) as transformers:
            self._processor = transformers.CLIPProcessor.from_pretrained(checkpoint.location)
            self._model = transformers.CLIPModel.from_pretrained(checkpoint.location, dtype=torch.float32)
        self._model.to(device)

    @torch.no_grad()
    def likeness(self, images: Sequence[Image.Image], texts: Sequence[str]) -> Tensor:
        """[images, texts], from 0 to 1."""
        model, rows = self._model, []
        longest = model.config.text_config.max_position_embeddings
        tokens = self._processor.tokenizer(
            list(texts),
            padding=True,
            truncation=True,
            max_length=longest,
            split_special_tokens=True,
            return_tensors="pt",
        )
        said = model.text_projection(model.text_model(**tokens.to(model.device)).pooler_output)
        for start in range(0, len(images), _BATCH):
            some = [_middle(image) for image in images[start : start + _BATCH]]
            pixels = self._processor.image_processor(some, return_tensors="pt").pixel_values.to(model.device)
            rows.append(model.visual_projection(model.vision_model(pixels).pooler_output))
        return (_STRETCH * F.normalize(torch.cat(rows)) @ F.normalize(said).T).clamp(0, 1).cpu()

    def rescored(
        self, image: Image.Image, caption: str, phrases: list[str], found: Sequence[Proposal], relabel: bool
    ) -> tuple[float, list[Proposal]]:
        """The image's likeness, and the proposals with the geometric mean of their score and their own."""
        edges = [(*map(math.floor, each.box[:2]), *map(math.ceil, each.box[2:])) for each in found]
        rows = {box: row for row, box in enumerate(dict.fromkeys(edges), 1)}
        table = self.likeness([image, *(image.crop(box) for box in rows)], [caption, *phrases])  # type: ignore[arg-type]
        rescored = []
        for each, box in zip(found, edges, strict=True):
            row = table[rows[box], 1:]
            own = phrases.index(each.phrase)
            column = int(row.argmax()) if relabel and row.max() > row[own] else own
            likeness = float(row[column])
            score = math.sqrt(each.score * likeness)
            rescored.append(replace(each, phrase=phrases[column], score=score, likeness=likeness))
        return float(table[0, 0]), rescored


def _middle(image: Image.Image) -> Image.Image:
    left, top = (max(0, side - _LONGEST_ASPECT * min(image.size)) // 2 for side in image.size)
    return image.crop((left, top, image.width - left, image.height - top))
