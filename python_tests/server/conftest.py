import pytest

from .serving import KEY, serving


@pytest.fixture(scope="session")
def server(falcon_peers):
    """A real process with a tiny Falcon Perception, and a client of it."""
    options = "--api-key", KEY, "--max-body-mb", 1, "--max-queue", 20, "--image-size", 96
    options += "--max-new-tokens", 64, "--allow-origin", "https://app.example"
    with serving("--model", falcon_peers["perception"][0], *options) as (_, client):
        yield client
