"""The cases of `visionkern bench`, a row for each, in float32 and bfloat16.

    python -m benchmarks.kernels
    MALLOC_MMAP_THRESHOLD_=65536 python -m benchmarks.kernels --memory

The peer is the fastest of the case's, torch.compile included. `--memory` gives instead what a forward and a
backward pass take beyond their inputs, beside eager PyTorch (Linux).
"""

import torch

from benchmarks.timing import added_mebibytes, emit, parser_for
from visionkern.bench.machine import measure_machine
from visionkern.bench.measure import time_case
from visionkern.ops import backend
from visionkern.ops.cases import timed_cases

DTYPES = "float32", "bfloat16"


def times(case, machine):
    row, peers = {}, {}
    for dtype in DTYPES:
        timing = time_case(case, dtype, machine, compiled=True, seconds=0.3)
        row[dtype] = f"{timing.ours_ms:.3g}, **{timing.ratio:.3g}×**, {timing.ceiling_share:.0%}"
        peers[timing.peer.removesuffix(", compiled")] = None
    return {"peer": "; ".join(peers)} | row


def memory(case):
    work = case.make(torch.float32)
    (peer,) = work.peers.values()
    work.ours(), peer()
    return {"ours, MiB": added_mebibytes(work.ours), "peer, MiB": added_mebibytes(peer)}


if __name__ == "__main__":
    parser = parser_for(__doc__)
    parser.add_argument("--memory", action="store_true")
    args, machine = parser.parse_args(), measure_machine(torch.device("cpu"), DTYPES)
    backend.strict = True  # a fallback would be timed as ours
    for case in timed_cases(torch.device("cpu")):
        if not args.memory or case.op.endswith("_backward"):
            figures = memory(case) if args.memory else times(case, machine)
            emit({"op": f"`{case.op}`", "shape": case.shape} | figures)
