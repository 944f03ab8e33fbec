"""What the benchmarks share. Each prints its figures as lines of JSON, one for a row of a table."""

import argparse
import json
import re
from pathlib import Path

_REST = 0.05  # seconds, in which the last side's idle threads stop spinning


def parser_for(doc):
    return argparse.ArgumentParser(description=doc, formatter_class=argparse.RawDescriptionHelpFormatter)


def emit(row):
    print(json.dumps(row, ensure_ascii=False), flush=True)


def warm_up_calls(device):
    """On a GPU a shape is run, then recorded, and then captured as a CUDA graph."""
    return 3 if device == "cuda" else 1


class Turns:
    """`time_calls`, with what each call answered. A turn is the median of `repeats`."""

    def __init__(self, calls, rounds, repeats=1, warm_up=1):
        """The first call of each gives the `answers`, and is timed only if there are no rounds."""
        from visionkern.bench.timer import Times, elapsed, time_calls  # a peer's cold start must not pay

        self.answers, self.times = {}, {}
        for name, call in calls.items():
            first = elapsed(lambda name=name, call=call: self.answers.update({name: call()}))
            self.times[name] = Times(((1e3 * first,),))
        if rounds:
            self.times = time_calls(calls, rounds=rounds, repeats=repeats, warm_up=warm_up - 1, rest=_REST)

    def ms(self, name):
        return self.times[name].ms

    def ratio(self, slower, faster="ours"):
        return self.times[faster].speedup_over(self.times[slower])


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
