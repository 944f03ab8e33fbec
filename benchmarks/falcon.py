"""Falcon at its released sizes with random weights, beside falcon-perception and the machine's peak rates.

    python -m benchmarks.falcon prefill --dtype bfloat16
    python -m benchmarks.falcon queries --device cuda --image-size 1024

The peer runs on a CPU alone, with plain PyTorch in place of its compiled parts.
"""

import functools
import statistics

import torch
from PIL import Image

from benchmarks import checkpoints
from benchmarks.models import load
from benchmarks.timing import Turns, added_mebibytes, emit, parser_for, seconds

NAMES = ["cat", "dog", "cup", "spoon", "person", "table", "flag", "saucer"]


def answer_of(instances):
    """These weights never stop finding things, so the limit sets how many there are."""
    return {"max_new_tokens": 1 + 3 * instances}


class Bench:
    """Each part yields its rows."""

    def __init__(self, side=512, rounds=3, alone=False, device="cpu", dtype="float32", quantize=None):
        self.side, self.rounds, self.with_peer = side, rounds, device == "cpu" and not alone
        self.loading = {"device": device, "dtype": dtype, "quantize": quantize}
        self.dtype = getattr(torch, dtype)
        self.photo = Image.open(checkpoints.photo(side, side))

    @functools.cached_property
    def peer(self):
        from python_tests.peers import falcon

        return falcon

    def load_peer(self, variant):
        """Its engine prefills one query at a time, as the stand-in for its attention skips no blocks."""
        module, tokenizer = self.peer.read(checkpoints.falcon(variant), variant)
        pages = (self.side // 16) ** 2 // 128 + 3
        sizes = {"n_pages": 1 + len(NAMES) * pages, "max_seq_length": 128 * pages, "prefill_length_limit": 1}
        return self.peer.engine(module.to(self.dtype), tokenizer, **sizes)

    model = functools.cached_property(lambda self: load(checkpoints.falcon(), **self.loading))
    theirs = functools.cached_property(lambda self: self.load_peer("perception"))

    def predict(self, names, model=None, **options):
        model = model or self.model
        model.clear_cache()
        return model.predict(self.photo, names, image_size=self.side, **options)

    def generate(self, prompts, task, theirs=None, **params):
        return self.peer.generate(theirs or self.theirs, self.photo, prompts, (64, self.side), task, **params)

    def first_answer(self, theirs=False, names=NAMES[:1]):
        """Three instances of each name, with their masks."""
        if theirs:
            return self.generate([self.peer.query(name) for name in names], "segmentation", **answer_of(3))
        return self.predict(names, task="segment", **answer_of(3))

    def compare(self, work, ours, theirs, same=None, rounds=None):
        calls = {"ours": ours} | ({"peer": theirs} if self.with_peer else {})
        with torch.no_grad():
            turns = Turns(calls, self.rounds if rounds is None else rounds)
        row = {"work": work, "dtype": self.loading["dtype"], "ours, ms": turns.ms("ours")}
        if self.with_peer:
            row |= {"peer, ms": turns.ms("peer"), "ratio ×": turns.ratio("peer")}
            row |= {"same answer": same(*turns.answers.values())} if same else {}
        return row

    def prefill(self):
        """From the photo to its KV cache, with the peak rate measured between the rounds."""
        from visionkern.bench.measure import measure_machine

        encode = functools.partial(self.model.encode, self.photo, image_size=self.side)
        config, tokens = self.model.module.config, encode().features.tokens
        weights = sum(x.numel() for x in self.model.module.layers.parameters())
        flops = 2 * tokens * (weights + 2 * tokens * config.n_heads * config.head_dim * config.n_layers)
        name, times, shares = self.loading["dtype"], [], []
        for _ in range(2 * self.rounds + 1):
            times.append(seconds(encode))
            shares.append(flops / times[-1] / measure_machine(self.model.device, [name]).gflops[name] / 1e9)
        row = {
            "work": f"prefill of {tokens} tokens",
            "dtype": name,
            "ours, ms": 1e3 * statistics.median(times),
        }
        yield row | {"of peak %": statistics.median(shares)}

    def queries(self):
        for work, names in ("one query", NAMES[:1]), ("eight queries", NAMES):
            ours, theirs = (functools.partial(self.first_answer, side, names) for side in (False, True))
            yield self.compare(f"segment {work}", ours, theirs, self.agree, None if len(names) == 1 else 0)

    def agree(self, ours, theirs):
        """In the boxes, and in all but one pixel of each mask. The peer leaves out empty masks."""
        boxes = torch.cat([self.peer.boxes(each, ours.size) for each in theirs])
        counts = tuple(rle["counts"] for each in theirs for rle in each.output_aux.masks_rle)
        drawn, masks = [mask for mask in ours.masks if mask.any()], type(ours.masks)(ours.size, counts)
        return (
            ours.boxes.allclose(boxes, 0, 1e-3)
            and len(drawn) == len(masks)
            and all((a != b).sum() <= 1 for a, b in zip(drawn, masks, strict=True))
        )

    def upsampler(self):
        """All 256 channels at half the image's resolution, as the peer makes them."""
        from python_tests.peers import anyup

        module, side, cells = self.model.module.itok_upsampler, self.side // 2, self.side // 16
        image = torch.rand(self.side, self.side, 3, device=self.model.device) * 2 - 1
        features = torch.randn(cells, cells, 256, device=self.model.device).to(self.dtype)
        yield self.compare(
            f"upsample to {side}×{side}",
            lambda: module(module.guide(image, features, side, (side, side)), features, side),
            lambda: anyup.upsample(self.theirs.model.itok_upsampler, image, features, side),
        )

    def ocr(self):
        model = load(checkpoints.falcon("ocr"), **self.loading)
        theirs = self.with_peer and self.load_peer("ocr")
        prompt = self.peer.upstream.build_prompt_for_task("", "ocr_plain")
        yield self.compare(
            "Falcon OCR, 128 tokens",
            lambda: self.predict(None, model=model, max_new_tokens=128).generations[0].token_ids,
            lambda: self.generate([prompt], "ocr", theirs, max_new_tokens=128)[0].output_ids.tolist(),
            list.__eq__,
        )

    def crowd(self):
        """Memory is what it adds to the loaded model (Linux)."""
        photo, options, times = self.photo.resize((4000, 3000)), answer_of(600), []

        def predict(model=self.model):
            found = model.predict(photo, "cat", task="segment", image_size=self.side, **options)
            assert len(found.masks) == 600

        added = added_mebibytes(lambda: times.append(seconds(predict)))
        work = "segment 600 instances, 4000×3000"
        yield {"work": work, "dtype": self.loading["dtype"], "ours, ms": 1e3 * times[0], "MiB": added}


def main():
    parser = parser_for(__doc__)
    parser.add_argument("parts", nargs="+", choices=["prefill", "queries", "upsampler", "ocr", "crowd"])
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--image-size", dest="side", type=int, default=512)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--alone", action="store_true", help="leave out the peer")
    settings = vars(parser.parse_args())
    parts, bench = settings.pop("parts"), Bench(**settings)
    for part in parts:
        for row in getattr(bench, part)():
            emit(row)


if __name__ == "__main__":
    main()
