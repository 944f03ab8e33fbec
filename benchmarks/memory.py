"""The memory that a forward and a backward pass of attention take, beyond their inputs. Linux only.

Run it with MALLOC_MMAP_THRESHOLD_=65536, so that what is freed leaves the process at once.
"""

import re
from pathlib import Path

import torch

from visionkern.bench.cases import CASES
from visionkern.bench.measure import DTYPES


def mebibytes(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def peak(call):
    call()
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = mebibytes("VmRSS")
    call()
    return mebibytes("VmHWM") - before


if __name__ == "__main__":
    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads; peak MiB")
    for case in (case for case in CASES if case.op.endswith("_backward")):
        work = case.make(DTYPES["float32"])
        print(f"{case.name:<45} ours {peak(work.ours):6.1f}  {case.peer} {peak(work.peer):6.1f}")
