"""Runs a trained Florence-2 or Falcon Perception in its own stack too, and counts the answers that differ."""

import argparse
import json
from pathlib import Path

import visionkern as vk
from python_tests.peers import trained
from visionkern.data.images import load_image

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("labels", type=Path, help="a COCO file; each image is asked for every category")
    parser.add_argument("--limit", type=int, default=100, help="images (%(default)s)")
    args = parser.parse_args()
    model, dataset = vk.load(args.model, device="cpu"), vk.metrics.read_dataset(args.labels)
    peer, names = trained.peer_of(model, args.model), [category.phrase for category in dataset.categories]
    rows = [
        trained.differences(model, peer, load_image(x.path), names) for x in dataset.samples[: args.limit]
    ]
    totals = {name: (max if name == "box pixels" else sum)(row[name] for row in rows) for name in rows[0]}
    print(json.dumps({"asked": len(rows) * len(names)} | totals))
