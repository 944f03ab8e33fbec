"""The list of the families. All else that is known of one is in its own folder."""

from collections.abc import Iterable
from importlib import import_module
from typing import Literal

from .record import Family, Option, Release

FOLDERS = [
    "florence2",
    "falcon",
    "detr",
    "dq_detr",
    "yolo_world",
    "cpt",
]

Purpose = Literal["load_options", "predict_options", "train_options"]


def families() -> list[Family]:
    return [import_module(f".{folder}", __package__).FAMILY for folder in FOLDERS]


def model_types() -> dict[str, Family]:
    return {kind: family for family in families() for kind in family.model_types}


def short_names() -> dict[str, Release]:
    return {name: release for family in families() for name, release in family.releases.items()}


def own_options(*purposes: Purpose) -> list[tuple[Family, Option]]:
    return [(family, x) for family in families() for purpose in purposes for x in getattr(family, purpose)]


def option_names(*purposes: Purpose, kind: str | None = None) -> list[str]:
    return list(dict.fromkeys(x.name for _, x in own_options(*purposes) if kind in (None, x.kind)))


def in_words(names: Iterable[str]) -> str:
    *first, last = names
    return f"{', '.join(first)} and {last}" if first else last
