"""How many images a second the host can hand a GPU. It needs no GPU.

    python -m benchmarks.feed

A reader decodes distinct JPEG photos of 0.2 to 0.9 megapixels on one core. For a detector, `predict_many`
also runs whole, with the device's work left out. From tensors, that is its calling thread's limit.
"""

import statistics
from functools import partial
from unittest import mock

import numpy as np
import torch
from PIL import Image

from benchmarks import checkpoints
from benchmarks.families import FAMILIES
from benchmarks.timing import emit
from visionkern.bench.timer import elapsed
from visionkern.models import frames
from visionkern.models.steps import Call
from visionkern.ops import backend
from visionkern.runtime.graph import Graphs

COUNT, ROUNDS, BATCH = 512, 3, 64
THRESHOLDS = {"yolo-world": 0, "detr": 0.5}


def rate(work, images):
    work(images[: 2 * BATCH])
    return len(images) / statistics.median(elapsed(partial(work, images)) for _ in range(ROUNDS))


def read(call, images):
    for image in images:
        call.prepare(image)


def predict(model, options, images):
    for _ in model.predict_many(images, batch_size=BATCH, **options):
        pass


def one_answer(model, photo, options):
    """The outputs of a real pass, which then stand for all others."""
    seen, real = [], Graphs.run

    def run(graphs, key, function, inputs, keep):
        return real(graphs, key, function, inputs, lambda outputs: seen.extend(outputs) or keep(outputs))

    with mock.patch.object(Graphs, "run", run):
        model.predict(photo, **options)
    return lambda _, key, function, inputs, keep: keep([x.expand(len(inputs[0]), *x.shape[1:]) for x in seen])


def row(name, photos):
    model = FAMILIES[name].load(device="cpu")
    options = {"threshold": THRESHOLDS[name]} if name in THRESHOLDS else {}
    options |= {"max_detections": 10} if name == "yolo-world" else {}
    reader = partial(read, Call(model, None, options))
    found = {"family": name, "a reader that resizes": rate(reader, photos[: 2 * BATCH])}
    answer = one_answer(model, photos[0], options) if name in THRESHOLDS else None
    with mock.patch.dict(backend.EMULATED, {"": 0}):  # which arranges the CPU's work as a GPU's
        found["a reader for a GPU"] = rate(reader, photos)
        if answer:
            pinned = torch.zeros(512 << 20, dtype=torch.uint8)  # which torch keeps, and uses again
            with (
                mock.patch.object(Graphs, "run", answer),
                mock.patch.object(frames, "staging", lambda shape, *_: pinned[: shape[0]]),
                mock.patch.object(frames, "resize", lambda *_: None),
                mock.patch.object(frames, "empty", lambda shape, *_: torch.empty(()).expand(shape)),
            ):
                whole = partial(predict, model, options)
                found[f"all, from files on {torch.get_num_threads()} cores"] = rate(whole, photos)
                tensors = [torch.from_numpy(np.array(Image.open(x))).movedim(2, 0) for x in photos]
                with mock.patch.object(
                    torch,
                    "cat",
                    lambda x, *_, real=torch.cat: x[0] if x[0].dtype == torch.uint8 else real(x, *_),
                ):
                    found["all, from tensors"] = rate(whole, tensors)
    return found


if __name__ == "__main__":
    for name in "yolo-world", "detr", "florence-2", "falcon-perception":
        emit(row(name, checkpoints.photos(COUNT)))
