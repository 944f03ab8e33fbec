"""Where a whole prediction's time goes, and each part's roofline bound.

    python -m benchmarks.floors florence2-base --dtype bfloat16

A kernel's roofline bound is the longer of its FLOPs and its bytes, each at this machine's peak. The `cost` in
each op's cases counts them. A cell is a part's milliseconds, and its % of peak.
"""

import time
from collections import Counter
from functools import partial
from unittest import mock

import torch

from benchmarks.falcon import Bench
from benchmarks.models import MODELS
from benchmarks.timing import emit, parser_for
from visionkern.bench.machine import measure_machine
from visionkern.bench.timer import elapsed
from visionkern.ops.cases import all_cases
from visionkern.ops.kernel import Kernel

OUTSIDE = "outside the kernels"


def profile(make, dtype, rounds):
    """Each part's seconds and roofline bound in one prediction."""
    machine, bind = measure_machine(torch.device("cpu"), ["float32", dtype]), Kernel.bind
    taken, bounds = Counter(), Counter()

    def timed(kernel, processor, args, results):
        def count(call):
            start = time.perf_counter()
            outcome, end = call(), time.perf_counter()
            cost = all_cases()[kernel.name].cost(**dict(zip(kernel.names, args, strict=True)))
            moved = sum(x.nbytes for x in (*args, *results) if torch.is_tensor(x))
            bounds[cost.part] += machine.roofline_seconds(
                cost.flops,
                str(cost.dtype).removeprefix("torch."),
                moved if cost.bytes is None else cost.bytes,
            )
            taken[cost.part] += end - start
            taken[OUTSIDE] -= time.perf_counter() - start  # with this bookkeeping
            return outcome

        return partial(count, bind(kernel, processor, args, results))

    with mock.patch.object(Kernel, "bind", timed):
        predict = make()
        for _ in range(3):  # a detector is recorded at its second call
            predict()
        taken.clear(), bounds.clear()
        whole = sum(elapsed(predict) for _ in range(rounds))
    taken[OUTSIDE] += whole
    return {part: (spent / rounds, bounds[part] / rounds) for part, spent in taken.most_common()}


def main():
    parser = parser_for(__doc__)
    parser.add_argument("models", nargs="+", choices=[*MODELS, "falcon"])
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument("--quantize", choices=["int8", "float16"])
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    loading = {"device": "cpu", "dtype": args.dtype, "quantize": args.quantize}
    for key in args.models:
        if key == "falcon":
            name, make = "Falcon Perception", lambda: Bench(**loading).first_answer
        else:
            name, make = MODELS[key].name, lambda key=key: MODELS[key].ours(**loading)
        parts = profile(make, args.dtype, args.rounds * getattr(MODELS.get(key), "repeats", 1))
        cells = {
            part: f"{1e3 * spent:.0f}" + (f" ({bound / spent:.0%})" if bound else "")
            for part, (spent, bound) in sorted(parts.items(), key=lambda item: item[0] == OUTSIDE)
        }
        emit({"model": name, "weights": args.quantize or args.dtype} | cells)


if __name__ == "__main__":
    main()
