"""What bfloat16 and quantisation gain in speed and cost in quality, against our own float32.

    python -m benchmarks.precision speed
    python -m benchmarks.precision detr instances_val.json
    python -m benchmarks.precision bart
    python -m benchmarks.precision smollm

All but `speed` use real weights. BART-large-CNN runs in Florence-2's language half and summarises passages
of Python's own manual. Each variant is given float32's summary so far, and must name its next token.
SmolLM2 runs in transformers under `vk.accelerate`, and names each next token of such passages.
"""

import copy
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F

import visionkern as vk
from benchmarks import checkpoints
from benchmarks.falcon import Bench
from benchmarks.models import MODELS
from benchmarks.timing import Turns, emit, parser_for
from python_tests.peers.bart import bart_decoder, load_bart
from python_tests.peers.florence2 import real_tokenizer
from visionkern.engine.loop import Engine
from visionkern.engine.request import Context, Request
from visionkern.engine.settings import SearchSettings
from visionkern.nn import quantized
from visionkern.ops import backend

VARIANTS = {
    "float32": {"dtype": "float32"},
    "bfloat16": {"dtype": "bfloat16"},
    "float32 + int8": {"dtype": "float32", "quantize": "int8"},
    "bfloat16 + int8": {"dtype": "bfloat16", "quantize": "int8"},
}
PASSAGES, PASSAGE_TOKENS, SUMMARY_TOKENS = 32, 200, 32


def speed(args):
    """bfloat16 is left out where the processor does not multiply it."""

    def falcon(**loading):
        bench = Bench(**loading)
        return lambda: bench.predict("cat", min_new_tokens=31, max_new_tokens=31)

    variants = {
        name: x for name, x in VARIANTS.items() if x["dtype"] == "float32" or backend.multiplies_bfloat16()
    }
    makers = {MODELS[key].name: MODELS[key].ours for key in ("florence2-base", "detr", "yolo-80")}
    for name, make in (makers | {"Falcon Perception": falcon}).items():
        if args.models and not any(name.startswith(wanted) for wanted in args.models):
            continue
        halved = (
            {"float32 + float16": {"quantize": "float16"}} if name.startswith(("Florence", "Falcon")) else {}
        )
        calls = {variant: make(device="cpu", **loading) for variant, loading in (variants | halved).items()}
        turns = Turns(calls, 2 if make is falcon else 3, 5 if name.startswith("YOLO") else 1)
        gains = {f"{variant} ×": turns.ratio("float32", variant) for variant in list(calls)[1:]}
        emit({"model": name, "float32, ms": turns.ms("float32")} | gains)


def detr(args):
    dataset = vk.metrics.read_dataset(args.labels)
    row = {"measure": f"DETR-R50's mAP, on {len(dataset.samples)} images"}
    for variant, loading in VARIANTS.items():
        model = vk.load(checkpoints.DETR, device="cpu", **loading)
        row[variant] = f"{vk.metrics.evaluate(model, dataset, 'box')['mAP']:.4f}"
    emit(row)


@torch.no_grad()
def bart(_):
    exact, tokenizer = load_bart("facebook/bart-large-cnn"), real_tokenizer()
    prompts = [torch.tensor([*ids, 2]) for ids in _passages(lambda text: tokenizer.encode(text).ids)]
    lengths = {"min_new_tokens": SUMMARY_TOKENS, "max_new_tokens": SUMMARY_TOKENS}
    lengths["no_repeat_ngram_size"] = 3  # as released; without it, half of the summaries only repeat <s>
    search = SearchSettings(decoder_start_token_id=2, forced_bos_token_id=0, eos_token_id=2, **lengths)
    requests = [Request(Context((torch.zeros(0, 1024), ids.tolist()), len(ids)), search) for ids in prompts]
    summaries = [
        torch.tensor(found.best.tokens) for found in Engine(bart_decoder(exact, 50264)).generate(requests)
    ]
    logits = {}
    for variant, loading in VARIANTS.items():
        model = copy.deepcopy(exact).to(getattr(torch, loading["dtype"]))
        if "quantize" in loading:
            quantized.quantize(model, "int8")
        # The first token is forced, so its logits choose nothing.
        pairs = zip(prompts, summaries, strict=True)
        logits[variant] = torch.cat([model([model.embed(a)], [model.embed(b[:-1])])[1:] for a, b in pairs])
    _compare("BART", logits)


@torch.no_grad()
def smollm(_):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    exact, tokenizer = (
        AutoModelForCausalLM.from_pretrained(name, dtype="float32"),
        AutoTokenizer.from_pretrained(name),
    )
    passages = _passages(lambda text: tokenizer(text[:4000]).input_ids)
    logits = {}
    for variant, loading in VARIANTS.items():
        model = copy.deepcopy(exact).to(getattr(torch, loading["dtype"]))
        model = vk.accelerate(model, quantize=loading.get("quantize"))
        logits[variant] = torch.cat([model(torch.tensor([ids])).logits[0] for ids in passages[::2]])
    _compare("SmolLM2", logits)


def _compare(name, logits):
    agreements, divergences, wanted = {}, {}, logits["float32"].log_softmax(1)
    for variant, got in logits.items():
        agreements[variant] = f"{(got.argmax(1) == wanted.argmax(1)).float().mean():.1%}"
        divergence = F.kl_div(got.float().log_softmax(1), wanted, reduction="batchmean", log_target=True)
        divergences[variant] = f"{divergence:.4f}"
    emit({"measure": f"{name}'s agreement, of {len(wanted)} tokens"} | agreements)
    emit({"measure": f"{name}'s KL divergence"} | divergences)


def _passages(encode):
    texts = (encode(" ".join(text.split())) for _, text in sorted(topics.items()))
    return [ids[:PASSAGE_TOKENS] for ids in texts if len(ids) > PASSAGE_TOKENS][:PASSAGES]


def main():
    parser = parser_for(__doc__)
    parts = parser.add_subparsers(required=True)
    for part in speed, detr, bart, smollm:
        parts.add_parser(part.__name__).set_defaults(part=part)
    parts.choices["speed"].add_argument("--models", nargs="+", help="how their names start")
    parts.choices["detr"].add_argument("labels", help="a COCO file")
    args = parser.parse_args()
    args.part(args)


if __name__ == "__main__":
    main()
