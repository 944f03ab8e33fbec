"""What the benchmarks share. Each prints its figures as lines of JSON, one for a row of a table."""

import argparse
import json
import re
import statistics
import time
from pathlib import Path

import torch

_REST = 0.05  # seconds, in which the last side's idle threads stop spinning


def parser_for(doc):
    return argparse.ArgumentParser(description=doc, formatter_class=argparse.RawDescriptionHelpFormatter)


def emit(row):
    print(json.dumps(row, ensure_ascii=False), flush=True)


def seconds(call):
    start = time.perf_counter()
    call()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() - start


def warm_up_calls(device):
    """On a GPU a shape is run, then recorded, and then captured as a CUDA graph."""
    return 3 if device == "cuda" else 1


class Turns:
    """Times calls that take turns, so that a noisy spell falls on all. A turn is the median of `repeats`."""

    def __init__(self, calls, rounds, repeats=1, warm_up=1):
        """The first call of each gives the `answers`, and is timed only if there are no rounds."""
        self.answers, self.times = {}, {name: [] for name in calls}
        for name, call in calls.items():
            first = seconds(lambda name=name, call=call: self.answers.update({name: call()}))
            self.times[name] += [] if rounds else [first]
            for _ in range(warm_up - 1):
                seconds(call)
        for _ in range(rounds):
            for name, call in calls.items():
                time.sleep(_REST)
                self.times[name].append(statistics.median(seconds(call) for _ in range(repeats)))

    def ms(self, name):
        return 1e3 * statistics.median(self.times[name])

    def ratio(self, slower, faster="ours"):
        """The median of the rounds' ratios."""
        return statistics.median(a / b for a, b in zip(self.times[slower], self.times[faster], strict=True))


def mebibytes(field):
    """A field of this process's status, on Linux. getrusage would count the parent's memory at the fork."""
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def added_mebibytes(call):
    """How far a call raises the process's memory at its peak, with no freed block kept from before."""
    from visionkern.ops import memory

    memory.release()
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = mebibytes("VmRSS")
    call()
    return mebibytes("VmHWM") - before
