"""How Falcon Perception learns boxes and masks."""

import random
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from ...data.checkpoint import Checkpoint
from ...data.coco import mask_of
from ...data.dataset import Dataset, Instance, Sample
from ...data.rle import Masks
from .. import sentences
from ..training.bins import bin_loss
from ..training.flips import Flip
from ..training.phrases import Phrases
from ..training.validation import expect_phrases, finding, has_masks
from .config import PATCH
from .losses import as_decoded, centre_bins, mask_loss, size_bins
from .predictor import FalconPredictor
from .recipe import Example, FalconRecipe, FalconSettings, patches_in
from .segmenter import canvas_features, on_canvas
from .sequences import STAGES, perception, raster_order

_STAGE_ENDS = 450 / 685, 675 / 685  # the first two stages' share of the published tokens


class FalconPerceptionRecipe(FalconRecipe):
    def __init__(self, model: FalconPredictor, dataset: Dataset, settings: FalconSettings) -> None:
        super().__init__(model, dataset, settings)
        self._phrases, source = Phrases(dataset), settings.text_encoder or sentences.DEFAULT_SOURCE
        if source != "none" and settings.stage != "distil" and len(self._phrases.classes) > 2:
            self._phrases.learn_likeness(sentences.SentenceEncoder(Checkpoint(source)))

    def check(self, dataset: Dataset) -> None:
        super().check(dataset)
        if self.settings.stage != "distil":
            expect_phrases(dataset)

    def taught(
        self, sample: Sample, pixels: Tensor, flip: Flip, chance: random.Random, progress: float
    ) -> Example:
        settings, config, present = self.settings, self.model.module.config, self._phrases.complete(sample)
        positives = chance.sample(list(present), min(len(present), -(-settings.queries // 2)))
        texts = positives + self._phrases.negatives(sample, positives, chance)
        instances = [each for text in positives for each in present[text]]
        low, high = (flip.boxes(instances) / torch.tensor(sample.size * 2)).chunk(2, 1)
        boxes = torch.cat([(low + high) / 2, (high - low).flip(1)], 1)
        boxes = as_decoded(boxes, config.coord_out_dim // 2, config.size_out_dim // 2)
        owners, order = [text for text in positives for _ in present[text]], raster_order(boxes)
        asked = chance.sample(texts, min(len(texts), settings.queries))
        queries = [(text, [i for i in order if owners[i] == text]) for text in asked]
        reached = 1 + sum(progress >= end for end in _STAGE_ENDS)
        stage = STAGES[str(reached) if settings.stage == "all" else settings.stage]
        words, patches = self.model.vocabulary, patches_in(pixels)
        document = perception(words, patches, queries, stage, config.do_segmentation, config.max_seq_len)
        example = Example(pixels, document, boxes[document.instances])
        shown = [instances[i] for i in document.instances]
        example.masked = [i for i, each in enumerate(shown) if config.do_segmentation and each.segmentation]
        if example.masked:
            shape = [side * settings.upsample_ratio for side in example.grid]
            example.masks = flip.maps(torch.cat([_shrunk(shown[i], sample, shape) for i in example.masked]))
            example.upsampled = chance.random() < settings.upsampled
        return example

    def weights(self, example: Example) -> dict[str, float]:
        masks = {"mask": len(example.masked)} if self.model.module.config.do_segmentation else {}
        return super().weights(example) | dict.fromkeys(("coord", "size"), len(example.boxes)) | masks

    def head_losses(self, examples: Sequence[Example], states: Sequence[Tensor]) -> dict[str, Tensor]:
        """A head reads the state that predicts its token."""
        module, losses = self.model.module, {}
        centres = [torch.tensor(each.document.centres, dtype=torch.int64) for each in examples]
        steps = torch.arange(-1, 2)
        read = torch.cat([its[at[:, None] + steps] for its, at in zip(states, centres, strict=True)])
        boxes = torch.cat([each.boxes for each in examples]).to(read.device)
        for name, logits, binned, values in (
            ("coord", module.coord_decoder(read[:, 0]), centre_bins, boxes[:, :2]),
            ("size", module.size_decoder(read[:, 1]), size_bins, boxes[:, 2:]),
        ):
            bins = binned(values, logits.shape[2])
            losses[name] = bin_loss(logits.float().log_softmax(2), bins, self.settings.blur) / 2
        if module.config.do_segmentation:
            tokens = module.proj_segm(read[:, 2]).split([len(each.boxes) for each in examples])
            found = [
                mask_loss(self._mask_logits(each, its, own[each.masked]), each.masks.to(read.device) / 255)
                for each, its, own in zip(examples, states, tokens, strict=True)
                if each.masked
            ]
            # A batch with no mask still needs a gradient, though the upsampler alone be learning.
            nothing = next((x for x in self.parameters() if x.requires_grad), boxes).sum() * 0
            losses["mask"] = torch.stack([nothing, *found]).sum()
        return losses

    def validate(self, dataset: Dataset) -> dict[str, float]:
        if self.settings.stage == "distil":
            return {}
        masks = "segment" in self.model.tasks and has_masks(dataset)
        most = max(len(sample.instances) for sample in dataset.samples)
        # A model that has yet to learn to stop would go on for thousands of tokens.
        return finding(self, dataset, masks, max_new_tokens=6 * most + 8)

    def _mask_logits(self, example: Example, states: Tensor, tokens: Tensor) -> Tensor:
        patches = self.patch_states(example, states).unflatten(0, example.grid)
        if example.upsampled:  # at the released size, each image would hold 1.5 GB until the backward pass
            return checkpoint(self._upsampled_logits, example, patches, tokens, use_reentrant=False)
        coarse = torch.einsum("yxc,nc->nyx", canvas_features(self.model.module, patches), tokens)
        ratio = self.settings.upsample_ratio
        return F.interpolate(coarse[None].float(), scale_factor=ratio, mode="bilinear")[0]

    def _upsampled_logits(self, example: Example, patches: Tensor, tokens: Tensor) -> Tensor:
        module, ratio, (rows, columns) = self.model.module, self.settings.upsample_ratio, example.grid
        cells = max(rows, columns, -(-self.framing.longest // PATCH))
        features, side = canvas_features(module, on_canvas(patches, cells)), cells * ratio
        # Pooled first, which spares most of the upsampler's work.
        image = on_canvas(example.pixels.to(patches.device), cells * PATCH)
        image = image.view(side, -1, side, PATCH // ratio, 3).mean((1, 3))
        guide = module.itok_upsampler.guide(image, features, side, (columns * ratio, rows * ratio))
        return torch.einsum("yxc,nc->nyx", module.itok_upsampler(guide, features, side), tokens)


def _shrunk(instance: Instance, sample: Sample, shape: list[int]) -> Tensor:
    """uint8 [1, height, width]: how much of each pixel the mask covers."""
    mask = Masks(sample.size, (mask_of(instance.segmentation, sample.size)["counts"],))[0]
    return F.adaptive_avg_pool2d(mask[None].float(), shape).mul_(255).round_().byte()  # type: ignore[arg-type]
