"""The targets for an H100: each figure, whether it meets its target, and its peers' figures.

    python -m benchmarks.targets yolo-world --device cuda
    python -m benchmarks.targets falcon-ocr --compiled --device cuda

In half precision, and no photo comes twice. Ours is timed first, so a peer that hangs or fails costs only its
own rows. The peers that take minutes to compile run with --compiled, in place of the others.
"""

import gc
import statistics
import traceback
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image

from benchmarks import checkpoints
from benchmarks.checkpoints import SIZES, sized
from benchmarks.falcon import Bench, answer_of
from benchmarks.families import FAMILIES
from benchmarks.models import MODELS, YOLO_SIDE
from benchmarks.timing import Turns, emit, parser_for, warm_up_calls
from visionkern.bench.machine import measure_machine
from visionkern.bench.measure import time_case
from visionkern.data.errors import first_line
from visionkern.models.steps import Call
from visionkern.ops.cases import timed_cases

ROUNDS = sized(3, 1)
SIDE, PAGE, PAGE_TOKENS = sized((1024, (784, 1024), 512), (32, (32, 32), 4))
BOXES = 10  # on a usual photo


@dataclass(frozen=True)
class Work:
    """A round is `count` photos, of the same sizes in every round, so that its graphs serve the next."""

    name: str
    unit: str  # "ms" for each of them alone, or so many a second in batches
    count: int
    target: float | None = None
    ratio: float | None = None  # a target that is set by the peer
    sizes: tuple = SIZES
    on_device: bool = False
    each: int = 1  # of the unit's things that come of a photo

    def photos(self, device):
        return checkpoints.photos(self.count * (warm_up_calls(device) + ROUNDS), self.sizes)

    def measured(self, predict, device, warm_up):
        """Its figure, for a function of some photos, which gives a count for each; and their median."""
        photos = self.photos(device)[-self.count * (warm_up + ROUNDS) :]
        if self.on_device:
            photos = [torch.from_numpy(np.array(Image.open(x))).movedim(2, 0).contiguous() for x in photos]
            photos = [each.to(device) for each in photos]
        rounds = iter(batched(photos, self.count))
        if self.unit == "ms":
            predict = partial(in_batches, predict, 1)
        counts = []
        turns = Turns({"work": lambda: counts.append(predict(next(rounds)))}, ROUNDS, 1, warm_up)
        ms = turns.ms("work") / self.count
        return ms if self.unit == "ms" else 1e3 * self.each / ms, statistics.median(counts[-1])

    def speedup(self, figure, other):
        return other / figure if self.unit == "ms" else figure / other


def batched(photos, size):
    return [photos[first : first + size] for first in range(0, len(photos), size)]


def in_batches(predict, size, photos):
    return [found for batch in batched(photos, size) for found in predict(batch)]


def verdict(target, met):
    return {"target": f"target {target}:", "verdict": "met" if met else "missed"}


def skipped(work, peer, error):
    traceback.print_exception(error)
    why = f"needs {error.name}" if isinstance(error, ModuleNotFoundError) else first_line(error)
    return {"outcome": "skipped", "work": work, "peer": f"by {peer}:", "why": why}


@dataclass(frozen=True)
class Targets:
    """Of one family. A side's function gives the count of `found` for each photo, to show equal work."""

    family: str
    found: str
    works: list[Work]
    ours: Callable  # (model) -> the options of predict
    peer: str | None = None
    compiled_peer: str | None = None
    theirs: Callable | None = None  # (device, dtype, batch size, compiled) -> its function

    def rows(self, device, compiled):
        figures = {}
        batch_size = yield from self._our_rows(device, figures)
        gc.collect()
        torch.cuda.empty_cache()
        if peer := self.compiled_peer if compiled else self.peer:
            make = partial(self.theirs, device, FAMILIES[self.family].dtype, batch_size, compiled)
            yield from self._their_rows(peer, make, device, figures)

    def _our_rows(self, device, figures):
        family = FAMILIES[self.family]
        model = family.load(device=device, dtype=family.dtype)
        options = family.options | self.ours(model)
        task = options.pop("task", None)
        batch_size = Call(model, task, options).batch_size

        def predict(photos):
            if len(photos) == 1:
                return [self._count(model.predict(photos[0], family.prompt, task=task, **options))]
            return [*map(self._count, model.predict_many(photos, family.prompt, task=task, **options))]

        for work in self.works:
            figures[work], count = work.measured(predict, device, warm_up_calls(device))
            row = {"work": work.name, work.unit: figures[work]}
            if work.target:
                row |= verdict(f"{work.target:,}", work.speedup(figures[work], work.target) >= 1)
            row |= {self.found: count, "dtype": family.dtype}
            yield row | ({} if work.unit == "ms" else {"batch": batch_size})
        return batch_size

    def _count(self, result):
        return len(result.generations[0].token_ids if self.found == "tokens" else getattr(result, self.found))

    def _their_rows(self, peer, make, device, figures):
        predict = None
        for work in self.works:
            try:
                predict = predict or make()
                figure, count = work.measured(predict, device, 1)
            except Exception as error:
                yield skipped(work.name, peer, error)
                continue
            ratio = work.speedup(figures[work], figure)
            row = {"work": work.name, "peer": f"by {peer}", work.unit: figure, "ours ×": ratio}
            row |= verdict(f"{work.ratio}×", ratio >= work.ratio) if work.ratio else {}
            yield row | {self.found: count}


def stack(key, device, dtype, batch_size, compiled):
    predict = MODELS[key].peer(device, dtype, **{"compiled": True} if compiled else {})
    return partial(in_batches, lambda photos: [*map(len, predict(photos))], batch_size)


def falcon_engine(variant, device, dtype, batch_size, _):
    """It batches continuously, so it is given a whole round."""
    bench = Bench(SIDE, device=device, dtype=dtype)
    if variant == "ocr":
        engine, prompt = bench.load_peer("ocr", batch_size, PAGE_TOKENS), bench.ocr_prompt
        options = {"task": "ocr", "max_new_tokens": PAGE_TOKENS, "stop_token_ids": []}
    else:
        engine, prompt = bench.load_peer(variant, 1), bench.peer.query(FAMILIES["falcon-perception"].prompt)
        options = {"task": "segmentation"} | answer_of(sized(3, 1))

    def predict(photos):
        done = bench.generate([(str(photo), prompt) for photo in photos], engine=engine, **options)
        return [x.output_length if variant == "ocr" else len(x.output_aux.masks_rle) for x in done]

    return predict


def usual_threshold(scores_of):
    """Random weights find nothing or everything, and NMS should have a real scene's work on both sides."""
    photos = checkpoints.photos(len(SIZES), [(YOLO_SIDE + 8, YOLO_SIDE)])
    return statistics.median(float(scores_of(photo)[:BOXES].min()) for photo in photos)


def yolo_options(model):
    found = partial(model.predict, **FAMILIES["yolo-world"].options)
    return {"threshold": usual_threshold(lambda photo: found(photo).scores), "max_detections": 300}


def ultralytics(device, dtype, batch_size, _):
    scores = MODELS["yolo-80"].peer(device, dtype, lambda boxes: boxes.conf.tolist())
    threshold = usual_threshold(lambda photo: torch.tensor(scores([photo], conf=1e-9)[0]))

    def predict(photos):
        source = torch.stack([*map(letterboxed, photos)]) if torch.is_tensor(photos[0]) else photos
        return [*map(len, scores(source, conf=threshold))]

    return partial(in_batches, predict, batch_size)


def letterboxed(image):
    """ultralytics takes tensors only at the network's size, in 0..1."""
    size = [round(side * YOLO_SIDE / max(image.shape)) for side in image.shape[1:]]
    scaled = F.interpolate(image[None] / 255, size, mode="bilinear")[0].clamp(max=1)
    return F.pad(scaled, (0, YOLO_SIDE - size[1], 0, YOLO_SIDE - size[0]), value=114 / 255)


_ALONE, _SOME, _MANY = sized((len(SIZES), 128, 512), (1, 2, 2))
_SQUARE = ((SIDE, SIDE),)
MODEL_TARGETS = [
    Targets(
        "yolo-world",
        "boxes",
        [
            Work("YOLO-World-s from tensors", "images/s", _MANY, 2500, on_device=True),
            Work("YOLO-World-s from JPEG files", "images/s", _MANY, 1000),
        ],
        yolo_options,
        "ultralytics",
        theirs=ultralytics,
    ),
    Targets(
        "florence-2",
        "tokens",
        [
            Work("Florence-2-base", "ms", _ALONE, 60),
            Work("Florence-2-base in batches", "images/s", _SOME, 100),
        ],
        lambda model: {},
        "transformers",
        "transformers, compiled",
        partial(stack, "florence2-base"),
    ),
    Targets(
        "falcon-perception",
        "masks",
        [Work("Falcon Perception", "ms", _ALONE, 60, sizes=_SQUARE)],
        lambda model: {"image_size": SIDE},
        compiled_peer="its own engine",
        theirs=partial(falcon_engine, "perception"),
    ),
    Targets(
        "falcon-ocr",
        "tokens",
        [Work("Falcon OCR", "tokens/s", sized(64, 2), 8000, sizes=(PAGE,), each=PAGE_TOKENS)],
        lambda model: {"image_size": SIDE, "min_new_tokens": PAGE_TOKENS, "max_new_tokens": PAGE_TOKENS},
        compiled_peer="its own engine",
        theirs=partial(falcon_engine, "ocr"),
    ),
    Targets(
        "detr",
        "boxes",
        [Work("DETR-R50", "ms", _ALONE, ratio=3), Work("DETR-R50 in batches", "images/s", _SOME, ratio=3)],
        lambda model: {"threshold": 0.5},
        "transformers",
        theirs=partial(stack, "detr-random"),
    ),
]


def attention(device, _):
    """The cases of `visionkern bench` that fill a GPU."""
    machine = measure_machine(torch.device(device), ["bfloat16"])
    cases = {
        (each.op, each.must_compile): each for each in timed_cases(torch.device("cuda")) if each.gpu_only
    }
    for work, case, peer, tiny in (
        ("paged decode", cases["paged_attention", False], "SDPA, unpaged", "1x64x1x64"),
        ("hybrid prefill", cases["hybrid_attention", True], "FlexAttention", "40x1x64,text=8"),
    ):
        case = sized(case, replace(case, shape=tiny, must_compile=False))
        with torch.device(device):
            case.make(torch.bfloat16).ours()  # a failure of ours is no skipped row
        try:
            timing = time_case(case, "bfloat16", machine, seconds=sized(0.1, 0.001))
        except Exception as error:
            yield skipped(work, peer, error)
            continue
        row = {"work": work, "ms": timing.ours_ms, "of peak": timing.ceiling_share}
        if work == "paged decode":
            row |= verdict("80% of bandwidth", timing.ceiling_share >= 0.8)
        else:
            row |= verdict("ahead of its peer", timing.ratio > 1)
        yield row | {"peer": f"by {timing.peer}", "its ms": timing.peer_ms, "ours ×": timing.ratio}


def photos(device, _):
    """Writes them all, so that no timed job's time goes on that."""
    yield {"photos": sum(len(work.photos(device)) for each in MODEL_TARGETS for work in each.works)}


PARTS = {each.family: each.rows for each in MODEL_TARGETS} | {"attention": attention, "photos": photos}


def main():
    parser = parser_for(__doc__)
    parser.add_argument("part", choices=PARTS)
    parser.add_argument("--compiled", action="store_true", help="beside the peers that must be compiled")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    args = parser.parse_args()
    for row in PARTS[args.part](args.device, args.compiled):
        emit(row)


if __name__ == "__main__":
    main()
