"""Falcon at its released sizes with random weights, beside falcon-perception and the machine's ceilings.

    python -m benchmarks.falcon
    python -m benchmarks.falcon prefill decode --dtype bfloat16
    python -m benchmarks.falcon queries --device cuda --image-size 1024

The sides of each comparison take turns, and the ceilings are measured between the rounds. The peer runs on
a CPU alone, with plain PyTorch in place of its compiled parts.
"""

import argparse
import functools
import json
import multiprocessing
import re
import statistics
import tempfile
import time
from pathlib import Path

import skimage.data
import torch
from PIL import Image

import visionkern as vk
from python_tests.peers import anyup
from python_tests.peers import falcon as peer
from visionkern.bench.measure import measure_machine

NAMES = ["cat", "dog", "cup", "spoon", "person", "table", "flag", "saucer"]
STEPS = 32


def answer_of(instances):
    """These weights never stop finding things, so the limit sets how many there are."""
    return {"max_new_tokens": 1 + 3 * instances}


class Bench:
    def __init__(self, args):
        self.args, self.side, self.dtype = args, args.image_size, getattr(torch, args.dtype)
        self.photo = Image.fromarray(skimage.data.astronaut()).resize((self.side, self.side))
        self.with_peer = args.device == "cpu" and not args.alone

    def folder(self, variant):
        folder = Path(self.args.folder, variant)
        if not (folder / "config.json").exists():
            folder.mkdir(parents=True, exist_ok=True)
            peer.make(folder, variant, eagerness=1)
        return folder

    def load(self, variant):
        vk.ops.backend.strict = True  # a fallback would be timed as ours
        return vk.load(self.folder(variant), device=self.args.device, dtype=self.dtype)

    def load_peer(self, variant):
        """Its engine prefills one query at a time, as the stand-in for its attention skips no blocks."""
        (module, tokenizer), pages = (
            peer.read(self.folder(variant), variant),
            (self.side // 16) ** 2 // 128 + 3,
        )
        sizes = {"n_pages": 1 + len(NAMES) * pages, "max_seq_length": 128 * pages, "prefill_length_limit": 1}
        return peer.engine(module.to(self.dtype), tokenizer, **sizes)

    model = functools.cached_property(lambda self: self.load("perception"))
    theirs = functools.cached_property(lambda self: self.load_peer("perception"))

    def predict(self, names, cached=False, model=None, **options):
        model = model or self.model
        if not cached:
            model.clear_cache()
        return model.predict(self.photo, names, image_size=self.side, **options)

    def generate(self, prompts, task, theirs=None, **params):
        return peer.generate(theirs or self.theirs, self.photo, prompts, (64, self.side), task, **params)

    def rounds(self, ceilings=False, **calls):
        """Each round's seconds by name. Those whose names start with "peer" may be left out."""
        calls = {name: call for name, call in calls.items() if self.with_peer or not name.startswith("peer")}
        found = []
        for _ in range(1 + self.args.rounds):
            found.append({name: self.seconds(call) for name, call in calls.items()})
            if ceilings:
                machine = measure_machine(torch.device(self.args.device), [self.args.dtype])
                found[-1] |= {
                    "ceiling_gflops": machine.gflops[self.args.dtype],
                    "ceiling_gb_per_s": machine.gb_per_s,
                }
        return found[1:]

    def seconds(self, call):
        start = time.perf_counter()
        with torch.no_grad():
            call()
        if self.args.device == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter() - start

    def sizes(self):
        """The image's tokens, and the values of the layers' weights."""
        tokens = self.model.encode(self.photo, image_size=self.side).features.tokens
        return tokens, sum(x.numel() for x in self.model.module.layers.parameters())

    def prefill(self):
        """From the photo to its keys and values. The peer also gives its first token."""
        config, (tokens, weights) = self.model.module.config, self.sizes()
        flops = 2 * tokens * (weights + 2 * tokens * config.n_heads * config.head_dim * config.n_layers)
        found = self.rounds(
            True,
            ours=lambda: self.model.encode(self.photo, image_size=self.side),
            peer=lambda: self.generate([peer.query("cat")], "detection", max_new_tokens=1),
        )
        return [each | {"share": flops / each["ours"] / each["ceiling_gflops"] / 1e9} for each in found]

    def decode(self):
        """A step of one query, from the difference between a long answer and a short one."""
        module, (tokens, weights) = self.model.module, self.sizes()
        heads = module.output, module.coord_decoder, module.size_decoder, module.proj_segm
        values = weights + sum(x.numel() for head in heads for x in head.parameters())
        config = module.config
        values += tokens * config.n_layers * (config.n_heads + config.n_kv_heads) * config.head_dim
        calls = {n: functools.partial(self.predict, "cat", True, max_new_tokens=n) for n in (1, 1 + STEPS)}
        found = self.rounds(True, short=calls[1], long=calls[1 + STEPS])
        for each in found:
            each["ours"] = (each.pop("long") - each.pop("short")) / STEPS
            each["share"] = values * self.dtype.itemsize / each["ours"] / each["ceiling_gb_per_s"] / 1e9
        return found

    def queries(self):
        """Whole predictions with masks, of one name and of eight, with three instances each."""
        options, prompts = answer_of(3), [peer.query(name) for name in NAMES]
        ours, theirs, once = self.predict(NAMES, task="segment", **options), [], {}
        assert len(ours.masks) == 24
        found = self.rounds(
            ours=lambda: self.predict(NAMES[0], task="segment", **options),
            ours_eight=lambda: self.predict(NAMES, task="segment", **options),
            peer=lambda: self.generate(prompts[:1], "segmentation", **options),
        )
        if self.with_peer:
            eight = self.seconds(lambda: theirs.extend(self.generate(prompts, "segmentation", **options)))
            once = {"peer_eight": eight} | _agreement(ours, theirs)
        return [each | once | {"eight_over_one": each["ours_eight"] / each["ours"]} for each in found]

    def upsampler(self):
        """All 256 channels at half the image's resolution, as the peer makes them."""
        module, side, cells = self.model.module.itok_upsampler, self.side // 2, self.side // 16
        image = torch.rand(self.side, self.side, 3, device=self.args.device) * 2 - 1
        features = torch.randn(cells, cells, 256, device=self.args.device).to(self.dtype)
        return self.rounds(
            ours=lambda: module(module.guide(image, features, side, (side, side)), features, side),
            peer=lambda: anyup.upsample(self.theirs.model.itok_upsampler, image, features, side),
        )

    def ocr(self):
        """A whole prediction of 128 tokens by Falcon OCR."""
        model, theirs = self.load("ocr"), self.with_peer and self.load_peer("ocr")
        prompt = peer.upstream.build_prompt_for_task("", "ocr_plain")
        ours = functools.partial(self.predict, None, model=model, max_new_tokens=128)
        other = functools.partial(self.generate, [prompt], "ocr", theirs, max_new_tokens=128)
        (answer,) = ours().generations
        assert answer.truncated
        same = {"same_tokens": other()[0].output_ids.tolist() == answer.token_ids} if theirs else {}
        return [each | same for each in self.rounds(ours=ours, peer=other)]

    def crowd(self):
        """600 instances on a photo of 4000 x 3000, in a process of its own (Linux)."""
        self.folder("perception")
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            return [pool.apply(_crowd, [self.args])]


def _agreement(ours, theirs):
    """The shares of the boxes and of the masks' pixels that differ. The peer leaves out empty masks."""
    boxes = torch.cat([peer.boxes(each, ours.size) for each in theirs])
    masks = vk.Masks(ours.size, tuple(rle["counts"] for each in theirs for rle in each.output_aux.masks_rle))
    drawn = torch.stack([mask for mask in ours.masks if mask.any()])
    return {
        "other_boxes": float(((ours.boxes - boxes).abs().amax(1) > 1e-3).float().mean()),
        "other_pixels": float((drawn != masks.dense()).float().mean()) if len(drawn) == len(masks) else 1,
    }


def _crowd(args):
    def megabytes(field):
        return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024 / 1e6

    bench = Bench(args)
    bench.photo, _ = bench.photo.resize((4000, 3000)), bench.model
    Path("/proc/self/clear_refs").write_text("5")  # the peak so far was the loader's
    loaded, start = megabytes("VmRSS"), time.perf_counter()
    masks = bench.predict("cat", task="segment", **answer_of(600)).masks
    assert len(masks) == 600
    found = {
        "ours": time.perf_counter() - start,
        "loaded_mb": loaded,
        "added_mb": megabytes("VmHWM") - loaded,
    }
    return found | {"rle_mb": sum(map(len, masks.counts)) / 1e6}


def summary(rounds):
    rounds = [each | ({"ratio": each["peer"] / each["ours"]} if "peer" in each else {}) for each in rounds]
    return {name: statistics.median(each[name] for each in rounds) for name in rounds[0]}


def main():
    parts = ["prefill", "decode", "queries", "upsampler", "ocr", "crowd"]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(parts)}; default: all")
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--image-size", type=int, default=512)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--alone", action="store_true", help="leave out the peer")
    parser.add_argument("--folder", help="keep the checkpoints (3.6 GB) here")
    args = parser.parse_args()
    if unknown := set(args.parts) - set(parts):
        parser.error(f"there is no part {min(unknown)!r}")
    with tempfile.TemporaryDirectory() as scratch:
        args.folder = args.folder or scratch
        bench = Bench(args)
        for part in args.parts or parts:
            medians = summary(getattr(bench, part)())
            print(
                json.dumps({"part": part} | {name: float(f"{x:.4g}") for name, x in medians.items()}),
                flush=True,
            )


if __name__ == "__main__":
    main()
