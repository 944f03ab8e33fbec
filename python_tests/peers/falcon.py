"""Random-weight checkpoints that falcon-perception writes, and its paged engine on a CPU."""

import json
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from unittest import mock

import falcon_perception as upstream
import torch
import torch.nn.functional as F
from falcon_perception import attention, model, paged_inference
from falcon_perception.data import ImageProcessor
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from torch.nn.attention.flex_attention import create_block_mask

from . import anyup
from .random_weights import randomise

VARIANTS = "perception", "perception-300m", "ocr"
TINY = {"dim": 32, "n_layers": 2, "n_heads": 4, "n_kv_heads": 2, "head_dim": 16, "ffn_dim": 48}
TINY |= {"vocab_size": 320, "segm_out_dim": 16, "max_seq_len": 1024}
TINY |= {f"{head}_{part}_dim": n for head in ("coord", "size") for part, n in (("enc", 16), ("dec", 40))}
_NAMES = (
    *("pad", "end_of_text", "image", "start_of_image", "end_of_image", "image_row_sep", "image_cls"),
    *(f"image_reg_{i}" for i in range(1, 5)),
    *(
        "coord",
        "size",
        "seg",
        "presence",
        "absence",
        "start_of_query",
        "end_of_query",
        "REF_SEG",
        "OCR_PLAIN",
    ),
)


def write_tokenizer(folder):
    """A token for each byte, and for the words of the instruction, so that prompts have their real length."""
    words = ["Segment", "Ġthese", "Ġexpressions", "Ġin", "Ġthe", "Ġimage", "Extract", "Ġtext", "Ġcontent"]
    words += ["Ġfrom", "Ġthis", "cat", "dog", "cup", "spoon", "person", "table", "flag", "saucer"]
    pieces = [f"<|{name}|>" for name in _NAMES] + sorted(pre_tokenizers.ByteLevel.alphabet()) + words
    tokenizer = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, [], ignore_merges=True))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
    tokenizer.add_special_tokens(pieces[: len(_NAMES)])
    tokenizer.save(str(folder / "tokenizer.json"))
    names = {f"{name.lower()}_token": f"<|{name}|>" for name in _NAMES}
    (folder / "tokenizer_config.json").write_text(json.dumps({"model_specific_special_tokens": names}))


def _build(folder, variant, sizes):
    args, tokenizer = upstream.get_model_args(variant), upstream.get_tokenizer(str(folder))
    vars(args).update(sizes)
    args.update(tokenizer)
    return model.FalconPerception(args).eval(), tokenizer


def read(folder, variant, sizes=()):
    module, tokenizer = _build(folder, variant, sizes)
    module.load_state_dict(load_file(folder / "model.safetensors"))
    return module, tokenizer


@torch.no_grad()
def make(folder, variant, sizes=(), eagerness=0.12):
    """Writes a checkpoint as released, of the released sizes by default. Returns its module and tokenizer."""
    torch.manual_seed(VARIANTS.index(variant))
    write_tokenizer(folder)
    module, tokenizer = _build(folder, variant, sizes)
    randomise(module, lambda name: 3 if name.endswith("embed.weight") else 0.5 if "w2" in name else 1)
    module.tok_embeddings.weight.normal_()
    module.freqs_cis_golden.normal_(0, 3)
    for layer in module.layers.values():
        layer.attention.sinks.normal_(2, 1)
        layer.attention.wo.weight *= 3  # or the image would hardly matter
    if variant == "perception":
        anyup.fill(module.itok_upsampler)
    if variant != "ocr":
        _teach_grammar(module, lambda name: tokenizer.convert_tokens_to_ids(f"<|{name}|>"), eagerness)
    save_file({name: x.contiguous() for name, x in module.state_dict().items()}, folder / "model.safetensors")
    config = {
        "architectures": ["FalconOCRForCausalLM" if variant == "ocr" else "FalconPerceptionForSegmentation"]
    }
    config |= {"do_segmentation": variant == "perception", "max_seq_len": module.args.max_seq_len}
    (folder / "config.json").write_text(json.dumps(config))
    return module, tokenizer


def _teach_grammar(module, find, eagerness):
    """Random weights never give a well-formed answer, so some channels are set aside to carry the last token.

    They decide which tokens may follow. The rest still choose between those, and give every box and mask.
    With an `eagerness` of 1, instances never end.
    """
    more = {"coord": 1 + eagerness, "end_of_query": 1}
    follows = {"REF_SEG": {"presence": 1 + eagerness, "absence": 1}, "absence": {"end_of_query": 2}}
    follows |= {"presence": {"coord": 2}, "coord": {"size": 2}, "seg": more}
    follows["size"] = {"seg": 2} if module.args.do_segmentation else more
    height, aside = 3 * module.args.n_layers**0.5, slice(len(follows))
    encoders = {"coord": module.coord_encoder, "size": module.size_encoder}
    for layer in module.layers.values():
        layer.attention.wo.weight[aside] = layer.feed_forward.w2.weight[aside] = 0
    module.tok_embeddings.weight[:, aside] = module.output.weight[:, aside] = 0
    module.norm.weight[aside] = 1
    for encoder in encoders.values():
        encoder.embed.weight[0] = encoder.transform.weight[aside] = 0  # its first cosine is then always 1
    for channel, (name, successors) in enumerate(follows.items()):
        module.tok_embeddings.weight[find(name), channel] = height
        if name in encoders:
            encoders[name].transform.weight[channel, 0] = height
        for successor, share in successors.items():
            module.output.weight[find(successor), channel] = 6 * share


def _attention(q, k, v, block_mask, **_):
    """Under upstream's own mask. FlexAttention, compiled for a CPU, cannot give the log-sum-exp."""
    batch, queries, keys = (torch.arange(n) for n in (len(q), q.shape[2], k.shape[2]))
    seen = block_mask.mask_mod(batch[:, None, None, None], 0, queries[:, None], keys)
    seen = seen.expand(len(q), 1, len(queries), len(keys))
    reach = slice(*(seen.flatten(0, 2).any(0).nonzero()[[0, -1], 0] + torch.tensor([0, 1])))
    k, v = (x[:, :, reach].expand(len(q), -1, -1, -1) for x in (k, v))
    bias = torch.where(seen[..., reach], 0, -torch.inf).to(q.dtype)
    out, lse = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(q, k, v, attn_mask=bias)
    return out, SimpleNamespace(lse=lse)


class _TorchWithoutCuda:
    cuda = mock.Mock(OutOfMemoryError=torch.OutOfMemoryError)

    def __getattr__(self, name):
        found = getattr(torch, name)
        if name not in ("zeros", "empty"):
            return found
        return lambda *args, pin_memory=False, **options: found(*args, **options)


@contextmanager
def on_a_cpu():
    """Stands plain PyTorch in for upstream's Triton, compiled and CUDA parts."""
    patches = [
        mock.patch.multiple(
            model,
            compiled_flex_attn_decode=_attention,
            compiled_flex_attn_prefill=_attention,
            squared_relu_gate=lambda x, _: F.relu(x[..., 0::2]).square() * x[..., 1::2],
        ),
        mock.patch.object(
            attention,
            "_compiled_create_block_mask",
            lambda *a, **k: create_block_mask(*a, **k | {"device": "cpu"}),
        ),
        mock.patch.object(paged_inference, "torch", _TorchWithoutCuda()),
        mock.patch.object(torch.Tensor, "pin_memory", lambda x: x),
        anyup.eager_attention(),
    ]
    with ExitStack() as stack:
        for patch in patches:
            stack.enter_context(patch)
        yield


def engine(module, tokenizer, kind=paged_inference.PagedInferenceEngine, max_pixels=1_003_520, **options):
    options = {
        "n_pages": 24,
        "max_batch_size": 9,
        "max_seq_length": 1024,
        "capture_cudagraph": False,
    } | options
    if kind is paged_inference.PagedInferenceEngine:
        options["enable_hr_cache"] = False
    with on_a_cpu():
        return kind(module, tokenizer, ImageProcessor(16, 1, max_pixels=max_pixels), **options)


def generate(peer, image, prompts, sides, task="segmentation", **params):
    """The finished sequences of an engine, or of a model and its tokenizer, one for each prompt.

    `sides` are the shortest and the longest.
    """
    peer = engine(*peer) if isinstance(peer, tuple) else peer
    sequences = [paged_inference.Sequence(prompt, image, *sides, i, task) for i, prompt in enumerate(prompts)]
    stops = [peer.tokenizer.eos_token_id, peer.tokenizer.end_of_query_token_id]
    with on_a_cpu():
        return peer.generate(
            sequences, sampling_params=paged_inference.SamplingParams(stop_token_ids=stops, **params)
        )


def query(text):
    return upstream.build_prompt_for_task(text, "segmentation")


def boxes(sequence, size):
    """Its centres and sizes as pixel corners."""
    raw = sequence.output_aux.bboxes_raw
    corners = [
        [c["x"] - s["w"] / 2, c["y"] - s["h"] / 2, c["x"] + s["w"] / 2, c["y"] + s["h"] / 2]
        for c, s in zip(raw[::2], raw[1::2], strict=False)
    ]
    return torch.tensor(corners).view(-1, 4) * torch.tensor(size * 2)
