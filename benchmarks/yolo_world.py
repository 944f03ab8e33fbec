"""YOLO-World by visionkern and by ultralytics, on a random-weight checkpoint of a released size.

    python -m benchmarks.yolo_world
    python -m benchmarks.yolo_world --device cuda --dtype float16

`predict` runs from a decoded 640x640 photo to its detections. `forward` runs from a tensor to every anchor's
box and scores, with each side's own folding; in `unfolded` our module is given the texts at each call.
All the calls take turns, so that a noisy spell falls on each.
"""

import argparse
import json
import statistics
import tempfile
from importlib.metadata import version
from pathlib import Path

import numpy as np
import skimage.data
import torch
from PIL import Image

import visionkern as vk
from benchmarks.models import seconds
from python_tests.peers import yolo_world as peer

CLASSES = 80, 1203
SIDES = "ours", "ultralytics"


def calls_for(path, device, dtype):
    """By work and side. Each gives the detections' scores, or the first class's for every anchor."""
    photo = Image.fromarray(skimage.data.astronaut()).resize((640, 640))
    threads, ours, theirs = (
        torch.get_num_threads(),
        vk.load(path, device=device, dtype=dtype),
        peer.load(path),
    )
    options = {"device": device, "verbose": False} | ({"half": True} if dtype == "float16" else {})
    theirs.predict(photo, **options)  # folds its batch norms, and sets the threads
    torch.set_num_threads(threads)
    module, like = theirs.predictor.model.model, next(ours.module.parameters())
    pixels, texts = (
        (torch.from_numpy(np.array(photo)).movedim(2, 0)[None] / 255).to(like),
        module.txt_feats.to(like),
    )
    fixed = ours.reparameterize().module
    forward = torch.inference_mode()(lambda: module(pixels)[0][0, 4].float().cpu())
    return {
        ("forward", "ours"): torch.no_grad()(lambda: fixed(pixels)[1][0, :, 0].cpu()),
        ("forward", "ultralytics"): forward,
        ("unfolded", "ours"): torch.no_grad()(lambda: ours.module(pixels, texts)[1][0, :, 0].cpu()),
        ("unfolded", "ultralytics"): forward,
        ("predict", "ours"): lambda: ours.predict(photo).scores,
        ("predict", "ultralytics"): lambda: theirs.predict(photo, **options)[0].boxes.conf.float().cpu(),
    }


def compare(args):
    vk.ops.backend.strict = True  # a fallback would be timed as ours
    calls, threads = {}, torch.get_num_threads()
    with tempfile.TemporaryDirectory() as folder:
        for count in CLASSES:
            path = peer.make(Path(folder, str(count)), args.size, args.version, count)
            torch.set_num_threads(threads)
            calls |= {(count, *key): call for key, call in calls_for(path, args.device, args.dtype).items()}
    answers = {key: call() for key, call in calls.items()}
    rounds = [{key: seconds(call) for key, call in calls.items()} for _ in range(args.rounds + 2)][2:]
    rows = []
    for work in "predict", "forward", "unfolded":
        for count in CLASSES:
            ours, theirs = ((count, work, side) for side in SIDES)
            same = answers[ours].shape == answers[theirs].shape and answers[ours].allclose(
                answers[theirs], 0, 1e-4
            )
            rows.append(
                {"work": work, "classes": count, "same_answer": same}
                | {key[2]: 1e3 * statistics.median(times[key] for times in rounds) for key in (ours, theirs)}
                | {"ratio": statistics.median(times[theirs] / times[ours] for times in rounds)}
                | {
                    "growth": statistics.median(
                        times[ours] / times[CLASSES[0], work, "ours"] for times in rounds
                    )
                }
            )
    device = f"{threads} threads" if args.device == "cpu" else torch.cuda.get_device_name()
    versions = {name: version(name) for name in ("visionkern", "torch", "ultralytics")}
    return vars(args) | {"device": device, "versions": versions, "rows": rows}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--size", choices=list("smlx"), default="s")
    parser.add_argument("--version", type=int, choices=[1, 2], default=2)
    parser.add_argument("--dtype", choices=["float32", "float16"], default="float32")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--rounds", type=int, default=21)
    parser.add_argument("--json", action="store_true")
    report = compare(args := parser.parse_args())
    if args.json:
        return print(json.dumps(report, indent=2))
    print("YOLO-World-{size} v{version}, {dtype}, {device}; {versions}".format(**report))
    for row in report["rows"]:
        print(
            "{work:8} {classes:5} classes: ours {ours:6.1f} ms, ultralytics {ultralytics:6.1f} ms, "
            "ratio {ratio:.2f}; {growth:.2f} of our time for 80; the same answer: {same_answer}".format(**row)
        )


if __name__ == "__main__":
    main()
