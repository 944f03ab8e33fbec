import json
import subprocess
import sys

import pytest

import visionkern as vk

AFTER_IMPORT = """
import json, sys, psutil, torch, visionkern as vk
vk.ops.window_attention(*torch.ones(3, 1, 24, 24, 2, 32), 12)
print(json.dumps([list(sys.modules), [each.path for each in psutil.Process().memory_maps()]]))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads the process's maps")
def test_importing_brings_no_model_and_no_second_openmp():
    modules, libraries = json.loads(subprocess.check_output([sys.executable, "-c", AFTER_IMPORT]))
    assert not {"visionkern.models", "PIL", "transformers", "huggingface_hub", "fastapi"} & set(modules)
    assert len([path for path in libraries if "omp" in path.rpartition("/")[2].partition(".")[0][:7]]) == 1


def test_every_public_name_is_there():
    assert all(getattr(vk, name) and name in dir(vk) for name in vk.__all__)
    assert not hasattr(vk, "lode")
