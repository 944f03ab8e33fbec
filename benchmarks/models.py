"""Whole predictions, from a photo to the answer, by visionkern and by transformers.

    python -m benchmarks.models detr
    python -m benchmarks.models florence2 --dtype bfloat16 --device cuda

The two sides take turns, so that a noisy spell falls on both. Then each runs in a process of its own, for
its peak memory and the time from its start to its first answer.
"""

import argparse
import json
import re
import statistics
import subprocess
import sys
import tempfile
import time
from importlib.metadata import version
from pathlib import Path

import skimage.data
import torch
from PIL import Image

DETR = "facebook/detr-resnet-50"
TOKENS = {"min_new_tokens": 100, "max_new_tokens": 100}
SIDES = ("ours", "transformers")


def write_florence2(folder, size="base"):
    """A random-weight checkpoint of a released size."""
    from python_tests.peers import florence2 as peer

    peer.make(folder, {"base": peer.BASE, "large": peer.LARGE}[size], peer.wide_tokenizer(), padding=38)
    return str(folder)


def prediction(family, source, side, dtype, device="cpu"):
    """Loads a model, and returns a call that gives its token ids or its sorted class ids."""
    photo = Image.fromarray(skimage.data.coffee()).resize((640, 480))
    if side == "ours":
        import visionkern as vk

        vk.ops.backend.strict = True  # a fallback would be timed as ours
        model = vk.load(source, device=device, dtype=dtype)
        if family == "detr":
            return lambda: sorted(model.predict(photo).class_ids.tolist())
        # Without this, every round but the first would skip the tower.
        return lambda: model.clear_cache() or model.predict(photo, **TOKENS).generations[0].token_ids

    import transformers

    from python_tests.peers import detr, florence2

    if family == "detr":
        model = transformers.DetrForObjectDetection.from_pretrained(source, dtype=dtype).to(device)
        processor = transformers.AutoImageProcessor.from_pretrained(source)
        return lambda: sorted(detr.predict(model, processor, photo)["labels"].tolist())
    model = transformers.Florence2ForConditionalGeneration.from_pretrained(source, dtype=dtype).to(device)
    processor = florence2.make_processor(florence2.wide_tokenizer(), 768)
    return lambda: florence2.generate(model, processor, photo, "<OD>", **TOKENS)


def compare(args):
    calls = [prediction(args.family, args.source, side, args.dtype, args.device) for side in SIDES]
    ours, theirs = (call() for call in calls)
    times = [[seconds(call) for call in calls] for _ in range(args.rounds)]
    report = {
        "model": args.family,
        "dtype": args.dtype,
        "device": f"{torch.get_num_threads()} threads"
        if args.device == "cpu"
        else torch.cuda.get_device_name(),
        "versions": {name: version(name) for name in ("visionkern", "torch", "transformers")},
        "same_answer": ours == theirs,
        "ratios": sorted(peer / own for own, peer in times),
    }
    for side, samples in zip(SIDES, zip(*times, strict=True), strict=True):
        report[side] = {"seconds": statistics.median(samples)} | ({} if args.warm else cold_start(args, side))
    return report


def cold_start(args, side):
    options = ["--source", args.source, "--dtype", args.dtype, "--device", args.device, "--alone", side]
    start = time.perf_counter()
    peak = subprocess.run(
        [sys.executable, "-m", __spec__.name, args.family, *options], check=True, capture_output=True
    )
    return {"cold_seconds": time.perf_counter() - start, "peak_mib": float(peak.stdout)}


def show(report):
    print("{model}, {dtype}, {device}; the same answer: {same_answer}".format(**report))
    for side in SIDES:
        print(f"{side:13}", ", ".join(f"{name} {value:.4g}" for name, value in report[side].items()))
    ratios = report["ratios"]
    spread = f"{ratios[0]:.2f} to {ratios[-1]:.2f} over {len(ratios)} rounds"
    print(f"ratio {statistics.median(ratios):.2f} ({spread})")


def seconds(call):
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("family", choices=["detr", "florence2"])
    parser.add_argument("--source", help="default: DETR's real weights, or random ones for Florence-2")
    parser.add_argument("--size", choices=["base", "large"], default="base", help="of the random Florence-2")
    parser.add_argument("--dtype", choices=["float32", "bfloat16", "float16"], default="float32")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--warm", action="store_true", help="leave out the cold starts")
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--alone", choices=SIDES, help="run one side once, and print its peak MiB (Linux)")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        args.source = args.source or (DETR if args.family == "detr" else write_florence2(folder, args.size))
        if not args.alone:
            report = compare(args)
            return print(json.dumps(report, indent=2)) if args.json else show(report)
        prediction(args.family, args.source, args.alone, args.dtype, args.device)()
    # getrusage would count the memory of the parent at the fork.
    kilobytes = int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])
    print(kilobytes / 1024)


if __name__ == "__main__":
    main()
