"""How time and memory grow at ten times the usual size (Linux).

    MALLOC_MMAP_THRESHOLD_=65536 python -m benchmarks.growth

Memory is what a call adds at its peak. Under that setting, what is freed leaves the process at once.
"""

from functools import partial

import torch

import visionkern as vk
from benchmarks import checkpoints
from benchmarks.timing import Turns, added_mebibytes, emit
from visionkern.ops.cases.box_nms import IOU_THRESHOLD, scene


def boxes(count):
    return partial(vk.ops.batched_nms, *scene(count, 80), IOU_THRESHOLD)


def classes(count):
    model, texts = vk.load(checkpoints.yolo_world(), device="cpu"), torch.randn(count, 512)
    names = [f"name {i}" for i in range(count)]
    return partial(model.predict, checkpoints.photo(640, 640), names, text_embeddings=texts)


def instances(count):
    smooth = torch.nn.functional.interpolate(torch.randn(1, 256, 8, 8), 256, mode="bilinear")
    features = smooth[0].movedim(0, 2).contiguous()
    return partial(vk.ops.decode_masks, torch.randn(count, 256), features, (1024, 1024), packed=True)


def overlaps(count):
    centres, places = torch.rand(count, 2, 1) * 256, torch.arange(256)
    rows, columns = ((places - centres).abs() < 24).unbind(1)
    return partial(vk.ops.mask_nms, rows[:, :, None] & columns[:, None], torch.rand(count), 0.5)


def cached_keys(count):
    caches, table = torch.randn(2, count // 8, 16, 16, 128), torch.randperm(count // 8).view(2, -1)
    return partial(vk.ops.paged_attention, torch.randn(2, 16, 128), *caches, table, torch.tensor([count] * 2))


def tokens(count):
    ranges = vk.masks.full([0, count], [0, count])
    return partial(vk.ops.hybrid_attention, *torch.randn(3, count, 12, 64), ranges)


def batch(count):
    model = vk.load(checkpoints.florence2(), device="cpu")
    images = torch.rand(count, 3, 64, 64).unbind()
    options = {"image_size": 192, "min_new_tokens": 8, "max_new_tokens": 8, "batch_size": count}
    return lambda: model.clear_cache() or list(model.predict_many(images, **options))


# The usual size, and by how much the work grows.
CASES = {
    "boxes of `batched_nms`": (boxes, 10_000, 10),
    "classes of YOLO-World-s": (classes, 1203, 10),
    "instances of `decode_masks`": (instances, 20, 10),
    "instances of `mask_nms`": (overlaps, 100, 100),
    "keys of `paged_attention`": (cached_keys, 2048, 10),
    "tokens of `hybrid_attention`": (tokens, 590, 100),
    "batch of Florence-2-base, at 192×192": (batch, 4, 10),
}

if __name__ == "__main__":
    torch.manual_seed(0)
    for name, (make, usual, work) in CASES.items():
        calls = {"usual": make(usual), "tenfold": make(10 * usual)}
        turns = Turns(calls, 3, 1 if make is batch else 3)
        row = {"size": name, "usual": str(usual), "ms": turns.ms("usual"), "work ×": work}
        memory = {f"{size} MiB": round(added_mebibytes(call), 1) for size, call in calls.items()}
        emit(row | {"time ×": turns.ratio("tenfold", "usual")} | memory)
