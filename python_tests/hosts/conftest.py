import pytest

from visionkern.hosts import adapter
from visionkern.nn import rules, runs
from visionkern.ops import sdpa


@pytest.fixture
def at_any_size(monkeypatch):
    """Small models are otherwise left to torch."""
    for module, name in (adapter, "_LEAST_WORK"), (runs, "_LEAST_WORK"), (rules, "_LEAST_ELEMENTS"):
        monkeypatch.setattr(module, name, 0)
    monkeypatch.setattr(sdpa, "slower", lambda *_: None)
