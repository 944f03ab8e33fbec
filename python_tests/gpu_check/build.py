"""Unpacks the wheels, and builds the package for this machine alone, unless that is done."""

import argparse
import hashlib
import importlib
import json
import shutil
import tempfile
from pathlib import Path

from . import BUILD, EXTRAS, ROOT, SITE, wheels

SOURCES = "CMakeLists.txt", "pyproject.toml", "csrc/**/*", "src/**/*.py", "python_tests/emulator/**/*"


def digest(root, definitions):
    """Of contents, since a copy to another machine may change every date."""
    found = hashlib.sha256(repr(definitions).encode())
    for path in sorted(path for pattern in SOURCES for path in root.glob(pattern)):
        if path.is_file() and path.suffix != ".pyc":
            found.update(bytes(path.relative_to(root)) + path.read_bytes())
    return found.hexdigest()


def build(definitions):
    """Through the build back end itself, so that it needs no pip."""
    import pybind11
    from scikit_build_core.build import build_wheel

    definitions = definitions | {"pybind11_DIR": pybind11.get_cmake_dir()}
    settings = {f"cmake.define.{name}": value for name, value in definitions.items()}
    with tempfile.TemporaryDirectory() as folder:
        wheel = build_wheel(folder, settings | {"build-dir": str(BUILD / "cmake")})
        shutil.rmtree(SITE, ignore_errors=True)
        wheels.unpack(Path(folder, wheel), SITE)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("wheels", type=Path)
    parser.add_argument("--emulator", action="store_true")
    args = parser.parse_args()
    unpacked = wheels.unpack_missing(args.wheels, EXTRAS)
    importlib.invalidate_caches()
    if reason := wheels.absence("scikit_build_core", "pybind11", "pycocotools"):
        raise SystemExit(f"the build {reason}; `make gpu-wheels` downloads them, for {args.wheels}")
    definitions = {"VISIONKERN_NATIVE": "ON", "VISIONKERN_EMULATOR": "ON" if args.emulator else "OFF"}
    stamp, wanted = SITE / "digest", digest(ROOT, definitions)
    done = stamp.exists() and stamp.read_text() == wanted
    if not done:
        build(definitions)
        stamp.write_text(wanted)
    print(json.dumps({"package": "up to date" if done else "built", "wheels": unpacked}))


if __name__ == "__main__":
    main()
