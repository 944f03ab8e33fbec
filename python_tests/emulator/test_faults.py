"""The emulator catches each kind of mistake that a GPU might let pass."""

import pytest
import torch
from torch.utils.dlpack import to_dlpack

from visionkern import _emulator
from visionkern.ops import backend

GIVEN = torch.arange(256, dtype=torch.int32).view(64, 4)


def reverse(mistake, card="emulated_sm86"):
    out = torch.zeros_like(GIVEN)
    with backend.use(card):
        _emulator.reverse(0, 0, None, to_dlpack(out), to_dlpack(GIVEN), mistake)
    return out


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ("no barrier", "race|before it is written"),
        ("warp barrier", "race|before it is written"),
        ("late wait", "race|before the wait for its copy"),
        ("early reuse", "race"),
        ("no wait", "before the wait for its copy"),
        ("no commit", "before the wait for its copy"),
        ("unwritten", "read before it is written"),
        ("overrun", "store is out of bounds: byte 1024 of 1024"),
        ("shared overrun", "store is out of bounds: byte 2048 of 2048"),
        ("misaligned", "load of 16 bytes is misaligned"),
        ("skipped barrier", "not every thread reaches|race|before"),
        ("early exit", "not every thread reaches"),
        ("divergent shuffle", "not every thread reaches"),
        ("bare pointer", "outside the wrappers"),
        ("host read", "by host code"),
        ("many threads", "outside the card's limits"),
        ("much memory", "outside the card's limits"),
    ],
)
def test_a_mistake_is_caught_in_any_order_of_threads(mistake, message):
    for _ in range(10):
        with pytest.raises(RuntimeError, match=message):
            reverse(mistake)
    assert torch.equal(reverse("none"), GIVEN.flip(0))


def test_a_t4_has_no_async_copies_and_the_fault_names_its_line():
    with pytest.raises(RuntimeError, match=r"needs sm_80 \(.*faults\.cu:\d+"):
        reverse("none", "emulated_sm75")


@pytest.mark.parametrize(("mistake", "conflicts"), [("none", 0), ("bank conflict", 16)])
def test_bank_conflicts_are_counted(mistake, conflicts):
    _emulator.start_counting()
    reverse(mistake)
    assert _emulator.stop_counting()["bank_conflicts"] == conflicts
