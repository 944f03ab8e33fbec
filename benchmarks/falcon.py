"""Falcon at its released sizes with random weights, beside falcon-perception and the machine's peak rates.

    python -m benchmarks.falcon prefill --dtype bfloat16
    python -m benchmarks.falcon queries --device cuda --image-size 1024

On a CPU the peer has plain PyTorch in place of its compiled parts. On a GPU it runs as released.
"""

import functools
import statistics
import time
from contextlib import nullcontext

import torch
from PIL import Image

from benchmarks import checkpoints
from benchmarks.checkpoints import sized
from benchmarks.models import load
from benchmarks.timing import Turns, added_mebibytes, emit, parser_for, warm_up_calls

NAMES = ["cat", "dog", "cup", "spoon", "person", "table", "flag", "saucer"]


def answer_of(instances):
    """These weights never stop finding things, so the limit sets how many there are."""
    return {"max_new_tokens": 1 + 3 * instances}


class Bench:
    """Each part yields its rows."""

    def __init__(self, side=512, rounds=3, alone=False, device="cpu", dtype="float32", quantize=None):
        self.side, self.rounds, self.with_peer = side, rounds, not alone
        self.loading = {"device": device, "dtype": dtype, "quantize": quantize}
        self.device, self.dtype = device, getattr(torch, dtype)
        self.photo = Image.open(checkpoints.photo(side, side))
        # A new photo for each call, the same on both sides.
        self.unseen = {who: self._photos() for who in ("ours", "peer")}

    def _photos(self):
        yield from map(Image.open, checkpoints.photos(32 * (self.rounds + 1), [(self.side, self.side)]))

    @functools.cached_property
    def peer(self):
        from python_tests.peers import falcon

        return falcon

    @property
    def ocr_prompt(self):
        return self.peer.upstream.build_prompt_for_task("", "ocr_plain")

    def load_peer(self, variant, batch_size=8, tokens=128):
        """Its engine, with room for so many queries and answers so long. It keeps one row to itself."""
        peer, pages = self.peer, ((self.side // 16) ** 2 + tokens) // 128 + 2
        module, tokenizer = peer.read(checkpoints.falcon(variant), variant, sized((), peer.TINY))
        module = module.to(device=self.device, dtype=self.dtype)
        sizes = {"max_batch_size": 1 + batch_size, "max_seq_length": 128 * pages}
        sizes["n_pages"] = 1 + batch_size * pages
        if self.device == "cpu":  # one query a prefill, as the stand-in for its attention skips no blocks
            return peer.engine(module, tokenizer, prefill_length_limit=1, **sizes)
        # As its server starts it, but without the cache of upsampled images, as none comes twice.
        peer.upstream.setup_torch_config()
        module.compile(mode="default")
        with torch.inference_mode():  # it captures its graphs here
            return peer.paged_inference.PagedInferenceEngine(
                module,
                tokenizer,
                peer.ImageProcessor(16, 1),
                prefill_length_limit=16384,
                enable_hr_cache=False,
                **sizes,
            )

    model = functools.cached_property(lambda self: load(checkpoints.falcon(), **self.loading))
    theirs = functools.cached_property(lambda self: self.load_peer("perception"))

    def predict(self, names, model=None, **options):
        return (model or self.model).predict(
            next(self.unseen["ours"]), names, image_size=self.side, **options
        )

    def generate(self, asked, task, engine=None, **params):
        """The peer's finished sequences, for pairs of a photo and a prompt."""
        engine, paged = engine or self.theirs, self.peer.paged_inference
        sides = min(64, self.side), self.side
        sequences = [paged.Sequence(text, photo, *sides, i, task) for i, (photo, text) in enumerate(asked)]
        stops = [engine.tokenizer.eos_token_id, engine.tokenizer.end_of_query_token_id]
        sampling = paged.SamplingParams(**{"stop_token_ids": stops} | params)
        with self.peer.on_a_cpu() if self.device == "cpu" else nullcontext():
            return engine.generate(sequences, sampling_params=sampling)

    def first_answer(self, theirs=False, names=NAMES[:1]):
        """Three instances of each name, with their masks."""
        if theirs:
            photo = next(self.unseen["peer"])
            return self.generate([(photo, self.peer.query(x)) for x in names], "segmentation", **answer_of(3))
        return self.predict(names, task="segment", **answer_of(3))

    def compare(self, work, ours, theirs, same=None, rounds=None):
        calls = {"ours": ours} | ({"peer": theirs} if self.with_peer and theirs else {})
        if rounds is None or self.device == "cuda":  # only a CPU is too slow for more than a first call
            rounds = self.rounds
        with torch.no_grad():
            turns = Turns(calls, rounds, 1, warm_up_calls(self.device))
        row = {"work": work, "dtype": self.loading["dtype"], "ours, ms": turns.ms("ours")}
        if "peer" in calls:
            row |= {"peer, ms": turns.ms("peer"), "ratio ×": turns.ratio("peer")}
            row |= {"same answer": same(*turns.answers.values())} if same else {}
        return row

    def prefill(self):
        """From the photo to its KV cache, with the peak rate measured between the rounds."""
        from visionkern.bench.machine import measure_machine
        from visionkern.bench.timer import elapsed

        encode = functools.partial(self.model.encode, self.photo, image_size=self.side)
        config, tokens = self.model.module.config, encode().features.tokens
        weights = sum(x.numel() for x in self.model.module.layers.parameters())
        flops = 2 * tokens * (weights + 2 * tokens * config.n_heads * config.head_dim * config.n_layers)
        name, times, shares = self.loading["dtype"], [], []
        for _ in range(2 * self.rounds + 1):
            times.append(elapsed(encode))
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
        """All 256 channels at half the image's resolution, as the peer makes them. It joins on a CPU."""
        from python_tests.peers import anyup

        module, side, cells = self.model.module.itok_upsampler, self.side // 2, self.side // 16
        image = torch.rand(self.side, self.side, 3, device=self.model.device) * 2 - 1
        features = torch.randn(cells, cells, 256, device=self.model.device).to(self.dtype)
        yield self.compare(
            f"upsample to {side}×{side}",
            lambda: module(module.guide(image, features, side, (side, side)), features, side),
            self.device == "cpu"
            and (lambda: anyup.upsample(self.theirs.model.itok_upsampler, image, features, side)),
        )

    def ocr(self):
        model = load(checkpoints.falcon("ocr"), **self.loading)
        theirs = self.with_peer and self.load_peer("ocr")

        def read():
            asked = next(self.unseen["peer"]), self.ocr_prompt
            return self.generate([asked], "ocr", theirs, max_new_tokens=128)[0].output_ids.tolist()

        fixed = {"min_new_tokens": 128, "max_new_tokens": 128}  # or drafts would gain from random repeats
        yield self.compare(
            "Falcon OCR, 128 tokens",
            lambda: self.predict(None, model=model, **fixed).generations[0].token_ids,
            read,
            list.__eq__,
        )

    def page(self):
        """A page of 6,528 patches and 1,000 tokens, read once, with no drafts."""
        model, options = load(checkpoints.falcon("ocr"), **self.loading), {"image_size": 1536}
        page = self.photo.resize((1088, 1536))
        started = time.perf_counter()
        encoded = model.encode(page, **options)
        prefill = time.perf_counter() - started
        assert encoded.features.tokens // 64 == 6528 // 64
        model.predict(encoded, min_new_tokens=1000, max_new_tokens=1000)
        whole = time.perf_counter() - started
        name = " + ".join(filter(None, (self.loading["dtype"], self.loading["quantize"])))
        yield {"weights": name, "prefill, s": prefill, "a token, ms": whole - prefill, "page, s": whole}

    def crowd(self):
        """Memory is what it adds to the loaded model (Linux)."""
        from visionkern.bench.timer import elapsed

        photo, options, times = self.photo.resize((4000, 3000)), answer_of(600), []

        def predict(model=self.model):
            found = model.predict(photo, "cat", task="segment", image_size=self.side, **options)
            assert len(found.masks) == 600

        added = added_mebibytes(lambda: times.append(elapsed(predict)))
        work = "segment 600 instances, 4000×3000"
        yield {"work": work, "dtype": self.loading["dtype"], "ours, ms": 1e3 * times[0], "MiB": added}


def main():
    parser = parser_for(__doc__)
    parser.add_argument(
        "parts", nargs="+", choices=["prefill", "queries", "upsampler", "ocr", "page", "crowd"]
    )
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument("--quantize", choices=["int8", "float16"])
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
