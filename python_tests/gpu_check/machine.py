"""Names the GPU and the versions that a stage's figures belong to."""

import json
import os
import platform
from importlib.metadata import version

import torch

if __name__ == "__main__":
    if not (stand_in := os.environ.get("VISIONKERN_REHEARSAL")) and not torch.cuda.is_available():
        raise SystemExit(f"torch {torch.__version__} finds no GPU")
    row = {"GPU": stand_in or torch.cuda.get_device_name(), "cores": len(os.sched_getaffinity(0))}
    versions = {name: f"{name} {version(name)}" for name in ("torch", "transformers")}
    print(json.dumps(row | versions | {"Python": f"Python {platform.python_version()}"}))
