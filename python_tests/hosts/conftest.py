import pytest

from visionkern.hosts import scoping
from visionkern.nn import runs
from visionkern.ops import sdpa


@pytest.fixture
def at_any_size(monkeypatch):
    """Small models are otherwise left to torch."""
    for module in scoping, runs:
        monkeypatch.setattr(module, "_LEAST_WORK", 0)
    monkeypatch.setattr(sdpa, "slower", lambda *_: None)
