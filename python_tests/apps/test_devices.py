import pytest

from python_tests.cards import pretend_cards
from visionkern.models.load import read_devices

ALL = ["cuda:0", "cuda:1", "cuda:2"]


@pytest.mark.parametrize(
    ("given", "found"),
    [
        (None, ALL),
        ("cuda", ALL),
        ("cuda:1", ALL[1:2]),
        ("cuda:2, cuda:0", ALL[::-2]),
        ("cpu,cpu", ["cpu"] * 2),
    ],
)
def test_a_list_of_devices_is_read_without_opening_any(given, found):
    with pretend_cards(3) as opened:
        assert read_devices(given) == found and not opened


def test_without_a_gpu_the_default_is_the_cpu():
    with pretend_cards(0):
        assert read_devices(None) == ["cpu"]


@pytest.mark.parametrize(
    ("count", "given", "named"),
    [(2, "cuda:0,cuda:2", "cuda:2"), (2, "cuda:0,1", "1"), (2, "cpu,", ""), (0, "cuda", "cuda")],
)
def test_a_device_that_is_not_there_is_named(count, given, named):
    with pretend_cards(count), pytest.raises(ValueError, match=f"the device '{named}' cannot be used"):
        read_devices(given)
