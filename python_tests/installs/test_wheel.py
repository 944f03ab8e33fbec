"""The wheel as a user gets it: by pip, with the newest runtime dependencies and nothing else."""

import re
import subprocess
import sys
from importlib.metadata import metadata

import pytest

from . import user


@pytest.mark.hub
def test_it_runs_the_main_job_and_names_each_missing_extra(wheel, environment, run_jobs, assert_main_job):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", environment], check=True)
    pip = sys.executable, "-m", "pip", "--python", environment / "bin/python"
    subprocess.run([*pip, "install", "--quiet", "--no-compile", wheel], check=True)
    outcomes = run_jobs("main", *user.EXTRAS)
    assert_main_job(outcomes.pop("main"))
    for extra, said in outcomes.items():
        command = re.escape(f"{environment}/bin/python -m pip install 'visionkern[{extra}]'")
        assert re.fullmatch(rf"[^\n]+ needs \w+: {command}", str(said)), said


def test_every_extra_has_a_job():
    assert set(metadata("visionkern").get_all("Provides-Extra")) == set(user.EXTRAS)
