"""How Falcon OCR learns to read: by the next token alone."""

import random

from torch import Tensor

from ... import metrics
from ...data.dataset import Dataset, Sample
from ...metrics import needs
from ..training.flips import Flip
from .ocr import instruction
from .recipe import Example, FalconRecipe, patches_in
from .sequences import reading


class FalconOcrRecipe(FalconRecipe):
    lacks = "queries", "text_encoder", "blur", "stage", "upsample_ratio", "upsampled"

    def check(self, dataset: Dataset) -> None:
        super().check(dataset)
        needs.texts(dataset)

    def taught(
        self, sample: Sample, pixels: Tensor, flip: Flip, chance: random.Random, progress: float
    ) -> Example:
        words, positions = self.model.vocabulary, self.model.module.config.max_seq_len
        text = needs.true_text(sample)
        document = reading(words, patches_in(pixels), instruction(words, "text"), text, positions)
        return Example(pixels, document)

    def validate(self, dataset: Dataset) -> dict[str, float]:
        longest = max(len(self.model.vocabulary.encode(needs.true_text(each))) for each in dataset.samples)
        return metrics.evaluate(self.model, dataset, "ocr", max_new_tokens=2 * longest + 16)
