"""`make test-installs`: too slow for every commit. uv links one copy of torch into all the environments."""

import subprocess
import sys
from importlib.metadata import metadata

import pytest

from . import user
from .conftest import ROOT

OLDEST_PYTHON = metadata("visionkern")["Requires-Python"].removeprefix(">=")


def uv(*arguments):
    subprocess.run([sys.executable, "-m", "uv", "--quiet", *arguments], check=True)


@pytest.fixture(scope="module")
def wheel_from_git(tmp_path_factory):
    """Of the last commit, as pip builds it for the oldest Python, with the newest build tools."""
    folder = tmp_path_factory.mktemp("git")
    uv("venv", "--seed", "--python", OLDEST_PYTHON, folder / "builder")
    options = "--quiet", "--no-deps", "--wheel-dir", folder, "-Ccmake.define.VISIONKERN_NATIVE=ON"
    subprocess.run([folder / "builder/bin/pip", "wheel", *options, f"git+{ROOT.as_uri()}"], check=True)
    return next(folder.glob("*.whl"))


@pytest.fixture(params=["newest", "oldest"])
def install(request, environment):
    oldest = request.param == "oldest"
    wheel = request.getfixturevalue("wheel_from_git" if oldest else "wheel")

    def install(*flags):
        uv("venv", "--python", OLDEST_PYTHON if oldest else sys.executable, environment)
        into = "pip", "install", "--python", environment
        resolution = "lowest-direct" if oldest else "highest"
        uv(*into, "--resolution", resolution, "--requirements", ROOT / "pyproject.toml", *flags)
        uv(*into, "--no-deps", wheel)

    return install


def test_the_main_job(install, run_jobs, assert_main_job):
    install()
    assert_main_job(run_jobs("main")["main"])


@pytest.mark.parametrize("extra", user.EXTRAS)
def test_an_extra_alone(install, run_jobs, extra):
    install("--extra", extra)
    assert run_jobs(extra) == {extra: True}
