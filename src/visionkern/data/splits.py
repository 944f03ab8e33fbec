"""The names of a data set's splits, and how one is made where there is none."""

import random
import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import replace
from typing import TypeVar

from .dataset import Dataset, Sample

Group = TypeVar("Group", bound=Hashable)

USUAL = "train", "val", "test"

_SAME = {"valid": "val", "validation": "val", "training": "train", "testing": "test"}
# What `label` adds to the name of a page or a frame, and Roboflow to each augmented copy.
_PART = re.compile(r"\.\d{6,}$|\.rf\.\w+$")
_FEWEST_GROUPS = 5


class SplitError(ValueError):
    """The data lacks the split that was asked for, or has several and none was."""


def usual_name(split: str) -> str:
    return _SAME.get(split.lower(), split.lower())


def spelled(split: str, known: Iterable[str]) -> str | None:
    """As these names have it."""
    alike = [name for name in known if usual_name(name) == usual_name(split)]
    return split if split in alike else min(alike, default=None)


def chosen(split: str | None, known: Iterable[str], source: object) -> str:
    """With no split given, the only one."""
    names = sorted(known)
    if found := spelled(split, names) if split is not None else len(names) == 1 and names[0]:
        return found
    if split is None:
        raise SplitError(f"{source} has the splits {', '.join(names)}; give one")
    raise SplitError(f"{source} has no split {split!r}; it has {', '.join(names) or 'none'}")


def groups_to_hold(members: Mapping[Group, Counter[Hashable]], share: float, seed: int) -> set[Group]:
    """Whole groups, of about that share of the pictures. Each counts its classes, and as None its pictures.

    The last examples of a class stay behind, and a group with no class is never the first to go.
    """
    left, held, taken = Counter[Hashable](), set[Group](), 0
    for counts in members.values():
        left.update(counts)
    wanted, order = share * left[None], random.Random(f"{seed} hold out").sample([*members], len(members))
    spare = [x for x in order if all(left[name] > count for name, count in members[x].items())]
    spare = [x for x in spare if len(members[x]) > 1 or len(left) == 1]
    if not (spare and wanted):
        return held
    first = next((x for x in spare if members[x][None] <= wanted), min(spare, key=lambda x: members[x][None]))
    for group in dict.fromkeys((first, *order)):
        counts = members[group]
        fits = not held or taken + counts[None] / 2 <= wanted
        if fits and all(left[name] > count for name, count in counts.items()):
            left.subtract(counts)
            held.add(group)
            taken += counts[None]
    return held


def held_out(dataset: Dataset, share: float, seed: int) -> tuple[Dataset, Dataset | None]:
    """The training and the validation part. What came of one picture, video or PDF stays together."""

    def group_of(sample: Sample) -> Hashable:
        return sample.path.parent, _PART.sub("", sample.path.stem)

    members: dict[Hashable, Counter[Hashable]] = defaultdict(Counter)
    for sample in dataset.samples:
        members[group_of(sample)].update([None, *{(x.class_id,) for x in sample.instances}])
    held = groups_to_hold(members, share, seed) if len(members) >= _FEWEST_GROUPS else set()
    kept, taken = (tuple(x for x in dataset.samples if (group_of(x) in held) == out) for out in (False, True))
    validation = replace(dataset, source=f"the held-out part of {dataset.source}", samples=taken)
    return replace(dataset, samples=kept), validation if taken else None
