"""Regressions are told from noise, in made-up runs."""

from dataclasses import replace

import numpy as np
import pytest

from python_tests.bench.samples import noisy_run, row
from visionkern.bench.compare import compare


def verdicts(old, new, **options):
    return [change.verdict for change in compare(old, new, **options)]


def slowed(timing, factor):
    return replace(timing, turns_ms=[factor * each for each in timing.turns_ms])


@pytest.mark.parametrize("noise", [0.01, 0.05, 0.2])
@pytest.mark.parametrize(("rows", "tables"), [(1, 400), (6, 200), (80, 40)])
def test_noise_and_drift_raise_few_alarms_even_without_a_second_timing(rows, tables, noise):
    draw = np.random.default_rng(0)
    found = [verdicts(noisy_run(draw, rows, noise), noisy_run(draw, rows, noise)) for _ in range(tables)]
    assert sum("slower" in each for each in found) <= tables / 100


@pytest.mark.parametrize(("noise", "factor"), [(0.01, 1.25), (0.05, 2)])
@pytest.mark.parametrize("rows", [1, 40])
def test_one_slower_row_is_found(rows, noise, factor):
    draw, found = np.random.default_rng(1), 0
    for _ in range(40):
        old, (first, *rest) = noisy_run(draw, rows, noise), noisy_run(draw, rows, noise)
        found += verdicts(old, [slowed(first, factor), *rest])[0] == "slower"
    assert found >= 36


def test_a_slowdown_of_every_row_is_no_drift():
    old, new = (noisy_run(np.random.default_rng(seed), 20, 0.01) for seed in (2, 3))
    assert set(verdicts(old, [slowed(each, 1.4) for each in new])) == {"slower"}


@pytest.mark.parametrize(
    ("ours", "peer", "verdict"),
    [
        ([1.09] * 10, 1, "same"),
        ([1.11] * 10, 1, "slower"),
        ([0.8] * 10, 1, "faster"),
        ([2] * 10, 2, "same"),  # a slower machine
        ([1] * 10, 0.5, "same"),  # a better peer
        ([3] * 9 + [1], 1, "same"),  # it can still run as fast
    ],
)
def test_steady_turns(ours, peer, verdict):
    assert verdicts([row(1, [1] * 10, [1] * 10)], [row(1, ours, [peer] * 10)]) == [verdict]


def test_the_tolerance_is_the_callers():
    old, new = [row(1, [1] * 10, [1] * 10)], [row(1, [1.05] * 10, [1] * 10)]
    assert verdicts(old, new, tolerance=0.02) == ["slower"]


def test_a_new_peer_is_no_control_but_the_other_rows_are():
    old = [row(name, [1] * 10, [1] * 10) for name in range(1, 8)]
    new = [row(1, [2] * 10, [0.1] * 10, "other"), *(row(name, [2] * 10, [2] * 10) for name in range(2, 8))]
    assert verdicts(old, new)[0] == "same" and verdicts(old, new[:1]) == ["slower"]


def test_a_faster_machine_hides_no_slowdown_but_is_none_itself():
    old = [row(name, [1] * 10, [1] * 10) for name in range(1, 8)]
    new = [row(name, [ms] * 10, [0.5] * 10) for name, ms in enumerate([1.2, 1, 0.5, 0.5, 0.5, 0.5, 0.3], 1)]
    assert verdicts(old, new) == ["slower", *["same"] * 5, "faster"]
