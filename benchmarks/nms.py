"""Box NMS of clustered boxes, by visionkern, torchvision, OpenCV and powerboxes.

    python -m benchmarks.nms
    python -m benchmarks.nms --device cuda
    python -m benchmarks.nms --scene 100000 1

The sides take turns, so that a noisy spell falls on all. Times include the sort and Python's share, and each
peer gets its input ready in its own format. A peer that is not installed is left out.

Our answer must be that of torchvision's `nms` on the CPU, class by class. The peers' own are only compared:
they round differently, and torchvision's `batched_nms` shifts the boxes of small inputs.
"""

from importlib import import_module
from importlib.util import find_spec

import numpy as np
import torch

import visionkern as vk
from benchmarks.timing import emit, parser_for
from visionkern.bench import time_calls
from visionkern.ops.cases.box_nms import IOU_THRESHOLD, drop_in, libraries, scene

SCENES = (10_000, 1), (10_000, 80), (30_000, 1203)


def by_class(nms, boxes, scores, labels):
    """The indices that a function of one class keeps, by falling score."""
    kept = torch.zeros_like(labels, dtype=torch.bool)
    for label in labels.unique():
        (members,) = (labels == label).nonzero(as_tuple=True)
        kept[members[nms(boxes[members], scores[members], IOU_THRESHOLD)]] = True
    order = scores.argsort(descending=True, stable=True)
    return order[kept[order]]


def expected(image):
    nms = import_module("torchvision.ops").nms if find_spec("torchvision") else vk.reference.nms
    return by_class(nms, *image)


def our_batch(images):
    """One call for all the images. It keeps every survivor, as the peers do."""
    boxes, scores, labels = (torch.stack(each) for each in zip(*images, strict=True))
    count = boxes.shape[1]
    options = {"iou_threshold": IOU_THRESHOLD, "max_detections": count, "max_candidates": count}
    return lambda: (
        vk.ops.detection_nms(
            boxes, scores[..., None], class_ids=labels, score_threshold=-1, **options
        ).indices
    )


def calls_for(images):
    """For each side, a call that gives each image's indices."""
    each = [{"ours": drop_in(vk.ops, *image)} | libraries(*image) for image in images]
    calls = {side: lambda side=side: [image[side]() for image in each] for side in each[0]}
    return calls | ({"ours": our_batch(images)} if len(images) > 1 else {})


def listed(indices):
    indices = np.asarray(indices.cpu() if torch.is_tensor(indices) else indices)
    return indices[indices >= 0].tolist()


def compare(count, classes, batch, device, seconds):
    torch.manual_seed(0)
    images = [scene(count, classes) for _ in range(batch)]
    wanted = [expected(image).tolist() for image in images]
    calls = calls_for([[x.to(device) for x in image] for image in images])
    answers = {side: [listed(each) for each in call()] for side, call in calls.items()}
    if answers["ours"] != wanted:
        raise SystemExit(f"our answer is wrong for {count} boxes of {classes} classes")
    ours, *others = (times.ms for times in time_calls(calls, seconds=seconds).values())
    row = {"images": batch, "boxes": count, "classes": classes, "ours, ms": ours}
    ratios = {f"{side} ×": time / ours for side, time in zip(list(calls)[1:], others, strict=True)}
    differing = (
        sum(len(set(a) ^ set(b)) for a, b in zip(found, wanted, strict=True)) for found in answers.values()
    )
    emit(row | ratios | {"most boxes that differ": max(differing)})


def main():
    parser = parser_for(__doc__)
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--batch", type=int, help="images a call (default: 1 on a CPU, and 32 on a GPU)")
    parser.add_argument("--scene", type=int, nargs=2, action="append", metavar=("BOXES", "CLASSES"))
    parser.add_argument("--seconds", type=float, default=1, help="spent on each side of a scene (default: 1)")
    args = parser.parse_args()
    batch = args.batch if args.batch is not None else 1 if args.device.type == "cpu" else 32
    scenes = args.scene or SCENES
    if min(batch, args.seconds, *map(min, scenes)) <= 0:
        parser.error("--batch, --scene and --seconds must be above 0")
    if args.device.type == "cuda" and not torch.cuda.is_available():
        parser.error("torch finds no GPU; --device cpu always works")
    vk.ops.backend.strict = True  # a fallback would be timed as ours
    for count, classes in scenes:
        compare(count, classes, batch, args.device, args.seconds)


if __name__ == "__main__":
    main()
