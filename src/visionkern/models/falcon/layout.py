"""A page's regions: finding them, choosing which to read, and joining their texts as Markdown."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image

from ...data.checkpoint import Checkpoint
from ...data.result import Result
from ...extras import needs_extra
from ..detr.framing import corners
from ..region import Box
from . import KINDS

DEFAULT_DETECTOR = "PaddlePaddle/PP-DocLayoutV3_safetensors"

_RENAMED = {
    "footer": "page-footer",
    "figure_title": "caption",
    "paragraph_title": "section-header",
    "doc_title": "title",
    "vision_footnote": "footnote",
    "display_formula": "formula",
    "inline_formula": "formula",
}
_PICTURES = {"image", "picture", "figure", "chart", "seal", "header_image", "footer_image"}
_NESTED = 0.8  # the share of a region that may lie inside a larger one
_DETECTOR_SIDE = 800


class Region(NamedTuple):
    box: Box
    label: str
    score: float

    @property
    def kind(self) -> str | None:
        """What it is read as, or None for a picture. A label that is not known is text."""
        label = self.label.strip().lower()
        return None if label in _PICTURES else label if label in KINDS else _RENAMED.get(label, "text")


class PageDetector:
    """PP-DocLayoutV3 through transformers, whose own processor would need torchvision and OpenCV."""

    def __init__(self, source: str, device: torch.device) -> None:
        with needs_extra("layout", "the default layout detector"):
            from transformers import PPDocLayoutV3ForObjectDetection
        checkpoint = Checkpoint(source)  # for its errors, which name the cause
        if (kind := checkpoint.config.get("model_type")) != "pp_doclayout_v3":
            raise checkpoint.error(
                f"its model_type is {kind!r}; give any other layout detector as a callable"
            )
        dtype = torch.float32 if device.type == "cpu" else torch.float16
        self._model = PPDocLayoutV3ForObjectDetection.from_pretrained(source, dtype=dtype).to(device).eval()

    def __call__(self, image: Image.Image) -> Result:
        """Its best guesses at any score, in reading order."""
        pixels = torch.from_numpy(np.array(image)).to(self._model.device).movedim(2, 0)[None].float()
        pixels = F.interpolate(pixels, (_DETECTOR_SIDE, _DETECTOR_SIDE), mode="bicubic").clamp(0, 255) / 255
        found = self._model(pixel_values=pixels.to(self._model.dtype))
        outputs = found.logits, found.pred_boxes, found.order_logits
        logits, boxes, order = (x[0].float().cpu() for x in outputs)
        scores, best = logits.sigmoid().flatten().topk(len(logits))
        queries, classes = best // logits.shape[1], best % logits.shape[1]
        # Above the diagonal is the chance that one query comes before another.
        before = order.sigmoid().triu(1).sum(0) + (1 - order.sigmoid()).triu(1).sum(1)
        reading = before[queries].argsort(stable=True)
        return Result(
            boxes=corners(boxes[queries[reading]]) * torch.tensor(image.size * 2),
            scores=scores[reading],
            labels=[self._model.config.id2label[i] for i in classes[reading].tolist()],
        )


def regions_to_read(found: Result, threshold: float, figures: bool = False) -> list[Region]:
    """Of a detector's result, in its order. A region is left out only for one that is read in its place.

    Of two that overlap, that is the larger, and then the higher score: never a matter of chance.
    With `figures`, pictures are kept too, and give way only to each other.
    """
    if not isinstance(found, Result) or found.boxes is None:
        raise TypeError(f"a layout detector must return a Result with boxes, not {found!r:.80}")
    boxes = torch.as_tensor(found.boxes, dtype=torch.float64).reshape(-1, 4).cpu()
    labels = ["text"] * len(boxes) if found.labels is None else [str(label) for label in found.labels]
    scores = [1.0] * len(boxes) if found.scores is None else [float(score) for score in found.scores]
    if not (len(boxes) == len(labels) == len(scores) and boxes.isfinite().all()):
        raise ValueError("a layout detector must give finite boxes, with one label and score for each")
    sure = [i for i, score in enumerate(scores) if score >= threshold]
    regions, boxes = [Region(tuple(boxes[i].tolist()), labels[i], scores[i]) for i in sure], boxes[sure]
    lows, highs = boxes[:, None, :2].maximum(boxes[:, :2]), boxes[:, None, 2:].minimum(boxes[:, 2:])
    shared = (highs - lows).clamp(min=0).prod(2)
    areas = shared.diagonal()
    nested = shared > _NESTED * areas[:, None]
    # Equals are duplicates by the same share of their union.
    alike = shared > _NESTED * (areas + areas[:, None] - shared)
    covered = alike | (nested & (areas > areas[:, None]))
    kept: list[int] = []
    for i in sorted(range(len(regions)), key=lambda i: (-float(areas[i]), -regions[i].score)):
        rivals = [j for j in kept if bool(regions[j].kind) == bool(regions[i].kind)]
        if (regions[i].kind or figures) and areas[i] > 0 and not covered[i, rivals].any():
            kept.append(i)
    return [regions[i] for i in sorted(kept)]


def markdown(regions: Sequence[Region], texts: Sequence[str]) -> str:
    return "\n\n".join(_block(region.kind, text) for region, text in zip(regions, texts, strict=True) if text)


def _block(kind: str | None, text: str) -> str:
    """Marks are added only where the model wrote none."""
    if kind in ("title", "section-header") and not re.match(r"#+ ", text):
        return ("# " if kind == "title" else "## ") + " ".join(text.split())
    if kind == "formula" and not text.startswith(("$", r"\[", r"\(")):
        return f"$$\n{text}\n$$"
    if kind == "list-item" and not re.match(r"([-*+]|\d+[.)])\s", text):
        return "- " + text.removeprefix("•").lstrip()
    return text
