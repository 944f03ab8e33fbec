"""The packages that are carried to a machine with no network."""

import importlib.metadata
import zipfile
from importlib.util import find_spec

FALCON = ("falcon_perception",)
ULTRALYTICS = "ultralytics", "cv2", "matplotlib"


def unpack_missing(folder, target):
    """Returns their names. A package that this Python has is left alone, as its others may depend on it."""
    unpacked = []
    for wheel in sorted(folder.glob("*.whl")):
        name = wheel.name.partition("-")[0]
        if not any(importlib.metadata.distributions(name=name)):
            unpack(wheel, target)
            unpacked.append(name)
    return unpacked


def unpack(wheel, target):
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(target)


def absence(*modules):
    """Why work that imports these must be skipped, if it must."""
    missing = [name for name in modules if not find_spec(name)]
    return f"needs {', '.join(missing)}" if missing else None
