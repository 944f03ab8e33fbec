"""A Falcon with random weights, and a tokenizer learned from the texts that it is to be trained on."""

import math
from collections.abc import Iterable
from dataclasses import replace

import torch

from ...data.saving import as_json
from ..predictor import Predictor
from ..tokens import learned_tokenizer
from .config import FalconConfig
from .modules import Block, Falcon
from .perception import INSTRUCTION
from .variants import predictor_for
from .vocabulary import Vocabulary

_SMALL = FalconConfig(768, 22, head_dim=64, ffn_dim=2304, do_segmentation=False)
_TINY = FalconConfig(
    dim=128,
    n_layers=4,
    n_heads=4,
    n_kv_heads=2,
    head_dim=32,
    ffn_dim=192,
    max_seq_len=2048,
    coord_enc_dim=64,
    coord_dec_dim=256,
    coord_out_dim=256,
    size_enc_dim=64,
    size_dec_dim=256,
    size_out_dim=256,
    segm_out_dim=32,
    max_image_size=96,
)
_SIZES = {
    "falcon-perception": FalconConfig(),
    "falcon-perception-300m": _SMALL,
    "falcon-perception-tiny": _TINY,
    "falcon-ocr": replace(_SMALL, perception_heads=False),
    "falcon-ocr-tiny": replace(_TINY, perception_heads=False, do_segmentation=False),
}
# falcon-perception looks up some that neither it nor we use.
_SPECIALS = (
    *("pad", "end_of_text", "image", "start_of_image", "end_of_image", "image_row_sep", "image_cls"),
    *(f"image_reg_{i}" for i in range(1, 5)),
    *("coord", "size", "seg", "presence", "absence"),
    *("start_of_query", "end_of_query", "REF_SEG", "OCR_PLAIN"),
)


@torch.no_grad()
def untrained(name: str, texts: Iterable[str]) -> Predictor:
    config, specials = _SIZES[name], {f"{each.lower()}_token": f"<|{each}|>" for each in _SPECIALS}
    texts = [*texts, INSTRUCTION, "Extract the text content from this image."]
    tokenizer = learned_tokenizer(texts, list(specials.values()), 16384)
    settings = as_json({"model_specific_special_tokens": specials})
    words = Vocabulary({"tokenizer.json": tokenizer.to_str(), "tokenizer_config.json": settings})
    if name.endswith("-tiny"):  # the others keep the size that falcon-perception's loader assumes
        config = replace(config, vocab_size=tokenizer.get_vocab_size())
    module = Falcon(config, words.specials(config.perception_heads))
    # Directions a golden angle apart, at rates from the whole image's width down to a patch's.
    heads, count, _ = module.freqs_cis_golden.shape
    angles = torch.arange(heads * count).view(heads, count) * (math.pi * (math.sqrt(5) - 1) / 2)
    rates = torch.logspace(0, math.log10(config.max_image_size / 16), count)[:, None]
    module.freqs_cis_golden.copy_(torch.stack([angles.sin(), angles.cos()], 2) * rates)
    for block in module.layers:
        assert isinstance(block, Block)
        block.feed_forward.w2.weight /= math.sqrt(config.n_layers)
    for encoder in (module.coord_encoder, module.size_encoder) if config.perception_heads else ():
        encoder.embed.weight.normal_(0, 1.5)
    return predictor_for(module.to(memory_format=torch.channels_last).eval(), words)
