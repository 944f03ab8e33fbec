import pytest

from python_tests.peers.hub import serving


@pytest.fixture
def hub(tmp_path):
    with serving(tmp_path / "hub cache") as hub:
        yield hub
