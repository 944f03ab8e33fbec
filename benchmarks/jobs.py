"""The peak memory of `visionkern label` over 1,000 and 10,000 images, and the time of the import.

python -m benchmarks.jobs memory --model MODEL [any other flag of label]
python -m benchmarks.jobs import
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

IMPORT = (
    "import time, torch; start = time.perf_counter(); import visionkern; print(time.perf_counter() - start)"
)


def memory(flags):
    random = np.random.default_rng(0)
    for count in 1_000, 10_000:
        with tempfile.TemporaryDirectory() as folder:
            for number in range(count):
                tiles = Image.fromarray(random.integers(0, 256, (4, 4, 3), np.uint8))
                tiles.resize((96, 96), Image.Resampling.NEAREST).save(Path(folder, f"{number}.png"))
            command = (
                sys.executable,
                "-m",
                "visionkern",
                "label",
                folder,
                "--out",
                f"{folder}/out.json",
                *flags,
            )
            _, status, usage = os.wait4(os.posix_spawn(sys.executable, command, os.environ), 0)
            assert status == 0
            print(f"{count} images: {usage.ru_maxrss / 1024:.0f} MiB at the peak")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("part", choices=["memory", "import"])
    args, flags = parser.parse_known_args()
    if args.part == "memory":
        return memory(flags)
    seconds = [float(subprocess.check_output([sys.executable, "-c", IMPORT])) for _ in range(9)]
    print(f"import visionkern adds {statistics.median(seconds):.3f} s")


if __name__ == "__main__":
    main()
