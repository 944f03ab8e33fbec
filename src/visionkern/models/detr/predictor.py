from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path

import torch
from PIL import Image
from torch import Tensor

from ...checks import expect_number, nearest, not_finite
from ...data import saving
from ...data.checkpoint import Checkpoint
from ...data.dataset import folded
from ...data.result import Result
from ...runtime.device import Download, Row
from ..config import Preprocessing, read_preprocessing
from ..frames import Framed
from ..predictor import Predictor
from ..steps import MAX_IMAGE_SIDE, Encoded, Group, Options, Prepared, Size
from .framing import DetrLike, corners
from .modules import Detr
from .weights import load_module, stored_tensors

DEFAULT_THRESHOLD = 0.5


@dataclass(frozen=True)
class _Plan:
    names: list[str]  # the vocabulary in use
    class_ids: Tensor  # for each of the model's classes, its place in `names` or -1
    threshold: float


class DetrPredictor(DetrLike[_Plan]):
    family = "DETR"
    tasks = ("detect",)
    open_vocabulary = False

    module: Detr

    def __init__(self, module: Detr, preprocessing: Preprocessing) -> None:
        super().__init__(preprocessing)
        self.module = module
        for side in ("width", "height") if preprocessing.pad_size else ():
            expect_number(f"pad_size's {side}", preprocessing.pad_size[side], 1, MAX_IMAGE_SIDE, whole=True)

    @classmethod
    def from_checkpoint(cls, checkpoint: Checkpoint, device: torch.device, dtype: torch.dtype) -> Predictor:
        preprocessing = read_preprocessing(checkpoint, 800, Image.Resampling.BILINEAR)
        return cls(load_module(checkpoint, device, dtype), preprocessing)

    @property
    def classes(self) -> list[str]:
        labels, untrained = self.module.config.labels, self.module.config.untrained
        return [*dict.fromkeys(x for i, x in enumerate(labels) if i not in untrained)]

    def _save(self, folder: Path) -> None:
        images = {"image_processor_type": "DetrImageProcessor"} | asdict(self.preprocessing)
        texts = {"preprocessor_config.json": saving.as_json(images)}
        saving.write(folder, stored_tensors(self.module), self.module.config.to_json(), texts)

    def _plan(self, task: str, texts: list[str], options: Options) -> _Plan:
        labels, untrained = self.module.config.labels, self.module.config.untrained
        ids = {i: i for i in range(len(labels)) if i not in untrained}
        if texts:
            known, asked = {i: folded(labels[i]) for i in ids}, [folded(text) for text in texts]
            if unknown := [text for text in texts if folded(text) not in known.values()]:
                listed = ", ".join(name for name in self.classes if name != "N/A")
                hint = " (give each name apart)" if "," in unknown[0] else nearest(unknown[0], self.classes)
                raise ValueError(f"this DETR has no class {unknown[0]!r}{hint}; it has {listed}")
            ids = {i: asked.index(name) for i, name in known.items() if name in asked}
        class_ids = [ids.get(i, -1) for i in range(len(labels))]
        return _Plan(texts or labels, torch.tensor(class_ids), options.get("threshold", DEFAULT_THRESHOLD))

    def _forward(self, unpadded: Size | None, pixels: Tensor, *extents: Tensor) -> tuple[Tensor]:
        """[batch, queries, 4 + labels]: boxes, and then probabilities."""
        given = {"extents": extents[0]} if extents else {}
        logits, boxes = self.module(pixels, unpadded) if unpadded else self.module(pixels, **given)
        return (torch.cat([boxes, logits.float().softmax(2)[..., :-1]], 2),)

    def _run(self, frames: Sequence[Framed]) -> list[Row]:
        unpadded = frames[0].size if self.preprocessing.pad_size else None
        inputs = self._inputs(frames, self._pads())
        return (
            self._graphs().run(unpadded, partial(self._forward, unpadded), inputs, Download).rows(len(frames))
        )

    def _encode(self, framed: Framed) -> Tensor:
        return self._run([framed])[0].wait()[0].clone()

    def _group(self, source: Framed | Encoded[Tensor], plan: _Plan) -> Group | None:
        if isinstance(source, Encoded):
            return None
        canvas = self._canvas_for(source) if self._pads() or self.preprocessing.pad_size else source.size
        return self._on_canvas(canvas, self._pads() or source.size)

    def _start_batch(self, batch: Sequence[Prepared[Framed, Tensor]], plan: _Plan) -> list[Row]:
        if isinstance(first := batch[0].source, Encoded):
            return Download([first.features[None]]).rows(1)
        return self._run([each.source for each in batch if isinstance(each.source, Framed)])

    def _finish(self, output: Row, size: Size, plan: _Plan) -> Result:
        (found,) = output.wait()
        if found.isnan().any():
            raise not_finite()
        boxes, probabilities = found.tensor_split([4], 1)
        if probabilities.shape[1] != len(plan.class_ids):
            raise ValueError(
                f"the module scores {probabilities.shape[1]} classes, but module.config has "
                f"{len(plan.class_ids)} labels; give it a config that fits"
            )
        boxes = corners(boxes) * torch.tensor(size * 2)
        untrained = torch.tensor(self.module.config.untrained, dtype=torch.int64)
        scores, classes = probabilities.index_fill(1, untrained, 0).max(1)
        class_ids, order = plan.class_ids[classes], scores.argsort(descending=True, stable=True)
        kept = order[((scores > plan.threshold) & (class_ids >= 0))[order]]
        labels = [plan.names[i] for i in class_ids[kept].tolist()]
        return Result(boxes=boxes[kept], scores=scores[kept], class_ids=class_ids[kept], labels=labels)
