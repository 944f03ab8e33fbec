"""Our int8 beside the quantised runtimes.

    python -m benchmarks.quantized yolo
    python -m benchmarks.quantized bart

`yolo` sets our whole `predict` of YOLO-World-s, from a photo's pixels to its boxes, against OpenVINO's bare
network after NNCF's int8. `bart` is Florence-2-large's language half with BART-large-CNN's weights: 590
tokens in, and 100 out with 3 beams, beside CTranslate2.
"""

from itertools import cycle
from pydoc_data.topics import topics

import numpy as np
import torch
from PIL import Image

from benchmarks import checkpoints, networks, runtimes
from benchmarks.models import load
from benchmarks.timing import Turns, emit, parser_for
from python_tests.peers.bart import bart_decoder, load_bart
from visionkern.engine.loop import Engine
from visionkern.engine.request import Context, Request
from visionkern.engine.settings import SearchSettings
from visionkern.nn import quantized
from visionkern.ops import backend

BART = "facebook/bart-large-cnn"


def yolo(rounds):
    network = networks.Yolo(80)
    photos = [np.array(Image.open(path)) for path in checkpoints.photos(16, [(640, 640)])]
    tensors = [np.ascontiguousarray(x.transpose(2, 0, 1)[None] / np.float32(255)) for x in photos]
    exported = networks.exported(network, "OpenVINO")
    rounded = checkpoints.kept(f"{network.key}-nncf", lambda to: runtimes.quantize(exported, tensors, to))
    for dtype in ("float32", "bfloat16")[: 1 + backend.multiplies_bfloat16()]:
        run, inputs = runtimes.opened("OpenVINO", rounded, dtype, torch.get_num_threads()), cycle(tensors)
        calls = {"peer": lambda run=run, inputs=inputs: run(next(inputs))}
        for side, kind in ("ours", "int8"), ("plain", None):
            model, inputs = (
                load(network.path, device="cpu", dtype=dtype, quantize=kind).reparameterize(),
                cycle(photos),
            )
            calls[side] = lambda model=model, inputs=inputs: model.predict(next(inputs), image_size=640)
        turns = Turns(calls, 3 * rounds, 5, warm_up=4)
        emit(
            row_of(network.name, f"{dtype} + int8", "OpenVINO", turns)
            | {"unquantised ×": turns.ratio("plain")}
        )


@torch.no_grad()
def bart(rounds):
    import ctranslate2
    from transformers import AutoTokenizer

    def convert(folder):
        ctranslate2.converters.TransformersConverter(BART).convert(str(folder), force=True)

    tokenizer, model, converted = (
        AutoTokenizer.from_pretrained(BART),
        load_bart(BART),
        checkpoints.kept("bart-ct2", convert),
    )
    texts = (tokenizer(" ".join(text.split()[:900])).input_ids for _, text in sorted(topics.items()))
    prompts = [[*ids[:589], 2] for ids in texts if len(ids) > 590]
    lengths = {"min_new_tokens": 100, "max_new_tokens": 100}
    search = SearchSettings(decoder_start_token_id=2, eos_token_id=2, num_beams=3, **lengths)
    for kind in "float32", "int8":
        if kind == "int8":
            quantized.quantize(model, kind)
        peer = ctranslate2.Translator(
            str(converted), compute_type=kind, intra_threads=torch.get_num_threads()
        )
        engine, mine, theirs = Engine(bart_decoder(model, 50264)), cycle(prompts), cycle(prompts)

        def ours(engine=engine, inputs=mine):
            return engine.generate([Request(Context((torch.zeros(0, 1024), next(inputs)), 590), search)])

        def translate(peer=peer, inputs=theirs):
            words = tokenizer.convert_ids_to_tokens(next(inputs))
            return peer.translate_batch(
                [words], beam_size=3, min_decoding_length=100, max_decoding_length=100
            )

        emit(row_of("BART-large", kind, "CTranslate2", Turns({"ours": ours, "peer": translate}, rounds)))


def row_of(work, weights, peer, turns):
    times = {"ours, ms": turns.ms("ours"), "peer, ms": turns.ms("peer"), "ratio ×": turns.ratio("peer")}
    return {"model": work, "weights": weights, "peer": peer} | times


if __name__ == "__main__":
    parser = parser_for(__doc__)
    parser.add_argument("part", choices=["yolo", "bart"])
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    {"yolo": yolo, "bart": bart}[args.part](args.rounds)
