"""The peak memory of `visionkern label` over 1,000 and 10,000 distinct images, with a tiny Florence-2."""

import os
import sys
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks import checkpoints
from benchmarks.timing import emit

FLAGS = "--image-size 64 --max-new-tokens 3 --num-beams 1"


def peak_mebibytes(count):
    random = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as folder:
        for number in range(count):
            tiles = Image.fromarray(random.integers(0, 256, (4, 4, 3), np.uint8))
            tiles.resize((96, 96), Image.Resampling.NEAREST).save(Path(folder, f"{number}.png"))
        label = ["label", folder, "--out", f"{folder}/out.json", "--model", checkpoints.florence2("tiny")]
        command = [sys.executable, "-m", "visionkern", *label, *FLAGS.split()]
        to_stderr = [(os.POSIX_SPAWN_DUP2, 2, 1)]  # its summary is no row of the table
        child = os.posix_spawn(sys.executable, command, os.environ, file_actions=to_stderr)
        _, status, usage = os.wait4(child, 0)
    assert status == 0
    return usage.ru_maxrss / 1024


if __name__ == "__main__":
    for count in 1_000, 10_000:
        emit({"images": count, "peak MiB": peak_mebibytes(count)})
