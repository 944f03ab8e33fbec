"""Where a whole prediction's time goes, and each part's floor.

    python -m benchmarks.floors florence2-base --dtype bfloat16

A kernel's floor is the longer of its arithmetic and its bytes, each at this machine's ceiling. Winograd's
convolutions count the quarter of the products that they make, in float32. Bytes are multiplied four times as
fast as float32, or on AMX twice as fast as bfloat16.
"""

import time
from collections import Counter
from functools import partial
from unittest import mock

import torch

from benchmarks.falcon import Bench
from benchmarks.models import MODELS
from benchmarks.timing import emit, parser_for, seconds
from visionkern.bench.measure import measure_machine
from visionkern.ops import backend
from visionkern.ops.kernel import Kernel

OUTSIDE = "outside the kernels"


def work_of(op, args, results):
    """A call's part, its arithmetic in units of its dtype's ceiling, that dtype, and its bytes."""
    x = args.get("x", args.get("q"))
    moved = sum(t.nbytes for t in (*args.values(), *results) if torch.is_tensor(t))
    if op in ("convolve", "few_row_linear", "int8_linear"):
        weight, out = args["weight"], args["out"] if op == "convolve" else results[0]
        flops = 2 * out.numel() * weight[0].numel()
        on_amx = backend.current() == "amx"
        if args.get("round_inputs") and on_amx:
            return "GEMM", flops / 2, torch.bfloat16, moved
        winograd = weight.shape[1:3] == (3, 3) and args["stride"] == 1
        if args.get("round_inputs") or (winograd and not (on_amx and x.dtype == torch.bfloat16)):
            return "GEMM", flops / 4, torch.float32, moved
        return "GEMM" if op == "convolve" else "GEMV", flops, x.dtype, moved
    if op == "paged_attention":
        keys = int(args["cache_seqlens"].sum())
        if len(x) >= 64:  # the prefill of one image, whose tokens all see each other
            return "attention", 4 * keys * x.numel(), x.dtype, 0
        return (
            "paged attention",
            0,
            x.dtype,
            keys * (args["k_cache"][0, 0].nbytes + args["v_cache"][0, 0].nbytes),
        )
    if op in ("best_class", "max_sigmoid_attention"):
        features = args["features"]
        texts = len(args["weight"]) if op == "best_class" else args["guide"].shape[1]
        return "other kernels", 2 * features.numel() * texts, features.dtype, moved
    if op == "pixel_linear":
        return "other kernels", 2 * args["into"].numel() * len(args["weight"]), args["into"].dtype, moved
    if op == "hybrid_attention":
        return "attention", 4 * int(args["key_ranges"].diff().sum()) * x[0].numel(), x.dtype, moved
    if op == "window_attention":
        return "attention", 4 * x.numel() * args["window_size"] ** 2, x.dtype, moved
    if "cache" in " ".join(args):  # of a cache, only the new tokens are written
        moved = 2 * next(iter(args.values())).nbytes
    return "other kernels", 0, torch.float32, moved


def profile(make, dtype, rounds):
    """Each part's seconds and floor in one prediction."""
    machine, bind = measure_machine(torch.device("cpu"), ["float32", dtype]), Kernel.bind
    taken, floors = Counter(), Counter()

    def timed(kernel, processor, args, results):
        def count(call):
            start = time.perf_counter()
            outcome, end = call(), time.perf_counter()
            named = dict(zip(kernel.names, args, strict=True))
            part, flops, kind, moved = work_of(kernel.name, named, results)
            rate = machine.gflops[str(kind).removeprefix("torch.")]
            floors[part] += max(flops / rate, moved / machine.gb_per_s) / 1e9
            taken[part] += end - start
            taken[OUTSIDE] -= time.perf_counter() - start  # with this bookkeeping
            return outcome

        return partial(count, bind(kernel, processor, args, results))

    with mock.patch.object(Kernel, "bind", timed):
        predict = make()
        for _ in range(3):  # a detector is recorded at its second call
            predict()
        taken.clear(), floors.clear()
        whole = sum(seconds(predict) for _ in range(rounds))
    taken[OUTSIDE] += whole
    return {part: (spent / rounds, floors[part] / rounds) for part, spent in taken.most_common()}


def main():
    parser = parser_for(__doc__)
    parser.add_argument("models", nargs="+", choices=[*MODELS, "falcon"])
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument("--quantize", choices=["int8"])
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
            part: f"{1e3 * spent:.0f}" + (f" ({floor / spent:.0%})" if floor else "")
            for part, (spent, floor) in sorted(parts.items(), key=lambda item: item[0] == OUTSIDE)
        }
        emit({"model": name, "weights": args.quantize or args.dtype} | cells)


if __name__ == "__main__":
    main()
