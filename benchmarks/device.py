"""A family on one device: its answer against the CPU's, its speed, and where its time goes.

    python -m benchmarks.device florence-2 agreement latency --device cuda

The parts run in the order given. Put `profile` last, since its tracer slows every later launch.
"""

import statistics
import tempfile
import time
from contextlib import suppress
from functools import cached_property, partial
from itertools import pairwise
from pathlib import Path

import torch
from PIL import Image
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

from benchmarks import checkpoints
from benchmarks.checkpoints import sized
from benchmarks.families import FAMILIES
from benchmarks.timing import Turns, emit, parser_for, warm_up_calls
from visionkern import _C
from visionkern.ops import backend

PARTS = "checkpoint", "agreement", "latency", "throughput", "training", "profile"
TOLERANCE = 1e-3  # of a score, of the image's side, and of a mask's pixels
ROUNDS, BATCH, TRAINING_BATCH, STEPS = sized((5, 32, 4, 8), (1, 2, 2, 3))


def difference(got, wanted):
    """The most by which two results differ, on the scale of `TOLERANCE`. Near-ties may come in any order."""
    tokens = [[each.token_ids for each in result.generations or ()] for result in (got, wanted)]
    if tokens[0] != tokens[1]:
        raise ValueError(f"the tokens are {tokens[0]}, and the CPU's {tokens[1]}")
    ours, theirs = instances(got), instances(wanted)
    if ours.shape != theirs.shape:
        raise ValueError(f"there are {len(ours)} instances, and {len(theirs)} on the CPU")
    if not len(ours):
        if not any(tokens[0]):
            raise ValueError("both answers are empty, which shows nothing")
        return 0.0
    apart = (ours[:, None] - theirs).abs().amax(2)
    if wanted.masks is not None:
        apart = apart.maximum((got.masks.dense()[:, None] != wanted.masks.dense()).float().mean((2, 3)))
    return float(torch.cat([apart.amin(0), apart.amin(1)]).max())


def instances(result):
    """A row for each: its box, and its score and class if it has them."""
    if result.boxes is None:
        return torch.empty(0, 4)
    others = (x[:, None].float() for x in (result.scores, result.class_ids) if x is not None)
    return torch.cat([result.boxes / max(result.size), *others], 1)


class Enough(Exception):
    """Ends a training run before it saves."""


class Trial:
    """Each part gives a row."""

    def __init__(self, family, device):
        self.family, self.device = family, device
        self.photo, self.warm_up = Image.open(checkpoints.photo()).convert("RGB"), warm_up_calls(device)

    @cached_property
    def model(self):
        return self.family.load(device=self.device, dtype=self.family.dtype)

    def predict(self, model, photo, **changes):
        return model.predict(photo, self.family.prompt, **self.family.options | changes)

    @cached_property
    def photos(self):
        return iter(checkpoints.photos(sized(256, 16), [self.photo.size]))

    def unseen(self, number):
        """Decoded photos that are in no model's cache."""
        return [Image.open(next(self.photos)).convert("RGB") for _ in range(number)]

    def checkpoint(self):
        return {"MB": sum(file.stat().st_size for file in self.family.checkpoint().iterdir()) / 1e6}

    def agreement(self):
        """In float32. The second prediction replays what the first recorded."""
        # A long answer would meet a near-tie, which rounding may decide either way.
        short = {name: min(x, 12) for name, x in self.family.options.items() if name.endswith("new_tokens")}
        with backend.use(_C.instruction_set()):
            wanted = self.predict(self.family.load(device="cpu"), self.photo, **short)
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            model = self.family.load(device=self.device, dtype="float32")
            found = [difference(self.predict(model, self.photo, **short), wanted) for _ in range(2)]
        worst = float(torch.tensor(found).max())  # Python's own would lose a NaN
        if not worst <= TOLERANCE:
            raise ValueError(f"the answer differs from the CPU's by {worst:.3g}, and may by {TOLERANCE}")
        tokens = sum(len(each.token_ids) for each in wanted.generations or ())
        return {"instances": len(instances(wanted)), "tokens": tokens, "difference": worst}

    def latency(self):
        photos = self.unseen(ROUNDS + self.warm_up)
        turns = Turns({"ours": lambda: self.predict(self.model, photos.pop())}, ROUNDS, 1, self.warm_up)
        return {"dtype": self.family.dtype, "ms": turns.ms("ours")}

    def throughput(self):
        rounds, options = min(ROUNDS, 3), self.family.options | {"batch_size": BATCH}
        batches = [self.unseen(BATCH) for _ in range(rounds + self.warm_up)]
        predict = partial(self.model.predict_many, prompt=self.family.prompt, **options)
        turns = Turns({"ours": lambda: list(predict(batches.pop()))}, rounds, 1, self.warm_up)
        return {"dtype": self.family.dtype, "batch": BATCH, "images/s": 1e3 * BATCH / turns.ms("ours")}

    def training(self):
        """A step of the real loop, with its reading and its optimiser. The first is not timed."""
        from visionkern.data.annotations import read_dataset
        from visionkern.train.families import recipe_for
        from visionkern.train.run import Routine, Trainer, accelerator_for

        model, labels, ends, losses = self.family.load(device="cpu"), checkpoints.labels(), [], []
        kind, accelerator = recipe_for(model, model.family), accelerator_for("bfloat16", self.device == "cpu")
        settings = kind.settings_type(
            1000, TRAINING_BATCH, precision="bfloat16", **kind.defaults | self.family.settings
        )
        recipe = kind(model, read_dataset(labels, labels.parent), settings)

        def note(record):
            if self.device == "cuda":
                torch.cuda.synchronize()
            ends.append(time.perf_counter())
            losses.append(record["loss"])
            if len(ends) == STEPS:
                raise Enough

        with tempfile.TemporaryDirectory() as out, suppress(Enough):
            Trainer(recipe, accelerator, Path(out), Routine(log_every=1), "random").run(None, note)
        ms = 1e3 * statistics.median(later - earlier for earlier, later in pairwise(ends))
        return {"dtype": "bfloat16", "batch": TRAINING_BATCH, "ms a step": ms, "losses": losses}

    def profile(self):
        """One prediction, by kernel, and the host's calls of CUDA. On a CPU the kernels are torch's ops."""
        on_gpu, (last, *first) = self.device == "cuda", self.unseen(max(self.warm_up, sized(2, 1)) + 1)
        for photo in first:
            self.predict(self.model, photo)
        with profile(activities=[ProfilerActivity.CPU, *[ProfilerActivity.CUDA] * on_gpu]) as traced:
            self.predict(self.model, last)
        return summary(traced.key_averages(), on_gpu)


def summary(events, on_gpu):
    place, microseconds = (
        (DeviceType.CUDA, "self_device_time_total") if on_gpu else (DeviceType.CPU, "self_cpu_time_total")
    )
    kernels = [
        {"name": each.key[:200], "calls": each.count, "ms": getattr(each, microseconds) / 1e3}
        for each in events
        if each.device_type == place
    ]
    if not kernels:
        raise ValueError("the profiler saw no kernel")
    kernels.sort(key=lambda each: -each["ms"])
    calls = {each.key: each.count for each in events if each.key.startswith(("cuda", "cuLaunch"))}
    row = {"kernels": sum(each["calls"] for each in kernels), "busy ms": sum(each["ms"] for each in kernels)}
    row["waits"] = sum(number for name, number in calls.items() if "Synchronize" in name)
    return row | {"longest": kernels[0]["name"], "calls of CUDA": calls, "by kernel": kernels}


def main():
    parser = parser_for(__doc__)
    parser.add_argument("family", choices=FAMILIES)
    parser.add_argument("parts", nargs="+", choices=PARTS)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    args = parser.parse_args()
    trial = Trial(FAMILIES[args.family], args.device)
    for part in args.parts:
        emit({"part": part} | getattr(trial, part)())


if __name__ == "__main__":
    main()
