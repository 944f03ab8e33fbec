"""Tells a regression from noise, between two runs. All changes are logarithms of ratios.

The turns of one run show its own noise, but not how the machine drifts from one run to the next. The peers
do: their code is the same in both, and they took turns with ours. So a row's change counts only beyond its
peer's, and how unevenly the peers changed is noise too.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import NormalDist, median

from .machine import Machine
from .measure import Timing

TOLERANCE = 0.1
_FALSE_ALARMS = 0.01  # the chance that is allowed for a whole table, and shared among its rows
_UNKNOWN_ERROR = 0.05  # of a median whose turns were not saved


@dataclass(frozen=True)
class Change:
    old: Timing
    new: Timing
    drift: float  # the peer's new time over its old
    limit: float  # the ratio, beyond that drift, from which a change counts
    verdict: str  # "slower", "faster" or "same"


def compare(old: Sequence[Timing], new: Sequence[Timing], tolerance: float = TOLERANCE) -> list[Change]:
    """Of the rows that both have."""
    before = {row.key: row for row in old}
    pairs = [(before[row.key], row) for row in {row.key: row for row in new}.values() if row.key in before]
    peers = [_peer_turns(*pair) for pair in pairs]
    drifts = [math.log(median(turns[1]) / median(turns[0])) for turns in peers if turns]
    # A few rows say little of how unevenly the machine drifts, so then a part of its drift is noise.
    many = len(drifts) >= 5
    uneven = _deviation(drifts) if many else max(map(abs, drifts), default=0) / 4
    general, least = median(drifts) if many else 0, math.log1p(tolerance)
    sigmas = NormalDist().inv_cdf(1 - _FALSE_ALARMS / max(len(pairs), 1))
    changes = []
    for (first, second), turns in zip(pairs, peers, strict=True):
        ours = first.turns_ms, second.turns_ms
        drift = math.log(median(turns[1]) / median(turns[0])) if turns else median(drifts or [0])
        errors = [_error(mine, theirs) for mine, theirs in zip(ours, turns or ((), ()), strict=True)]
        limit = least + sigmas * math.hypot(uneven, *errors)
        # Noise only adds time, so the best turn must have changed as well as the median.
        low, high = sorted(math.log(pick(ours[1]) / pick(ours[0])) for pick in (median, min))
        # A peer that alone got faster says nothing against ours.
        slower = low > least and low - max(drift, min(general, 0)) > limit
        faster = -high > least and min(drift, max(general, 0)) - high > limit
        verdict = "slower" if slower else "faster" if faster else "same"
        changes.append(Change(first, second, math.exp(drift), math.exp(min(limit, 99)), verdict))
    return changes


def unmatched(rows: Sequence[Timing], others: Sequence[Timing]) -> list[str]:
    """The names of the rows that `others` lacks."""
    known = {row.key for row in others}
    return list(dict.fromkeys(" ".join(row.key) for row in rows if row.key not in known))


def differences(old: Machine, new: Machine) -> list[str]:
    """Each as "threads: 8, now 2". What only one run recorded is passed over."""
    names = "processor", "architecture", "backend", "cores", "threads", "torch"
    before, after = ({name: getattr(x, name) for name in names} | x.versions for x in (old, new))
    return [f"{k}: {x}, now {after[k]}" for k, x in before.items() if x and after.get(k) and x != after[k]]


def _peer_turns(old: Timing, new: Timing) -> tuple[list[float], list[float]] | None:
    """Of one peer that both runs timed. Which is the fastest may change."""
    for name in new.peer, old.peer, *new.peer_turns_ms:
        if name in old.peer_turns_ms and name in new.peer_turns_ms:
            return old.peer_turns_ms[name], new.peer_turns_ms[name]
    return None


def _error(ours: Sequence[float], peer: Sequence[float]) -> float:
    """The standard error of our median, against the peer's. A spell that slowed both is no error."""
    if len(ours) < 3:
        return _UNKNOWN_ERROR
    ratios = [a / b for a, b in zip(ours, peer, strict=True)] if len(ours) == len(peer) else ours
    return 1.25 * _deviation([math.log(each) for each in ratios]) / math.sqrt(len(ours))


def _deviation(values: Sequence[float]) -> float:
    """A standard deviation that a few outliers do not move."""
    middle = median(values)
    return 1.4826 * median(abs(each - middle) for each in values)
