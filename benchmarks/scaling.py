"""Whole predictions on more and more threads, up to the cores that this process may use.

python -m benchmarks.scaling yolo-80 detr florence2-base
"""

import torch

from benchmarks.models import MODELS
from benchmarks.timing import Turns, emit, parser_for


def main():
    parser = parser_for(__doc__)
    parser.add_argument("models", nargs="+", choices=MODELS)
    parser.add_argument("--rounds", type=int, default=3)
    args, most = parser.parse_args(), torch.get_num_threads()
    counts = sorted({most, *(2**power for power in range(most.bit_length()))})
    for key in args.models:
        times = {}
        for threads in counts:  # not in turns, since a model records its graphs again for each count
            torch.set_num_threads(threads)
            times[threads] = Turns({"ours": MODELS[key].ours(device="cpu")}, args.rounds, warm_up=2).ms(
                "ours"
            )
        gains = {f"{threads} threads ×": times[1] / times[threads] for threads in counts[1:]}
        emit({"model": MODELS[key].name, "1 thread, ms": times[1]} | gains)


if __name__ == "__main__":
    main()
