from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from ...checks import not_finite
from ...data import saving
from ...data.captions import MOST_CLASSES, joined
from ...data.checkpoint import Checkpoint
from ...data.result import Result
from ...nn.resnet import Padding
from ...runtime.device import Download, Row
from .. import weights
from ..config import Preprocessing, read_preprocessing
from ..detr.framing import DetrLike, corners
from ..detr.modules import Prediction
from ..frames import Framed
from ..phrases import one_sentence
from ..predictor import Predictor
from ..steps import Encoded, Group, Options, Prepared, Size
from . import MODEL_TYPE
from .config import DqDetrConfig
from .modules import DqDetr, phrase_tokens
from .roberta import Caption, Captions
from .weights import warm_started

DEFAULT_THRESHOLD = 0.7
MAX_NAMES = 1 << 14
_GRAPH_CAPTIONS, _GRAPH_SAMPLES = (
    8,
    32,
)  # the most in one graph, which grows with each pair of image and caption
_AS_TRAINED: dict[str, Any] = {"do_resize": True, "pad_size": None}  # whatever the DETR that it started from


@dataclass(frozen=True)
class _Plan:
    captions: list[Caption]
    names: list[str]  # none under `ground`
    name_tokens: list[Tensor]  # for each caption, bool [its names, tokens]
    threshold: float
    batch_size: int


class DqDetrPredictor(DetrLike[_Plan]):
    family = "DQ-DETR"
    tasks = ("detect", "ground")

    module: DqDetr

    def __init__(self, module: DqDetr, captions: Captions, preprocessing: Preprocessing) -> None:
        super().__init__(preprocessing)
        self.module, self.captions = module, captions

    @classmethod
    def from_checkpoint(cls, checkpoint: Checkpoint, device: torch.device, dtype: torch.dtype) -> Predictor:
        with weights.without_storage():
            module = DqDetr(DqDetrConfig.from_json(checkpoint.config))
        weights.assign(module, weights.read(checkpoint, str, device, dtype, wide={"anchors"}), checkpoint)
        preprocessing = read_preprocessing(checkpoint, 800, Image.Resampling.BILINEAR, _AS_TRAINED)
        return cls(module, Captions.from_checkpoint(checkpoint, module.config.text), preprocessing)

    @classmethod
    def warm_started(
        cls, detr: str, roberta: str, commits: Mapping[str, str] | None = None, detr_decoder: bool = True
    ) -> "DqDetrPredictor":
        """A model that has yet to be trained, from two folders or hub ids."""
        vision, text = (Checkpoint(name, (commits or {}).get(name)) for name in (detr, roberta))
        preprocessing = replace(read_preprocessing(vision, 800, Image.Resampling.BILINEAR), **_AS_TRAINED)
        module = warm_started(vision, text, detr_decoder)
        model = cls(module, Captions.from_checkpoint(text, module.config.text), preprocessing)
        model.commits = vision.commits | text.commits
        return model

    @property
    def dtype(self) -> torch.dtype:
        return self.module.modalities.dtype  # the anchors stay in float32

    def _save(self, folder: Path) -> None:
        config = self.module.config
        texts = {
            "tokenizer.json": self.captions.tokenizer.to_str(),
            "preprocessor_config.json": saving.as_json(asdict(self.preprocessing)),
        }
        tensors = weights.savable(self.module, lambda: DqDetr(config))
        saving.write(folder, tensors, {"model_type": MODEL_TYPE, **asdict(config)}, texts)

    def _plan(self, task: str, texts: list[str], options: Options) -> _Plan:
        settings = options.get("threshold", DEFAULT_THRESHOLD), options["batch_size"]
        if task == "ground":
            return _Plan([self.captions(one_sentence(texts))], [], [], *settings)
        if not 1 <= len(texts) <= MAX_NAMES:
            raise ValueError(
                f"DQ-DETR detects 1 to {MAX_NAMES:,} names, given as the prompt, not {len(texts):,}"
            )
        captions, name_tokens = [], []
        for first in range(0, len(texts), MOST_CLASSES):  # as long as the captions that training makes
            text, spans = joined([name.strip() for name in texts[first : first + MOST_CLASSES]])
            captions.append(self.captions(text))
            name_tokens.append(torch.stack([captions[-1].covering((span,)) for span in spans]))
        return _Plan(captions, texts, name_tokens, *settings)

    def _encode(self, framed: Framed) -> Tensor:
        return self.module.backbone(*self._inputs([framed], False))[0]

    def _is_padded(self, plan: _Plan) -> bool:
        return len(plan.captions) <= _GRAPH_CAPTIONS and self._pads()

    def _group(self, source: Framed | Encoded[Tensor], plan: _Plan) -> Group | None:
        if isinstance(source, Encoded):
            return None
        canvas = self._canvas_for(source) if self._is_padded(plan) else source.size
        most = max(1, _GRAPH_SAMPLES // len(plan.captions))
        return self._on_canvas(canvas, plan.batch_size, *(x.text for x in plan.captions), most=most)

    def _start_batch(self, batch: Sequence[Prepared[Framed, Tensor]], plan: _Plan) -> list[Row]:
        if isinstance(source := batch[0].source, Encoded):
            return [self._alone(source.features, plan)]
        frames, ids = (
            [x.source for x in batch if isinstance(x.source, Framed)],
            [x.ids for x in plan.captions],
        )
        if not self._is_padded(plan):
            features = self.module.backbone(*self._inputs(frames, False))
            return [self._alone(each, plan) for each in features[: len(batch)]]
        lengths, inputs = tuple(map(len, ids)), [torch.cat(ids).numpy(), *self._inputs(frames, True)]
        return self._graphs().run(lengths, partial(self._padded, lengths), inputs, Download).rows(len(batch))

    def _alone(self, features: Tensor, plan: _Plan) -> Row:
        """One image, with a batch of its captions at a time."""
        found = []
        for first in range(0, len(plan.captions), plan.batch_size):
            ids = [caption.ids for caption in plan.captions[first : first + plan.batch_size]]
            found += [x[-1:] for each in self.module(None, ids, features=[features] * len(ids)) for x in each]
        return Row(Download(found), 0)

    def _padded(
        self, lengths: Sequence[int], ids: Tensor, pixels: Tensor, extents: Tensor
    ) -> tuple[Tensor, ...]:
        """For each caption, every image's boxes and then its logits."""
        padding = Padding(extents, pixels.shape[2:])
        features, found = self.module.backbone(pixels, padding).unbind(), list[Tensor]()
        for caption in ids.split(list(lengths)):
            predictions = self.module(None, [caption] * len(features), features=features, padding=padding)
            found += [torch.stack([x[-1] for x in field]) for field in zip(*predictions, strict=True)]
        return tuple(found)

    def _finish(self, output: Row, size: Size, plan: _Plan) -> Result:
        fields = output.wait()
        found = list(map(Prediction, fields[::2], fields[1::2]))
        if not all(x.isfinite().all() for x in fields):
            raise not_finite()
        boxes = corners(torch.cat([each.boxes for each in found])) * torch.tensor(size * 2)
        chances = [each.logits.softmax(1)[:, :-1] for each in found]
        if plan.names:
            best = [
                (x @ tokens.T.float()).max(1) for x, tokens in zip(chances, plan.name_tokens, strict=True)
            ]
            scores = torch.cat([each.values for each in best])
        else:
            scores = chances[0].sum(1)
        order = scores.argsort(descending=True, stable=True)
        kept = order[scores[order] > plan.threshold]
        result = Result(boxes=boxes[kept], scores=scores[kept].clamp(max=1))
        if plan.names:
            result.class_ids = torch.cat([each.indices + i * MOST_CLASSES for i, each in enumerate(best)])[
                kept
            ]
            result.labels = [plan.names[i] for i in result.class_ids.tolist()]
        else:
            (caption,) = plan.captions
            blank = caption.offsets[:, 0] == caption.offsets[:, 1]
            tokens = phrase_tokens(found[0].logits[kept, :-1].masked_fill(blank, -torch.inf)) & ~blank
            result.spans = [caption.spans_of(row) for row in tokens]
            result.labels = [
                " ".join(caption.text[start:end] for start, end in spans) for spans in result.spans
            ]
        return result
