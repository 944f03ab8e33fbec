"""What the families' records say of training: a model's recipe, and the models that a run can start."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from ..data.dataset import Dataset
from ..models.families import families, in_words
from ..models.load import taken_by
from ..models.predictor import Predictor
from ..models.record import Family
from ..models.training.recipe import Recipe


def family_of(model: Predictor, name: str) -> Family:
    for family in families():
        if model.family in family.recipes:
            return family
    known = in_words(sorted(family.name for family in families() if family.recipes))
    raise ValueError(f"{name} is a {model.family}, and train takes {known}")


def recipe_for(model: Predictor, name: str) -> type[Recipe[Any]]:
    family = family_of(model, name)
    return family.code(family.recipes[model.family])


def untrained(name: str, dataset: Dataset, options: Mapping[str, Any]) -> Predictor:
    """A model with random weights."""
    for family in families():
        if name in family.untrained:
            return family.code(family.untrained[name])(name, _texts(dataset), **taken_by(family, options))
    known = ", ".join(each for family in families() for each in family.untrained)
    raise ValueError(f"--from-scratch needs a --model of {known}; not {name}")


def warm_starts() -> dict[str, Family]:
    return {name: family for family in families() for name in family.warm_starts}


def starting_options(family: Family) -> list[str]:
    """Those that say what a new model is made of."""
    return [x.name for x in family.train_options if family.warm_starts and x.kind in ("model", "text")]


def warm_started(
    name: str, commits: Mapping[str, str] | None, options: Mapping[str, Any]
) -> tuple[Predictor, str]:
    """A new model from others' weights, and which those are."""
    family = warm_starts()[name]
    parts = {x: options[x] for x in starting_options(family) if options.get(x)}
    return family.code(family.warm_starts[name])(commits, **parts)


def _texts(dataset: Dataset) -> Iterator[str]:
    yield from (category.phrase for category in dataset.categories)
    for sample in dataset.samples:
        yield from (re.sub(r"<loc_\d+>", " ", text) for text in sample.exchange or ())
        yield from filter(None, (sample.caption, *(instance.text for instance in sample.instances)))
