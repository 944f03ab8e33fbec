"""Few-shot tuning: the scorer learns to say the right region's colour, or "none"."""

import random
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from ...checks import expect_number
from ...data.dataset import Dataset, Sample
from ...data.images import load_image
from ...nn.int8 import Int8Linear
from .examples import RIGHT_IOU, Example, read_examples
from .painting import groups_of, tinted_copy
from .predictor import CPT
from .scorer import Scorer, TokenScorer, ask, in_mode
from .settings import Cloze, Settings

_WARM_UP = 0.1  # of the steps
_COPIES_AT_ONCE = 4  # bounds the activations that are kept for one backward pass

Lesson = tuple[list[int], int]  # a copy's regions, and its answer's place in `Settings.words`


def tune(
    model: CPT,
    samples: Dataset | Iterable[Sample],
    *,
    shots: int | None = None,
    regions: Mapping[Any, Any] | None = None,
    steps: int = 500,
    learning_rate: float = 3e-5,
    batch_size: int = 16,
    seed: int = 0,
    on_step: Callable[[int, float], object] | None = None,
) -> list[float]:
    """Trains the model's scorer in place on captioned samples, turns on `contrast`, and gives the losses.

    `shots` draws that many samples. Candidates come from `regions`, by path, or else from the detector, or
    else are all the boxes labelled on an image. A step takes `batch_size` expressions.
    """
    for name, value, low in ("steps", steps, 1), ("batch_size", batch_size, 1), ("seed", seed, 0):
        expect_number(name, value, low, 2**32, whole=True)
    expect_number("learning_rate", learning_rate, 0, 1)
    if any(isinstance(layer, Int8Linear) for layer in model.module.modules()):
        raise ValueError("a quantised scorer has lost its exact weights; load it without quantize to tune it")
    parameters = [parameter for parameter in model.module.parameters() if parameter.requires_grad]
    if not parameters:
        raise TypeError("only a scorer that is a torch.nn.Module with trainable parameters can be tuned")
    if narrow := [parameter.dtype for parameter in parameters if parameter.element_size() < 4]:
        raise ValueError(f"steps this small are lost in {narrow[0]}; load the scorer in torch.float32")
    settings, chance = replace(model.settings, contrast=True), random.Random(int(seed))
    examples = read_examples(model, samples, regions, settings, shots, int(seed))
    if all((example.ious > RIGHT_IOU).all() for example in examples):
        raise ValueError(
            "every region is a right answer, which teaches nothing; give regions= or a detector that also "
            "finds the other objects"
        )

    optimizer = torch.optim.AdamW(parameters, learning_rate, betas=(0.9, 0.98), weight_decay=0.01)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: _rate(step, steps))
    losses: list[float] = []
    devices = [model.device] if model.device.type == "cuda" else []
    optimizer.zero_grad()

    def train() -> None:
        torch.manual_seed(seed)
        for step in range(steps):
            batch = chance.sample(examples, min(batch_size, len(examples)))
            losses.append(_backward(model.scorer, batch, settings, chance))
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
            model.settings = settings  # true of the weights from here on, even if interrupted
            if on_step is not None:
                on_step(step + 1, losses[-1])

    with torch.random.fork_rng(devices):
        in_mode(model.module, train, training=True)
    return losses


def lessons(example: Example, settings: Settings, chance: random.Random) -> list[Lesson]:
    """Every copy that holds a right region, and as many of the others, or one if none does."""
    # A new order each time, or a region would always have the same colour.
    order = chance.sample(range(len(example.regions)), len(example.regions))
    positives, negatives = [], []
    for places in groups_of(example.regions[order], settings):
        members = [order[place] for place in places]
        iou, best = example.ious[members].max(0)
        if iou > RIGHT_IOU:
            positives.append((members, int(best)))
        else:
            negatives.append((members, len(settings.palette)))
    return positives + chance.sample(negatives, min(len(negatives), max(1, len(positives))))


def _rate(step: int, steps: int) -> float:
    warm = max(1, round(_WARM_UP * steps))
    return min((step + 1) / warm, (steps - step) / max(1, steps - warm))


def _backward(scorer: Scorer, batch: list[Example], settings: Settings, chance: random.Random) -> float:
    """Adds up the gradients of the batch's mean loss."""
    drawn = [lessons(example, settings, chance) for example in batch]
    total, count = 0.0, sum(map(len, drawn))
    for example, own in zip(batch, drawn, strict=True):
        image = load_image(example.path)
        for start in range(0, len(own), _COPIES_AT_ONCE):
            part = own[start : start + _COPIES_AT_ONCE]
            copies = [tinted_copy(image, example.regions[members], settings) for members, _ in part]
            loss = _loss(scorer, copies, example.text, settings.words, [answer for _, answer in part]) / count
            if not loss.isfinite():
                raise FloatingPointError("the loss is not finite; reload the scorer and lower learning_rate")
            if not loss.requires_grad:
                raise TypeError(
                    "the scorer's logits have no gradient; it must not detach them or use no_grad"
                )
            loss.backward()
            total += loss.item()
    return total


def _loss(
    scorer: Scorer, copies: list[Image.Image], text: Cloze, words: list[str], answers: list[int]
) -> Tensor:
    """Cross-entropy over the whole vocabulary, or over the words where the scorer has none."""
    if isinstance(scorer, TokenScorer):
        logits, ids = scorer.logits(scorer.encode(copies), text), scorer.word_ids(text, words)
        answers = [ids[answer] for answer in answers]
    else:
        logits = ask(scorer, copies, [text], words)[0]
    return F.cross_entropy(logits, torch.tensor(answers, device=logits.device), reduction="sum")
