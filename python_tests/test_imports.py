"""A family's code is imported when it is loaded."""

import json
import subprocess
import sys

import pytest

from visionkern.extras import needs_extra

# A family's record is its package's `__init__`. The settings of training hold defaults that --help shows.
RUN = """
import json, sys
sys.modules["tokenizers"] = None
from visionkern.apps.cli import main
statuses = [main(["run", sys.argv[1], "--model", model, "--device", "cpu"]) for model in sys.argv[2:3]]
modules = [name for name in sys.modules if name.startswith("visionkern.models.") and name.count(".") > 2]
statuses += [main(["run", sys.argv[1], "--model", model, "--device", "cpu"]) for model in sys.argv[3:]]
print(json.dumps([statuses, [name for name in modules if name != "visionkern.models.training.settings"]]))
"""


def test_one_broken_import_does_not_stop_the_other_families(
    detr_peer, florence_peer, yolo_files, photos, tmp_path
):
    photos[1].save(tmp_path / "cat.png")
    arguments = tmp_path / "cat.png", detr_peer[0], florence_peer[0], yolo_files[2]
    done = subprocess.run([sys.executable, "-c", RUN, *arguments], capture_output=True, text=True, check=True)
    statuses, modules = json.loads(done.stdout.splitlines()[-1])
    assert statuses == [0, 1, 0] and "Traceback" not in done.stderr
    assert {name.split(".")[2] for name in modules} == {"detr"}


def test_a_version_that_lacks_a_name_is_told_from_a_missing_package():
    with (
        pytest.raises(ImportError, match=r"^reading needs another version of json: \S+ -m pip install"),
        needs_extra("pdf", "reading"),
    ):
        from json import absent  # noqa: F401
