"""Cross-modal prompt search: the shade that a scorer takes each colour word for, and then the opacity."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import product
from typing import Any

from PIL import Image

from ...checks import expect_number
from ...data.dataset import Dataset, Sample
from ...data.images import load_image
from ...runtime.device import CPU_BATCH_SIZE
from ..steps import MAX_BATCH_SIZE
from .examples import RIGHT_IOU, read_examples
from .predictor import CPT
from .ranking import evidence
from .scorer import Scorer, ask, in_mode, module_of
from .settings import PALETTE, RGB, Cloze, expect_words

WORDS = (*PALETTE, "orange", "pink", "brown")
PLAIN_TEXT = Cloze("a photo in ", " color")

_SIDE = 128  # of a plain image


def search_colors(
    scorer: Scorer,
    words: Sequence[str] = WORDS,
    *,
    step: int = 51,
    finest: int = 5,
    text: Cloze = PLAIN_TEXT,
    batch_size: int = CPU_BATCH_SIZE,
) -> dict[str, RGB]:
    """Each word that wins for some plain image, with its best shade, strongest first. `colors=` takes this.

    Shades lie `step` apart at first. The step is then halved around each word's best, down to `finest`.
    """
    expect_words(words)
    expect_number("step", step, 5, 255, whole=True)
    expect_number("finest", finest, 1, step, whole=True)
    expect_number("batch_size", batch_size, 1, MAX_BATCH_SIZE, whole=True)
    if not isinstance(text, Cloze):
        raise TypeError(f"text must be a Cloze, such as {PLAIN_TEXT}, not {text!r:.60}")
    step, finest = int(step), int(finest)
    best: dict[str, tuple[float, RGB]] = {}
    seen: set[RGB] = set()

    def show(shades: Iterable[RGB]) -> None:
        new = [shade for shade in dict.fromkeys(shades) if shade not in seen]
        seen.update(new)
        for start in range(0, len(new), batch_size):
            batch = new[start : start + batch_size]
            images = [Image.new("RGB", (_SIDE, _SIDE), shade) for shade in batch]
            logits, winners = ask(scorer, images, [text], list(words))[0].max(1)
            # A shade counts only for the word that wins it, so no two words end with the same one.
            for shade, logit, winner in zip(batch, logits.tolist(), winners.tolist(), strict=True):
                if (word := words[winner]) not in best or logit > best[word][0]:
                    best[word] = logit, shade

    def narrow(step: int) -> None:
        levels = [*range(0, 255, step), 255]
        show(product(levels, levels, levels))
        while step > finest:
            step = max(finest, (step + 1) // 2)
            show([near for _, shade in best.values() for near in _around(shade, step)])

    in_mode(module_of(scorer), lambda: narrow(step), training=False)
    return {word: best[word][1] for word in sorted(best, key=lambda word: -best[word][0])}


def search_alpha(
    model: CPT,
    samples: Dataset | Iterable[Sample],
    alphas: Sequence[float] = (0.3, 0.4, 0.5, 0.6, 0.7),
    *,
    regions: Mapping[Any, Any] | None = None,
) -> dict[float, float]:
    """Each opacity's accuracy, best first, over the expressions that have a right region to choose.

    `samples` and `regions` are as for `tune`. The model is left as it is.
    """
    tried = [replace(model.settings, alpha=alpha) for alpha in dict.fromkeys(alphas)]
    if not tried:
        raise ValueError("alphas must hold at least one opacity")
    examples = read_examples(model, samples, regions, model.settings)
    examples = [example for example in examples if (example.ious > RIGHT_IOU).any()]
    right = {settings.alpha: 0 for settings in tried}

    def count() -> None:
        for example in examples:
            image = load_image(example.path)
            for settings in tried:
                values = evidence(
                    model.scorer, image, example.regions, [example.text], settings, CPU_BATCH_SIZE
                )
                right[settings.alpha] += bool(example.ious[values.argmax()] > RIGHT_IOU)

    model._infer(count)
    return {alpha: right[alpha] / len(examples) for alpha in sorted(right, key=lambda alpha: -right[alpha])}


def _around(shade: RGB, step: int) -> Iterable[RGB]:
    reds, greens, blues = ((max(0, value - step), value, min(255, value + step)) for value in shade)
    return product(reds, greens, blues)
