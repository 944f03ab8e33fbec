"""Colorful Prompt Tuning: grounding by tinting regions and asking a model for an object's colour."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch

from .data.dataset import Dataset, Sample
from .models.cpt.florence2 import Florence2Scorer
from .models.cpt.predictor import CPT
from .models.cpt.recipe import CptRecipe, Tuning
from .models.cpt.scorer import Scorer, in_mode
from .models.cpt.search import search_alpha, search_colors
from .models.cpt.settings import PALETTE, Cloze, Settings
from .models.cpt.vilt import ViltScorer
from .train.loop import Loop, OneProcess

__all__ = [
    "CPT",
    "PALETTE",
    "Cloze",
    "Florence2Scorer",
    "Scorer",
    "Settings",
    "ViltScorer",
    "search_alpha",
    "search_colors",
    "tune",
]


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
    recipe = CptRecipe(model, samples, Tuning(steps, batch_size, learning_rate, seed=seed), regions, shots)
    losses: list[float] = []

    def train() -> None:
        for record in Loop(recipe, OneProcess(model.device)).steps():
            model.settings = recipe.tints  # true of the weights from here on, even if interrupted
            losses.append(record["loss"])
            if on_step is not None:
                on_step(len(losses), losses[-1])

    with torch.random.fork_rng([model.device] if model.device.type == "cuda" else []):
        in_mode(model.module, train, training=True)
    return losses
