"""A decode step at batch sizes 1 to 8, and its memory bandwidth utilisation.

    python -m benchmarks.decode florence2 --dtype bfloat16 --quantize int8

Florence-2's rows are beams, and Falcon's are queries of one image of 512x512. A step is timed inside whole
predictions, with the host's work between steps, and the bandwidth is measured between them. Its bytes are the
weights, and the keys and values of the image.
"""

import statistics
import time
from itertools import pairwise
from unittest import mock

import torch

import visionkern as vk
from benchmarks import checkpoints
from benchmarks.falcon import NAMES
from benchmarks.timing import emit, parser_for
from visionkern.bench.machine import measure_machine
from visionkern.engine.stepper import Stepper


def bytes_of(*modules):
    """Of a screened head, only the screen is read."""
    return sum(
        x.nbytes for module in modules for x in getattr(module, "screen", module).state_dict().values()
    )


def florence2(loading):
    model = vk.load(checkpoints.florence2(), **loading)
    bart, image = model.module.language_model, model.encode(checkpoints.photo())
    layers, config = bart.decoder.layers, bart.config
    once = (part for layer in layers for part in (layer.encoder_attn.k_proj, layer.encoder_attn.v_proj))
    cached = 2 * len(layers) * len(image.features) * config.d_model * model.dtype.itemsize
    tokens = {"min_new_tokens": 50, "max_new_tokens": 50}
    read = bytes_of(layers, bart.lm_head) - bytes_of(*once) + cached
    return "Florence-2-base", read, lambda rows: model.predict(image, num_beams=rows, **tokens)


def falcon(loading):
    model = vk.load(checkpoints.falcon(), **loading)
    module, image = model.module, model.encode(checkpoints.photo(512, 512), image_size=512)
    config = module.config
    heads = module.output, module.coord_decoder, module.size_decoder, module.proj_segm
    cached = image.features.tokens * config.n_layers * (config.n_heads + config.n_kv_heads) * config.head_dim
    read = bytes_of(module.layers, *heads) + cached * model._decoder().cache_layout().dtype.itemsize
    tokens = {"min_new_tokens": 13, "max_new_tokens": 13}  # so that no step has drafted rows
    return "Falcon Perception", read, lambda rows: model.predict(image, NAMES[:rows], **tokens)


def step_seconds(predict):
    starts, step = [], Stepper.__call__

    def timed(*args):
        starts.append(time.perf_counter())
        step(*args)

    with mock.patch.object(Stepper, "__call__", timed):
        predict()
    return statistics.median(later - earlier for earlier, later in pairwise(starts))


def main():
    families = {"florence2": florence2, "falcon": falcon}
    parser = parser_for(__doc__)
    parser.add_argument("family", choices=families)
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument("--quantize", choices=["int8", "float16"])
    parser.add_argument("--rows", type=int, nargs="+", default=[1, 3, 8])
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    loading = {"device": "cpu", "dtype": args.dtype, "quantize": args.quantize}
    name, read, predict = families[args.family](loading)
    row = {"model": name, "weights": args.quantize or args.dtype, "MB": read / 1e6}
    for rows in args.rows:
        times, shares = [], []
        for _ in range(args.rounds):
            times.append(step_seconds(lambda rows=rows: predict(rows)))
            shares.append(read / times[-1] / measure_machine(torch.device("cpu"), []).gb_per_s / 1e9)
        row[f"batch {rows}, ms"] = 1e3 * statistics.median(times)
        row[f"batch {rows}, of peak %"] = statistics.median(shares)
    emit(row)


if __name__ == "__main__":
    main()
